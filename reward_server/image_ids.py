"""A set's image ids, in flat arrays. Actors share those, where each would need its own copy of a dict."""

import hashlib
import json
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


class ImageIds:
    """An image's number is its place in the list that this was made from."""

    def __init__(self, image_ids: list[str]) -> None:
        digests = _digests(image_ids)
        self._numbers = digests.argsort()
        self._sorted_digests = digests[self._numbers]
        self._json = np.frombuffer(json.dumps(image_ids).encode(), np.uint8)
        self.first = image_ids[0]

    def __len__(self) -> int:
        return len(self._numbers)

    def all(self) -> list[str]:
        return json.loads(self._json.tobytes())

    def numbers_of(self, image_ids: Sequence[str]) -> NDArray[np.int64]:
        """Raises KeyError for the first that is not in the set."""
        digests = _digests(image_ids)
        places = self._sorted_digests.searchsorted(digests).clip(max=len(self) - 1)
        if len(unknown := np.flatnonzero(self._sorted_digests[places] != digests)):
            raise KeyError(image_ids[unknown[0]])
        return self._numbers[places]


def _digests(image_ids: Sequence[str]) -> NDArray[np.bytes_]:
    hashes = (hashlib.blake2b(each.encode(errors="surrogatepass"), digest_size=16) for each in image_ids)
    return np.frombuffer(b"".join(each.digest() for each in hashes), "S16")
