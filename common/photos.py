"""Photos in the form in which rewards pass them around: undecoded, and identified by a hash of their content."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from capcritic.common.errors import DataError

MAX_FILE_BYTES = 256 * 2**20

STRETCHED_DIGEST_SALT = b"stretched"
"""The salt that training appends to a file's bytes before hashing, if the image's pixel values have to be rescaled."""


class Photo(NamedTuple):
    """An image file, as a path, as bytes, or as both."""

    digest: str
    """The SHA-256 of the file's bytes, in hexadecimal."""
    path: str | None = None
    content: bytes | None = None
    """The file's bytes. The bytes are kept only if there is no path, or if the file may change before it is scored."""

    @classmethod
    def from_file(cls, file: Path | bytes, keep_bytes: bool = False) -> "Photo":
        """Returns the photo for a path or for a file's bytes. `keep_bytes` also keeps a path's bytes in memory."""
        if isinstance(file, bytes):
            return cls(_sha256(file), content=file)

        content = read_photo(file)
        return cls(_sha256(content), path=str(file.absolute()), content=content if keep_bytes else None)

    def read(self) -> bytes:
        """Returns the file's bytes.

        Raises `DataError` if the bytes have changed, since vectors are cached by the digest.
        """
        if self.content is not None:
            return self.content
        if self.path is None:
            return b""

        content = read_photo(Path(self.path))
        is_unchanged = _sha256(content) == self.digest or _sha256(content + STRETCHED_DIGEST_SALT) == self.digest
        if not is_unchanged:
            raise DataError(f"{self.path} has changed since it was first read. Start again to score the new photo.")
        return content

    def with_content(self) -> "Photo":
        """Returns the photo with its bytes, so that a machine that lacks the file can read it."""
        return self._replace(content=self.read())

    @property
    def current_path(self) -> str | None:
        """The photo's path, or None if the photo's bytes were kept in memory and the file has changed since."""
        if self.path is None or self.content is None:
            return self.path
        with suppress(DataError):
            if read_photo(Path(self.path)) == self.content:
                return self.path
        return None


def read_photo(path: Path) -> bytes:
    """Returns the bytes of an image file. Raises `DataError` if it is missing, unreadable or too large."""
    try:
        if not path.is_file():
            problem = "not a file" if path.exists() else "no such file"
            raise DataError(f"{path}: {problem}")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise DataError(f"{path}: larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise DataError(f"{path}: {error.strerror}") from error


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
