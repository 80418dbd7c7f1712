"""A list and an index of ids that are kept in flat arrays.

Ray's actors share such arrays in memory, whereas each actor would need its own copy of a Python list or dict.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_DIGEST_BYTES = 16


class PackedList(Sequence[Any]):
    """A read-only list whose rows are stored as JSON, one after another, in a single array of bytes."""

    def __init__(self, rows: Iterable[Any], restore: Callable[[Any], Any]) -> None:
        """Packs the rows. `restore` is a function that turns a row's parsed JSON back into the row."""
        encoded_rows = [json.dumps(row).encode() for row in rows]
        self._json = np.frombuffer(b"".join(encoded_rows), np.uint8)
        self._starts = np.cumsum([0, *map(len, encoded_rows)])
        self._restore = restore

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, row: Any) -> Any:
        encoded_row = self._json[self._starts[row] : self._starts[row + 1]].tobytes()
        return self._restore(json.loads(encoded_row))


class IdIndex:
    """An index from an image's id to its position in a list of ids. It does a binary search of the ids' hashes."""

    def __init__(self, image_ids: Sequence[str]) -> None:
        digests = _hash_ids(image_ids)
        self._numbers = digests.argsort()
        self._sorted_digests = digests[self._numbers]

    def image_numbers(self, image_ids: Sequence[str]) -> NDArray[np.int64]:
        """Returns each id's position in the indexed list. Raises `KeyError` for the first id that is not in it."""
        digests = _hash_ids(image_ids)
        sorted_positions = self._sorted_digests.searchsorted(digests).clip(max=len(self._numbers) - 1)
        unknown = np.flatnonzero(self._sorted_digests[sorted_positions] != digests)
        if len(unknown):
            raise KeyError(image_ids[unknown[0]])
        return self._numbers[sorted_positions]


def _hash_ids(image_ids: Sequence[str]) -> NDArray[np.bytes_]:
    digests = [
        hashlib.blake2b(image_id.encode(errors="surrogatepass"), digest_size=_DIGEST_BYTES).digest()
        for image_id in image_ids
    ]
    return np.frombuffer(b"".join(digests), f"S{_DIGEST_BYTES}")
