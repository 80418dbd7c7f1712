"""A model's rows in memory; and in Redis or on disk, where other servers, and this one after a restart, find them."""

import hashlib
import io
import math
import os
import sys
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from capcritic.common.console import say
from capcritic.common.errors import StorageError
from capcritic.common.files import writing
from capcritic.embedder.serving.models import Vectors

_FORMAT = "vectors-v1"
_CHECK_BYTES, _LENGTH_BYTES = 16, 4
# Holds MiniLM's vectors for 41 words. A larger row is computed again.
_RAGGED_SLOT_BYTES = 32 * 1024
_SECONDS_AFTER_A_FAILURE = 10
# Only keys that expire can be evicted under Redis's volatile-* policies, and reference sets never expire.
_SECONDS_IN_REDIS = 30 * 24 * 3600


class _Slots(Protocol):
    def read(self, slots: Sequence[int]) -> Sequence[bytes | None]: ...

    def write(self, values: Mapping[int, bytes]) -> None: ...


class SharedVectors:
    """Only a cache: while it fails, vectors are computed instead.

    A text has one slot, and overwrites whichever text had it. That bounds the size with no eviction and no lock. A
    value ends in a hash of the model, the text and the vector, so another text's value, or half of one, is only a miss.
    """

    def __init__(self, place: Path | str, fingerprint: str, shape: tuple[int, ...] | None, limit_bytes: int) -> None:
        """`place` is a folder, or Redis's URL. With no `shape`, rows have any shape and type."""
        self._fingerprint, self._shape = fingerprint, shape
        self._size = size = _RAGGED_SLOT_BYTES if shape is None else 4 * math.prod(shape) + _CHECK_BYTES
        self._count, self._resting_until = max(limit_bytes // size, 1), 0.0
        self._slots: _Slots = (
            _FileSlots(place / _FORMAT / fingerprint[:32], size)
            if isinstance(place, Path)
            else _RedisSlots(place, f"capcritic:{_FORMAT}:{fingerprint[:16]}")
        )

    def get(self, texts: Sequence[str]) -> dict[str, Vectors]:
        if not texts or time.monotonic() < self._resting_until:
            return {}
        try:
            values = self._slots.read([*map(self._slot, texts)])
        except StorageError as error:
            self._rest(error)
            return {}
        found = ((text, self._row_in(text, value)) for text, value in zip(texts, values, strict=True) if value)
        return {text: row for text, row in found if row is not None}

    def put(self, vectors: Mapping[str, Vectors]) -> None:
        if not vectors or time.monotonic() < self._resting_until:
            return
        values = {self._slot(text): self._value_of(text, row) for text, row in vectors.items()}
        try:
            self._slots.write({slot: value for slot, value in values.items() if len(value) <= self._size})
        except StorageError as error:
            self._rest(error)

    def _rest(self, error: StorageError) -> None:
        self._resting_until = time.monotonic() + _SECONDS_AFTER_A_FAILURE
        say(f"Going on without the shared embedding cache for {_SECONDS_AFTER_A_FAILURE} seconds. {error}")

    def _slot(self, text: str) -> int:
        return int.from_bytes(self._digest(text)) % self._count

    def _value_of(self, text: str, row: Vectors) -> bytes:
        if self._shape is not None:
            content = row.astype("<f4").tobytes()
        else:  # It says where it ends, since the rest of its slot may hold what was there before.
            np.save(file := io.BytesIO(), row, allow_pickle=False)
            content = (_LENGTH_BYTES + file.tell()).to_bytes(_LENGTH_BYTES) + file.getvalue()
        return content + self._digest(text, content)

    def _row_in(self, text: str, value: bytes) -> Vectors | None:
        length = int.from_bytes(value[:_LENGTH_BYTES]) if self._shape is None else self._size - _CHECK_BYTES
        content = value[:length]
        if value[length : length + _CHECK_BYTES] != self._digest(text, content):
            return None
        if self._shape is None:
            return np.load(io.BytesIO(content[_LENGTH_BYTES:]), allow_pickle=False)
        return np.frombuffer(content, "<f4").reshape(self._shape)

    def _digest(self, text: str, vector: bytes = b"") -> bytes:
        return hashlib.sha256(f"{self._fingerprint}{text}".encode(errors="replace") + vector).digest()[:_CHECK_BYTES]


class _FileSlots:
    """A sparse file, so that unused slots take no room."""

    def __init__(self, path: Path, size: int) -> None:
        self._path, self._size = path, size

    def read(self, slots: Sequence[int]) -> list[bytes]:
        with writing(self._path), os.fdopen(self._open(), "rb") as file:
            return [os.pread(file.fileno(), self._size, slot * self._size) for slot in slots]

    def write(self, values: Mapping[int, bytes]) -> None:
        with writing(self._path), os.fdopen(self._open(), "rb+") as file:
            for slot, value in values.items():
                os.pwrite(file.fileno(), value, slot * self._size)

    def _open(self) -> int:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        return os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)


class _RedisSlots:
    def __init__(self, url: str, prefix: str) -> None:
        from capcritic.common.redis_connection import RedisConnection

        self._redis, self._prefix = RedisConnection(url, timeout_seconds=1), prefix

    def read(self, slots: Sequence[int]) -> list[bytes | None]:
        with self._redis.client() as client:
            return client.mget([f"{self._prefix}:{slot}" for slot in slots])

    def write(self, values: Mapping[int, bytes]) -> None:
        with self._redis.client() as client, client.pipeline(transaction=False) as commands:
            for slot, value in values.items():
                commands.set(f"{self._prefix}:{slot}", value, ex=_SECONDS_IN_REDIS)
            commands.execute()


_ENTRY_BYTES = 250  # An array's header, and its place in the dictionary.


class EmbeddingCache:
    """Drops the sample that was used longest ago. A reference goes only when no sample is left."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes, self.nbytes = limit_bytes, 0
        self._samples: OrderedDict[str, Vectors] = OrderedDict()
        self._references: OrderedDict[str, Vectors] = OrderedDict()

    def get(self, text: str) -> Vectors | None:
        return self._references.get(text, self._samples.get(text))

    def put(self, text: str, vector: Vectors, is_reference: bool) -> None:
        """Add it, or mark it as just used."""
        is_reference = is_reference or text in self._references
        held = self._references.pop(text, self._samples.pop(text, None))
        if held is None:
            held = vector.copy()  # A view would keep its whole batch alive.
            self.nbytes += _cost(text, held)
        (self._references if is_reference else self._samples)[text] = held
        while self.nbytes > self._limit_bytes:
            self.nbytes -= _cost(*(self._samples or self._references).popitem(last=False))


def _cost(text: str, vector: Vectors) -> int:
    return _ENTRY_BYTES + sys.getsizeof("") + len(text) + vector.nbytes
