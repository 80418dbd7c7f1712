"""Caches image features on disk, in one append-only table for each encoder, keyed by a hash of each photo."""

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
from capcritic.common.files import reporting_write_errors

FORMAT_VERSION = 1
_DIGEST_BYTES = 32
_FEATURE_DTYPE = np.dtype("<f2")
_CHECKSUM_DTYPE = np.dtype("<u4")
# A disk loses at least one sector at a time, and no encoder outputs this many zero bytes in a row.
_SECTOR_BYTES = 512


class FeatureCache:
    """One encoder's features, in three files with one entry for each photo.

    - `features.f16` holds the rows of features.
    - `digests.bin` holds each photo's SHA-256.
    - `checksums.bin` holds each row's CRC-32. That is 0 or absent for a row that was written without one.

    A row is synced to disk before its digest is written. So after a crash, a row is either complete or computed again.
    """

    def __init__(self, root: Path, key: str, shape: tuple[int, ...]) -> None:
        self.folder = root / f"v{FORMAT_VERSION}" / key
        self._features_path = self.folder / "features.f16"
        self._digests_path = self.folder / "digests.bin"
        self._checksums_path = self.folder / "checksums.bin"
        self._shape = shape
        self._row_bytes = math.prod(shape) * _FEATURE_DTYPE.itemsize

        self.rows: dict[bytes, int] = {}
        """The row number for each photo's digest."""
        self._row_count = 0
        self._read_index()

    @contextmanager
    def lock_for_appending(self) -> Iterator[None]:
        """Locks the cache for writing, and updates `rows` with what other runs have added."""
        with lock_folder(self.folder):
            self._read_index()
            yield

    def missing_digests(self, digests: Iterable[bytes]) -> set[bytes]:
        """Returns the digests whose rows are missing or damaged."""
        requested = set(digests)
        # The digests are sorted by row, so that the file is read from start to end.
        stored = sorted(requested & self.rows.keys(), key=lambda digest: self.rows[digest])
        if not stored:
            return requested

        table = self.memory_map()
        checksums = self._read_checksums()
        intact = set()
        for digest in stored:
            row = self.rows[digest]
            checksum = int(checksums[row]) if row < len(checksums) else 0
            if _is_intact(table[row], checksum):
                intact.add(digest)
        return requested - intact

    def put(self, digests: Sequence[bytes], features: NDArray[np.float16]) -> None:
        """Stores a row for each digest.

        A known digest's row is overwritten, and the rows of new digests are appended.
        """
        new_digests = [digest for digest in digests if digest not in self.rows]
        new_rows = {digest: row for row, digest in enumerate(new_digests, start=self._row_count)}
        all_rows = ChainMap(new_rows, self.rows)

        # If the features file lost its end, the digests left over would be taken for the digests of the new rows.
        with reporting_write_errors(self._digests_path), self._digests_path.open("ab") as file:
            file.truncate(self._row_count * _DIGEST_BYTES)

        contents = {}
        checksums = {}
        for digest, photo_features in zip(digests, features, strict=True):
            row = all_rows[digest]
            contents[row] = photo_features.astype(_FEATURE_DTYPE).tobytes()
            checksums[row] = zlib.crc32(contents[row]).to_bytes(_CHECKSUM_DTYPE.itemsize, "little")

        _write_rows(self._features_path, contents)
        _write_rows(self._checksums_path, checksums)
        _write_rows(self._digests_path, {row: digest for digest, row in new_rows.items()})

        self.rows |= new_rows
        self._row_count += len(new_digests)

    def memory_map(self) -> NDArray[np.float16]:
        """Returns all the rows as a read-only memory map."""
        return np.memmap(self._features_path, _FEATURE_DTYPE, "r", shape=(self._row_count, *self._shape))

    def _read_index(self) -> None:
        if not self._digests_path.exists() or not self._features_path.exists():
            return
        digests = self._digests_path.read_bytes()
        digest_count = len(digests) // _DIGEST_BYTES
        complete_rows = self._features_path.stat().st_size // self._row_bytes
        row_count = min(digest_count, complete_rows)

        self.rows = {digests[row * _DIGEST_BYTES : (row + 1) * _DIGEST_BYTES]: row for row in range(row_count)}
        self._row_count = row_count

    def _read_checksums(self) -> NDArray[np.uint32]:
        content = self._checksums_path.read_bytes() if self._checksums_path.exists() else b""
        return np.frombuffer(content, _CHECKSUM_DTYPE, count=len(content) // _CHECKSUM_DTYPE.itemsize)


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Creates the folder and holds an exclusive lock on it. If another run has the lock, this says so and waits."""
    with reporting_write_errors(folder):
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


def _is_intact(features: NDArray[np.float16], checksum: int) -> bool:
    """Checks a row against its CRC-32.

    If the stored CRC-32 is 0, the row must be finite and have no sector of zeros.
    """
    content = features.tobytes()
    if checksum:
        return zlib.crc32(content) == checksum

    zeroed_sector = bytes(min(len(content), _SECTOR_BYTES))
    return zeroed_sector not in content and bool(np.isfinite(features).all())


def _write_rows(path: Path, contents: dict[int, bytes]) -> None:
    """Writes rows of equal size at their row numbers, and syncs the file to disk."""
    with reporting_write_errors(path):
        path.touch()
        with path.open("r+b") as file:
            for row, content in contents.items():
                file.seek(row * len(content))
                file.write(content)
            file.flush()
            os.fsync(file.fileno())
