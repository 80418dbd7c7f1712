"""A KV cache that is allocated once for a whole decoding loop, and is then changed in place.

transformers' dynamic cache copies all keys and values for each new token. Its static cache does not, but it makes
attention read the whole buffer, also the part that is still empty. This one shows attention only the filled part.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from capcritic.embedder.chat_models import copy_cache


class _PreallocatedLayer(DynamicLayer):
    """One attention layer's keys and values, in buffers of the shape [rows, heads, tokens, size]."""

    def __init__(self, prompt: Any, max_rows: int, new_tokens: int) -> None:
        """`prompt` is the dynamic layer that has read the prompt."""
        super().__init__()
        self.is_initialized = True
        self.is_sliding = prompt.is_sliding
        self._window = prompt.sliding_window if prompt.is_sliding else None

        self._rows, _, self._filled, _ = prompt.keys.shape
        # A sliding layer has already dropped the tokens that are out of its window.
        self._dropped = prompt.get_seq_length() - self._filled
        self._buffers = []
        for tensor in (prompt.keys, prompt.values):
            _, heads, _, size = tensor.shape
            buffer = tensor.new_empty(max_rows, heads, self._filled + new_tokens, size)
            buffer[: self._rows, :, : self._filled] = tensor
            self._buffers.append(buffer)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        first_visible = self._first_visible
        start = self._filled
        self._filled += key_states.shape[2]

        keys, values = self._buffers
        keys[: self._rows, :, start : self._filled] = key_states
        values[: self._rows, :, start : self._filled] = value_states
        visible = slice(first_visible, self._filled)
        return keys[: self._rows, :, visible], values[: self._rows, :, visible]

    def get_seq_length(self) -> int:
        return self._dropped + self._filled

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """Returns the number of keys that the next `update` gives, and the position of the first."""
        return self._filled - self._first_visible + query_length, self._dropped + self._first_visible

    def move_rows(self, sources: Tensor, targets: Tensor, row_count: int) -> None:
        """Copies the rows `sources` to the rows `targets`, and keeps the first `row_count` rows."""
        self._rows = row_count
        if len(targets) == 0:
            return
        for buffer in self._buffers:
            filled = buffer[:, :, self._first_visible : self._filled]
            filled.index_copy_(0, targets, filled.index_select(0, sources))

    @property
    def _first_visible(self) -> int:
        """The place in the buffers of the oldest token that the next token attends to."""
        if self._window is None:
            return 0
        return max(self._filled - self._window + 1, 0)


def preallocate(cache: Any, max_rows: int, new_tokens: int) -> Any:
    """Returns a copy of a prompt's cache, with room for `max_rows` rows and for `new_tokens` more tokens in each.

    Layers of other kinds, such as recurrent ones, stay as transformers made them.
    """
    cache = copy_cache(cache)
    for index, layer in enumerate(cache.layers):
        if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and layer.is_initialized:
            cache.layers[index] = _PreallocatedLayer(layer, max_rows, new_tokens)
    return cache


def select_rows_in_place(cache: Any, rows: Tensor) -> None:
    """Makes row i of a preallocated cache what row `rows[i]` was. Rows that stay where they are cost nothing."""
    targets = (rows != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
    sources = rows[targets]
    for layer in cache.layers:
        if isinstance(layer, _PreallocatedLayer):
            layer.move_rows(sources, targets, len(rows))
        else:
            layer.reorder_cache(rows)
