"""Writing files so that a crash or a full disk never leaves half of one, and reading them back by version."""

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
_BYTES_TO_RECOGNISE = 1 << 18


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the path in any failure to write: the system's own error for a full disk does not."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror or error}.") from error


def users_folder(variable: str, usual: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / usual) / "capcritic"


def default_cache() -> Path:
    return Path(os.environ.get("CAPCRITIC_CACHE") or users_folder("XDG_CACHE_HOME", ".cache"))


def draft_of(path: Path) -> Path:
    """Where `path` is written before it takes its name."""
    return path.with_name(f".{path.name}.draft")


def write_atomically(path: Path, content: bytes) -> None:
    draft = draft_of(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(content)
            _flush_to_disk(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    # ASCII escapes, because pycocotools opens result files in the locale's encoding.
    write_atomically(path, json.dumps(value, indent=1).encode() + b"\n")


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `path` once it is complete. Whatever else was there stays."""
    draft, previous = draft_of(path), path.with_name(f".{path.name}.previous")
    with writing(path):
        if previous.exists() and not path.exists():  # A kill came between the two renames below.
            previous.rename(path)
        for leftover in (draft, previous):
            shutil.rmtree(leftover, ignore_errors=True)
        draft.mkdir(parents=True)
        try:
            yield draft
            for file in draft.rglob("*"):
                if file.is_file():
                    _flush_to_disk(file)
            if path.exists():
                _copy_the_rest(path, draft)
                path.rename(previous)
            draft.rename(path)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        shutil.rmtree(previous, ignore_errors=True)


def _copy_the_rest(old: Path, new: Path) -> None:
    """A user may have put files of their own there, such as notes or an exported model."""
    for entry in old.iterdir():
        if (target := new / entry.name).is_dir() and entry.is_dir():
            _copy_the_rest(entry, target)
        elif not target.exists():
            if entry.is_dir() and not entry.is_symlink():
                shutil.copytree(entry, target, symlinks=True)
            else:
                shutil.copy2(entry, target, follow_symlinks=False)


def require_replaceable(path: Path, ours: bytes) -> None:
    """Refuse a file with content, unless the pattern `ours` finds near its start that capcritic wrote it."""
    with writing(path), suppress(FileNotFoundError):
        if path.exists() and not path.is_file():
            raise StorageError(f"{path} is not a file. Give another name.")
        with path.open("rb") as file:
            if (start := file.read(_BYTES_TO_RECOGNISE)) and not re.search(ours, start):
                raise StorageError(f"{path} exists, and capcritic did not write it. Move it, or give another name.")


def parse_record(kind: type[Record], text: str | bytes, path: Path) -> Record:
    """Parse stored JSON whose `format_version` is no newer than the default of that field in `kind`.

    A later version only adds fields with defaults, so an earlier record is read as the current one.
    """
    try:
        fields: dict[str, Any] = json.loads(text)
        found, newest = fields["format_version"], kind.model_fields["format_version"].default
        if found > newest:
            raise StorageError(f"{path} has format version {found}; this capcritic reads up to {newest}. Upgrade it.")
        return kind.model_validate(fields | {"format_version": newest})
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedError(f"{path} is damaged, or was not written by capcritic: {error}") from error


def read_record(kind: type[Record], path: Path) -> Record:
    try:
        return parse_record(kind, path.read_bytes(), path)
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}.") from error


def _flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
