"""Image features on disk: one append-only table per encoder, looked up by each photo's content."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from capcritic.common.console import say
from capcritic.common.files import writing

FORMAT_VERSION = 1
_DIGEST_BYTES = 32
_DTYPE = np.dtype("<f2")


class FeatureCache:
    """Row `i` of `features.f16` belongs to the photo whose SHA-256 is entry `i` of `digests.bin`.

    A row is on disk before its digest is written, so whatever a crash leaves is complete or is written again.
    """

    def __init__(self, root: Path, key: str, shape: tuple[int, ...]) -> None:
        self.folder = root / f"v{FORMAT_VERSION}" / key
        self._features, self._digests = self.folder / "features.f16", self.folder / "digests.bin"
        self._shape = shape
        self._row_bytes = math.prod(shape) * _DTYPE.itemsize
        self.rows: dict[bytes, int] = {}
        self._read_index()

    @contextmanager
    def appending(self) -> Iterator[None]:
        """Hold the table alone. `rows` then includes what other runs have added."""
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.folder / "lock")
            try:
                lock.acquire(blocking=False)
            except Timeout:
                say(f"Waiting for another run that is adding to {self.folder}.")
                lock.acquire()
        try:
            self._read_index()
            yield
        finally:
            lock.release()

    def append(self, digests: Sequence[bytes], features: NDArray[np.float16]) -> None:
        _write_at(self._features, len(self.rows) * self._row_bytes, features.astype(_DTYPE).tobytes())
        _write_at(self._digests, len(self.rows) * _DIGEST_BYTES, b"".join(digests))
        self.rows |= {digest: row for row, digest in enumerate(digests, start=len(self.rows))}

    def mapped(self) -> NDArray[np.float16]:
        return np.memmap(self._features, _DTYPE, "r", shape=(len(self.rows), *self._shape))

    def _read_index(self) -> None:
        if self._digests.exists() and self._features.exists():
            digests = self._digests.read_bytes()
            count = min(len(digests) // _DIGEST_BYTES, self._features.stat().st_size // self._row_bytes)
            self.rows = {digests[row * _DIGEST_BYTES : (row + 1) * _DIGEST_BYTES]: row for row in range(count)}


def _write_at(path: Path, offset: int, content: bytes) -> None:
    with writing(path), path.open("ab") as file:
        file.truncate(offset)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
