"""Sentence vectors in memory, up to a limit."""

import sys
from collections import OrderedDict

from capcritic.embedder.sentences import Vectors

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
