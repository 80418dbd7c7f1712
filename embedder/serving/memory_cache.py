"""The in-memory LRU cache of a model's outputs."""

import sys
from collections import OrderedDict

from capcritic.embedder.serving.models import Vectors

# The approximate size of an array's header and its entry in a dictionary.
_ENTRY_OVERHEAD_BYTES = 250


class EmbeddingCache:
    """An LRU cache with two tiers.

    A recurring input, such as a reference, is evicted only when all the remaining inputs are recurring.
    """

    def __init__(self, limit_bytes: int) -> None:
        self.nbytes = 0
        self._limit_bytes = limit_bytes
        self._one_off: OrderedDict[str, Vectors] = OrderedDict()
        self._recurring: OrderedDict[str, Vectors] = OrderedDict()

    def get(self, key: str) -> Vectors | None:
        """Returns the cached row, or None on a cache miss. This does not count as a use: only `put` does."""
        return self._recurring.get(key, self._one_off.get(key))

    def put(self, key: str, row: Vectors, is_recurring: bool) -> None:
        """Adds a row, or marks it as the most recently used. A key that was once recurring stays recurring."""
        is_recurring = is_recurring or key in self._recurring

        cached_row = self._one_off.pop(key, None)
        if cached_row is None:
            cached_row = self._recurring.pop(key, None)
        if cached_row is None:
            cached_row = row.copy()  # A view would keep its whole batch in memory.
            self.nbytes += _entry_bytes(key, cached_row)

        tier = self._recurring if is_recurring else self._one_off
        tier[key] = cached_row
        while self.nbytes > self._limit_bytes:
            self._evict_oldest()

    def _evict_oldest(self) -> None:
        tier = self._one_off or self._recurring
        key, row = tier.popitem(last=False)
        self.nbytes -= _entry_bytes(key, row)


def _entry_bytes(key: str, row: Vectors) -> int:
    return _ENTRY_OVERHEAD_BYTES + sys.getsizeof("") + len(key) + row.nbytes
