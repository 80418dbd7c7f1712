"""A photo as rewards pass it around: undecoded, and known by its content."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from capcritic.common.errors import DataError

MAX_FILE_BYTES = 256 * 2**20
STRETCHED = b"stretched"
"""Training adds this to the bytes that it hashes, for a picture whose values have to be stretched."""


class Photo(NamedTuple):
    digest: str
    path: str | None = None
    content: bytes | None = None
    """The file's bytes, where it has no path or the file may change before it is scored."""

    @classmethod
    def of(cls, file: Path | bytes, keep_bytes: bool = False) -> "Photo":
        if isinstance(file, bytes):
            return cls(hashlib.sha256(file).hexdigest(), content=file)
        content = read_photo(file)
        return cls(hashlib.sha256(content).hexdigest(), str(file.absolute()), content if keep_bytes else None)

    def read(self) -> bytes:
        """Vectors are cached by the digest, so other bytes than those that gave it are never returned."""
        if self.content is not None or self.path is None:
            return self.content or b""
        content = read_photo(Path(self.path))
        if not any(hashlib.sha256(content + salt).hexdigest() == self.digest for salt in (b"", STRETCHED)):
            raise DataError(f"{self.path} has changed since it was first read. Start again to score the new photo.")
        return content

    @property
    def current_path(self) -> str | None:
        """The photo's path, unless its bytes were kept and the file no longer has them."""
        if self.path is None or self.content is None:
            return self.path
        with suppress(DataError):
            if read_photo(Path(self.path)) == self.content:
                return self.path
        return None


def read_photo(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise DataError(f"{path}: {'not a file' if path.exists() else 'no such file'}")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise DataError(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise DataError(f"{path}: {error.strerror}") from error
