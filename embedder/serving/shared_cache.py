"""A cache of a model's outputs in Redis or on disk, which is shared between servers and survives a restart."""

import hashlib
import io
import math
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from capcritic.common.console import say
from capcritic.common.errors import StorageError
from capcritic.common.files import reporting_write_errors
from capcritic.embedder.serving.models import Vectors

_FORMAT = "vectors-v1"
_DTYPE = np.dtype("<f4")
_CHECKSUM_BYTES = 16
_LENGTH_PREFIX_BYTES = 4
# This is enough for MiniLM's vectors of 41 words. A larger row is not stored, and so is computed again.
_RAGGED_SLOT_BYTES = 32 * 1024
_PAUSE_AFTER_FAILURE_SECONDS = 10
# Under its volatile-* policies, Redis evicts only keys that expire. So vectors expire, and reference sets do not.
_REDIS_TTL_SECONDS = 30 * 24 * 3600


class _SlotStore(Protocol):
    """Storage for numbered slots of bytes."""

    def read(self, slots: Sequence[int]) -> Sequence[bytes | None]: ...

    def write(self, values: Mapping[int, bytes]) -> None: ...


class SharedVectorCache:
    """A direct-mapped cache of one model's outputs. If its storage fails, every lookup is a miss for a while.

    A key hashes to one slot, and overwrites whatever is there. That bounds the size without eviction or locks. A stored
    value ends in a checksum of the model, the key and the row, so another key's value or a partly written value is a
    miss.
    """

    def __init__(self, location: Path | str, fingerprint: str, shape: tuple[int, ...] | None, limit_bytes: int) -> None:
        """Opens the cache at `location`, which is a folder or a Redis URL.

        `shape` is the shape of every row, or None if rows may have any shape and dtype.
        """
        self._fingerprint = fingerprint
        self._shape = shape
        if shape is None:
            self._slot_bytes = _RAGGED_SLOT_BYTES
        else:
            self._slot_bytes = _DTYPE.itemsize * math.prod(shape) + _CHECKSUM_BYTES
        self._slot_count = max(limit_bytes // self._slot_bytes, 1)
        self._paused_until = 0.0

        self._store: _SlotStore
        if isinstance(location, Path):
            self._store = _FileSlotStore(location / _FORMAT / fingerprint[:32], self._slot_bytes)
        else:
            self._store = _RedisSlotStore(location, f"capcritic:{_FORMAT}:{fingerprint[:16]}")

    def get(self, keys: Sequence[str]) -> dict[str, Vectors]:
        """Returns the rows of the keys that are in the cache."""
        if not keys or self._is_paused():
            return {}
        try:
            values = self._store.read([self._slot(key) for key in keys])
        except StorageError as error:
            self._pause(error)
            return {}

        rows = {}
        for key, value in zip(keys, values, strict=True):
            row = self._deserialize(key, value) if value else None
            if row is not None:
                rows[key] = row
        return rows

    def put(self, rows: Mapping[str, Vectors]) -> None:
        """Stores the rows, except for any that is too large for a slot."""
        if not rows or self._is_paused():
            return
        values = {self._slot(key): self._serialize(key, row) for key, row in rows.items()}
        values_that_fit = {slot: value for slot, value in values.items() if len(value) <= self._slot_bytes}
        try:
            self._store.write(values_that_fit)
        except StorageError as error:
            self._pause(error)

    def _is_paused(self) -> bool:
        return time.monotonic() < self._paused_until

    def _pause(self, error: StorageError) -> None:
        self._paused_until = time.monotonic() + _PAUSE_AFTER_FAILURE_SECONDS
        say(f"Going on without the shared embedding cache for {_PAUSE_AFTER_FAILURE_SECONDS} seconds. {error}")

    def _slot(self, key: str) -> int:
        return int.from_bytes(self._hash(key)) % self._slot_count

    def _serialize(self, key: str, row: Vectors) -> bytes:
        if self._shape is not None:
            content = row.astype(_DTYPE).tobytes()
        else:
            npy_file = io.BytesIO()
            np.save(npy_file, row, allow_pickle=False)
            # The content starts with its length, because the rest of the slot may still hold an older value.
            length = _LENGTH_PREFIX_BYTES + npy_file.tell()
            content = length.to_bytes(_LENGTH_PREFIX_BYTES) + npy_file.getvalue()
        return content + self._hash(key, content)

    def _deserialize(self, key: str, value: bytes) -> Vectors | None:
        """Returns the row in a slot's value, or None if the checksum shows that the row does not belong to this key."""
        if self._shape is None:
            length = int.from_bytes(value[:_LENGTH_PREFIX_BYTES])
        else:
            length = self._slot_bytes - _CHECKSUM_BYTES
        content = value[:length]
        checksum = value[length : length + _CHECKSUM_BYTES]
        if checksum != self._hash(key, content):
            return None

        if self._shape is None:
            return np.load(io.BytesIO(content[_LENGTH_PREFIX_BYTES:]), allow_pickle=False)
        return np.frombuffer(content, _DTYPE).reshape(self._shape)

    def _hash(self, key: str, content: bytes = b"") -> bytes:
        prefix = f"{self._fingerprint}{key}".encode(errors="replace")
        return hashlib.sha256(prefix + content).digest()[:_CHECKSUM_BYTES]


class _FileSlotStore:
    """Slots in one sparse file, where unused slots take no space."""

    def __init__(self, path: Path, slot_bytes: int) -> None:
        self._path = path
        self._slot_bytes = slot_bytes

    def read(self, slots: Sequence[int]) -> list[bytes]:
        with reporting_write_errors(self._path), os.fdopen(self._open(), "rb") as file:
            return [os.pread(file.fileno(), self._slot_bytes, slot * self._slot_bytes) for slot in slots]

    def write(self, values: Mapping[int, bytes]) -> None:
        with reporting_write_errors(self._path), os.fdopen(self._open(), "rb+") as file:
            for slot, value in values.items():
                os.pwrite(file.fileno(), value, slot * self._slot_bytes)

    def _open(self) -> int:
        """Returns a descriptor of the file, which is created if it does not exist."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        return os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)


class _RedisSlotStore:
    """Slots in Redis, with one key for each."""

    def __init__(self, url: str, prefix: str) -> None:
        from capcritic.common.redis_connection import RedisConnection

        self._redis = RedisConnection(url, timeout_seconds=1)
        self._prefix = prefix

    def read(self, slots: Sequence[int]) -> list[bytes | None]:
        with self._redis.client() as client:
            return client.mget([f"{self._prefix}:{slot}" for slot in slots])

    def write(self, values: Mapping[int, bytes]) -> None:
        with self._redis.client() as client, client.pipeline(transaction=False) as pipeline:
            for slot, value in values.items():
                pipeline.set(f"{self._prefix}:{slot}", value, ex=_REDIS_TTL_SECONDS)
            pipeline.execute()
