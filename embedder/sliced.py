"""An embedder that asks in slices, so that other callers get their turn during a long request."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from capcritic.common.batching import batches_by_weight
from capcritic.common.deadline import check_deadline
from capcritic.embedder.sentences import Embedder, Vectors

# Over a training step's captions and references, and about a second's work for the default encoder on a CPU.
_CHARACTERS_PER_SLICE = 32_000


@dataclass(frozen=True)
class SlicedEmbedder:
    embedder: Embedder

    def embed(self, samples: Sequence[str], references: Sequence[str] = ()) -> Vectors:
        parts, start = [], 0
        for texts in batches_by_weight([*samples, *references], lambda text: len(text) + 10, _CHARACTERS_PER_SLICE):
            check_deadline()  # The encoder cannot be interrupted.
            first_reference = max(len(samples) - start, 0)
            parts.append(self.embedder.embed(texts[:first_reference], texts[first_reference:]))
            start += len(texts)
        return np.concatenate(parts) if parts else self.embedder.embed(())
