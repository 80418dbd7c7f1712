"""Image features on disk: one append-only table per encoder, looked up by each photo's content."""

import math
import os
import zlib
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from capcritic.common.console import say
from capcritic.common.files import writing

FORMAT_VERSION = 1
_DIGEST_BYTES = 32
_DTYPE, _CHECKSUM = np.dtype("<f2"), np.dtype("<u4")
# The least that a disk loses at once. No encoder gives so many zeros in a row.
_SECTOR_BYTES = 512


class FeatureCache:
    """Row `i` of `features.f16` belongs to the photo whose SHA-256 is entry `i` of `digests.bin`.

    A row is on disk before its digest is written, so whatever a crash leaves is complete or is written again. Entry
    `i` of `checksums.bin` is the row's CRC-32. It is 0 or absent for a row that was written without one.
    """

    def __init__(self, root: Path, key: str, shape: tuple[int, ...]) -> None:
        self.folder = root / f"v{FORMAT_VERSION}" / key
        self._features, self._digests = self.folder / "features.f16", self.folder / "digests.bin"
        self._checksums, self._shape = self.folder / "checksums.bin", shape
        self._row_bytes = math.prod(shape) * _DTYPE.itemsize
        self.rows: dict[bytes, int] = {}
        self._count = 0
        self._read_index()

    @contextmanager
    def appending(self) -> Iterator[None]:
        """Hold the table alone. `rows` then includes what other runs have added."""
        with held_alone(self.folder):
            self._read_index()
            yield

    def lacking(self, digests: Iterable[bytes]) -> set[bytes]:
        """Those whose rows are absent or damaged."""
        wanted = set(digests)
        held = sorted(wanted & self.rows.keys(), key=self.rows.__getitem__)
        if not held:
            return wanted
        table, stored = self.mapped(), self._checksums.read_bytes() if self._checksums.exists() else b""
        checksums = np.frombuffer(stored, _CHECKSUM, len(stored) // _CHECKSUM.itemsize)

        def is_whole(row: int) -> bool:
            content = table[row].tobytes()
            if row < len(checksums) and checksums[row]:
                return zlib.crc32(content) == checksums[row]
            return bytes(min(len(content), _SECTOR_BYTES)) not in content and bool(np.isfinite(table[row]).all())

        return wanted - {digest for digest in held if is_whole(self.rows[digest])}

    def put(self, digests: Sequence[bytes], features: NDArray[np.float16]) -> None:
        """A damaged row is written again in its place, and the others go at the end."""
        new = [digest for digest in digests if digest not in self.rows]
        rows = ChainMap({digest: row for row, digest in enumerate(new, start=self._count)}, self.rows)
        # Digests that outlived their rows would claim the new ones.
        with writing(self._digests), self._digests.open("ab") as file:
            file.truncate(self._count * _DIGEST_BYTES)
        contents = {rows[digest]: each.astype(_DTYPE).tobytes() for digest, each in zip(digests, features, strict=True)}
        _write_rows(self._features, contents)
        _write_rows(self._checksums, {row: zlib.crc32(each).to_bytes(4, "little") for row, each in contents.items()})
        _write_rows(self._digests, {rows[digest]: digest for digest in new})
        self.rows |= rows.maps[0]
        self._count += len(new)

    def mapped(self) -> NDArray[np.float16]:
        return np.memmap(self._features, _DTYPE, "r", shape=(self._count, *self._shape))

    def _read_index(self) -> None:
        if self._digests.exists() and self._features.exists():
            digests = self._digests.read_bytes()
            count = min(len(digests) // _DIGEST_BYTES, self._features.stat().st_size // self._row_bytes)
            self.rows = {digests[row * _DIGEST_BYTES : (row + 1) * _DIGEST_BYTES]: row for row in range(count)}
            self._count = count


@contextmanager
def held_alone(folder: Path) -> Iterator[None]:
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / "lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            say(f"Waiting for another run that is adding to {folder}.")
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _write_rows(path: Path, rows: dict[int, bytes]) -> None:
    with writing(path):
        path.touch()
        with path.open("r+b") as file:
            for row, content in rows.items():
                file.seek(row * len(content))
                file.write(content)
            file.flush()
            os.fsync(file.fileno())
