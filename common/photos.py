"""A photo as rewards pass it around: undecoded, and known by its content."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from capcritic.common.errors import DataError

MAX_FILE_BYTES = 256 * 2**20


class Photo(NamedTuple):
    digest: str
    path: str | None = None
    content: bytes | None = None
    """The file's bytes, where it has no path."""

    @classmethod
    def of(cls, file: Path | bytes) -> "Photo":
        if isinstance(file, bytes):
            return cls(hashlib.sha256(file).hexdigest(), content=file)
        return cls(hashlib.sha256(read_photo(file)).hexdigest(), str(file.absolute()))

    def read(self) -> bytes:
        return read_photo(Path(self.path)) if self.path else self.content or b""


def read_photo(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise DataError(f"{path}: {'not a file' if path.exists() else 'no such file'}")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise DataError(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise DataError(f"{path}: {error.strerror}") from error
