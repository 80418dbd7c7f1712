"""Features whose shape depends on the photo, on disk: a file for each photo, named by the photo's content."""

import zlib
from pathlib import Path

import safetensors.torch
from torch import Tensor

from capcritic.common.errors import StorageError
from capcritic.common.files import write_atomically

FORMAT_VERSION = 1
Record = dict[str, Tensor]
_CHECKSUM_BYTES = 4


class RecordCache:
    """A file is a CRC-32, and then that of which it is the checksum, in the safetensors format."""

    def __init__(self, root: Path, key: str) -> None:
        self.folder = root / f"records-v{FORMAT_VERSION}" / key

    def has(self, digest: bytes) -> bool:
        return self._content(digest) is not None

    def get(self, digest: bytes) -> Record:
        if (content := self._content(digest)) is None:
            raise StorageError(
                f"{self._path(digest)} is gone or damaged. The same command makes it again, and goes on."
            )
        return dict(sorted(safetensors.torch.load(content).items()))

    def put(self, digest: bytes, record: Record) -> None:
        content = safetensors.torch.save({name: each.contiguous() for name, each in record.items()})
        write_atomically(self._path(digest), _checksum(content) + content)

    def _path(self, digest: bytes) -> Path:
        return self.folder / digest.hex()[:2] / digest.hex()

    def _content(self, digest: bytes) -> bytes | None:
        try:
            stored = self._path(digest).read_bytes()
        except OSError:
            return None
        content = stored[_CHECKSUM_BYTES:]
        return content if content and stored[:_CHECKSUM_BYTES] == _checksum(content) else None


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES, "little")
