"""Writes files and folders atomically, and reads JSON records back.

A crash or a full disk therefore never leaves a partly written file or folder.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from capcritic.common.errors import DamagedError, StorageError

Record = TypeVar("Record", bound=BaseModel)

# How much of a file is searched for the signature that shows that capcritic wrote it.
_SIGNATURE_SEARCH_BYTES = 256 * 1024


@contextmanager
def reporting_write_errors(path: Path) -> Iterator[None]:
    """Turns an `OSError` in the block into a `StorageError` that names the path.

    The `OSError` for a full disk does not name the path itself.
    """
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror or error}.") from error


def xdg_folder(xdg_variable: str, default_in_home: str) -> Path:
    """Returns capcritic's folder in an XDG base directory, which is `~/default_in_home` if the variable is not set."""
    base_folder = os.environ.get(xdg_variable) or Path.home() / default_in_home
    return Path(base_folder) / "capcritic"


def default_cache() -> Path:
    """Returns the cache folder: `CAPCRITIC_CACHE` if that is set, or else a folder in the user's cache directory."""
    return Path(os.environ.get("CAPCRITIC_CACHE") or xdg_folder("XDG_CACHE_HOME", ".cache"))


def temporary_path_for(path: Path) -> Path:
    """Returns the hidden temporary path that is written first, and then renamed to `path`."""
    return path.with_name(f".{path.name}.draft")


def write_atomically(path: Path, content: bytes) -> None:
    """Replaces or creates a file in one step. Missing parent folders are created."""
    temporary_path = temporary_path_for(path)
    with reporting_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary_path.write_bytes(content)
            _flush_to_disk(temporary_path)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    """Writes a value to a JSON file atomically."""
    # Non-ASCII characters are escaped, because pycocotools opens result files in the locale's encoding.
    text = json.dumps(value, indent=1)
    write_atomically(path, text.encode() + b"\n")


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder to fill, which replaces `path` if the block ends without an error.

    Files that only the old folder has are carried over.
    """
    new_folder = temporary_path_for(path)
    backup = path.with_name(f".{path.name}.previous")
    with reporting_write_errors(path):
        # This recovers from an earlier process that was killed between the two renames below.
        if backup.exists() and not path.exists():
            backup.rename(path)
        shutil.rmtree(new_folder, ignore_errors=True)
        shutil.rmtree(backup, ignore_errors=True)

        new_folder.mkdir(parents=True)
        try:
            yield new_folder
            for file in new_folder.rglob("*"):
                if file.is_file():
                    _flush_to_disk(file)

            if path.exists():
                _copy_missing_entries(path, new_folder)
                path.rename(backup)
            new_folder.rename(path)
        finally:
            shutil.rmtree(new_folder, ignore_errors=True)
        shutil.rmtree(backup, ignore_errors=True)


def _copy_missing_entries(old_folder: Path, new_folder: Path) -> None:
    """Copies whatever only the old folder has, such as a user's notes or an exported model, into the new folder."""
    for entry in old_folder.iterdir():
        target = new_folder / entry.name
        if target.is_dir() and entry.is_dir():
            _copy_missing_entries(entry, target)
        elif target.exists():
            continue
        elif entry.is_dir() and not entry.is_symlink():
            shutil.copytree(entry, target, symlinks=True)
        else:
            shutil.copy2(entry, target, follow_symlinks=False)


def require_replaceable(path: Path, signature: bytes) -> None:
    """Raises `StorageError` unless a path is safe to overwrite: it is missing, empty, or was written by capcritic.

    `signature` is a regular expression that matches near the start of the files that capcritic writes there.
    """
    with reporting_write_errors(path), suppress(FileNotFoundError):
        if path.exists() and not path.is_file():
            raise StorageError(f"{path} is not a file. Give another name.")

        with path.open("rb") as file:
            beginning = file.read(_SIGNATURE_SEARCH_BYTES)
        if beginning and not re.search(signature, beginning):
            raise StorageError(f"{path} exists, and capcritic did not write it. Move it, or give another name.")


def parse_record(record_type: type[Record], text: str | bytes, path: Path) -> Record:
    """Parses stored JSON into a pydantic model that has a `format_version` field. `path` is for error messages.

    The field's default is the newest version that can be read. A new version only adds fields with defaults, so an
    older record is read as the current version. Raises `StorageError` if the record is newer, and `DamagedError` if
    it is invalid.
    """
    try:
        fields: dict[str, Any] = json.loads(text)
        stored_version = fields["format_version"]
        current_version = record_type.model_fields["format_version"].default
        if stored_version > current_version:
            raise StorageError(
                f"{path} has format version {stored_version}; this capcritic reads up to {current_version}. Upgrade it."
            )
        return record_type.model_validate(fields | {"format_version": current_version})
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedError(f"{path} is damaged, or was not written by capcritic: {error}") from error


def read_record(record_type: type[Record], path: Path) -> Record:
    """Reads a JSON file, and parses it with `parse_record`. Raises `StorageError` if the file cannot be read."""
    try:
        return parse_record(record_type, path.read_bytes(), path)
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}.") from error


def _flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
