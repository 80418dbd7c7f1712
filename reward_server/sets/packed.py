"""Lists and look-ups in flat arrays. Ray's actors share those, where each would need its own copy of a list or dict."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Packed(Sequence[Any]):
    """Each row is kept as JSON, and `restore` is given what that reads as."""

    def __init__(self, rows: Iterable[Any], restore: Callable[[Any], Any]) -> None:
        texts = [json.dumps(row).encode() for row in rows]
        self._json, self._restore = np.frombuffer(b"".join(texts), np.uint8), restore
        self._starts = np.cumsum([0, *map(len, texts)])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, row: Any) -> Any:
        return self._restore(json.loads(self._json[self._starts[row] : self._starts[row + 1]].tobytes()))


class IdIndex:
    def __init__(self, image_ids: Sequence[str]) -> None:
        digests = _digests(image_ids)
        self._numbers = digests.argsort()
        self._sorted_digests = digests[self._numbers]

    def numbers_of(self, image_ids: Sequence[str]) -> NDArray[np.int64]:
        """Each one's place in the list that this was made from. Raises KeyError for the first that has none."""
        digests = _digests(image_ids)
        places = self._sorted_digests.searchsorted(digests).clip(max=len(self._numbers) - 1)
        if len(unknown := np.flatnonzero(self._sorted_digests[places] != digests)):
            raise KeyError(image_ids[unknown[0]])
        return self._numbers[places]


def _digests(image_ids: Sequence[str]) -> NDArray[np.bytes_]:
    hashes = (hashlib.blake2b(each.encode(errors="surrogatepass"), digest_size=16) for each in image_ids)
    return np.frombuffer(b"".join(each.digest() for each in hashes), "S16")
