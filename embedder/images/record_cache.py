"""Caches features whose shape depends on the photo, in one file for each photo, named by a hash of the photo."""

import zlib
from pathlib import Path

import safetensors.torch
from torch import Tensor

from capcritic.common.errors import StorageError
from capcritic.common.files import write_atomically

FORMAT_VERSION = 1
_CHECKSUM_BYTES = 4

Record = dict[str, Tensor]
"""The named tensors that are stored for one photo."""


class RecordCache:
    """One encoder's records. Each file holds a CRC-32, followed by the safetensors data that it checks."""

    def __init__(self, root: Path, key: str) -> None:
        self.folder = root / f"records-v{FORMAT_VERSION}" / key

    def has(self, digest: bytes) -> bool:
        """Returns whether the photo's record is stored and undamaged."""
        return self._read_verified(digest) is not None

    def get(self, digest: bytes) -> Record:
        """Returns the photo's record, sorted by name. Raises `StorageError` if it is missing or damaged."""
        content = self._read_verified(digest)
        if content is None:
            raise StorageError(
                f"{self._path(digest)} is gone or damaged. The same command makes it again, and goes on."
            )
        record = safetensors.torch.load(content)
        return dict(sorted(record.items()))

    def put(self, digest: bytes, record: Record) -> None:
        content = safetensors.torch.save({name: tensor.contiguous() for name, tensor in record.items()})
        write_atomically(self._path(digest), _checksum(content) + content)

    def _path(self, digest: bytes) -> Path:
        name = digest.hex()
        return self.folder / name[:2] / name

    def _read_verified(self, digest: bytes) -> bytes | None:
        """Returns the safetensors data, or None if the file cannot be read or fails its checksum."""
        try:
            stored = self._path(digest).read_bytes()
        except OSError:
            return None

        checksum = stored[:_CHECKSUM_BYTES]
        content = stored[_CHECKSUM_BYTES:]
        if not content or checksum != _checksum(content):
            return None
        return content


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES, "little")
