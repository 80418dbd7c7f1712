"""Copying the photos that are inside a Parquet or Arrow file into the cache, where training reads them as files."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from capcritic.common.console import progress
from capcritic.common.errors import DataError
from capcritic.common.files import writing
from capcritic.common.readers.arrow import photos_in
from capcritic.common.readers.rows import Row


def unpack_photos(rows: Sequence[Row], cache: Path | None) -> list[Path]:
    """A path for each row. A photo's folder is named after its bytes, and the file as the user knows it."""
    paths: list[Path] = []
    wanted: dict[tuple[Path, str], dict[str, list[Path]]] = {}
    for row in rows:
        photo = row.embedded
        assert photo and photo.file and cache, "Training reads files, and has a cache."
        name = re.sub(r"[^\w.-]", "_", (photo.name or str(row.label)).rpartition("/")[2])[-60:].lstrip(".") or "photo"
        paths.append(cache.absolute() / "photos" / photo.digest[:2] / photo.digest[2:] / name)
        if not _holds(paths[-1], photo.digest):
            wanted.setdefault((photo.file, photo.column), {}).setdefault(photo.digest, []).append(paths[-1])
    with progress("Unpacking photos", sum(map(len, wanted.values()))) as advance:
        for (file, column), missing in wanted.items():
            for content in photos_in(file, column):
                if targets := missing.pop(hashlib.sha256(content).hexdigest(), []):
                    advance(1, "")
                for path in targets:
                    _write(path, content)
            if missing:
                raise DataError(f"{file} changed while it was being read. Run the command again.")
    return paths


def _holds(path: Path, digest: str) -> bool:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest() == digest
    except OSError:
        return False


def _write(path: Path, content: bytes) -> None:
    """Not flushed to the disk, which would take most of the time: every start checks the bytes."""
    draft = path.with_name(f".{os.getpid()}.draft")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        draft.replace(path)
