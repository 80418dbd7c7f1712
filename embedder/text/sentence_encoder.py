"""The base classes of the text models, which batch texts of similar length so that little work goes into padding."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from capcritic.embedder.precision import FrozenModel
from capcritic.embedder.serving.models import Precision, Vectors
from capcritic.embedder.text.unpadded import UnpaddedBert, build_unpadded_encoder

_MAX_TOKENS_PER_BATCH = {"cpu": 1024, "cuda": 32_768}
# This many padding tokens cost about as much as one more forward pass.
_MAX_PADDING_PER_BATCH = {"cpu": 48, "cuda": 4096}


class TextModel(FrozenModel):
    """A frozen model whose inputs are texts."""

    model: Any
    """The transformers model, or None if the subclass does not use transformers."""
    _unpadded: UnpaddedBert | None
    """A faster way to run `model` without padding, or None if the model, device or precision rules that out."""

    def __init__(self) -> None:
        super().__init__()
        self.model = None
        self._unpadded = None

    def prepare_for_inference(self, device: str, precision: Precision) -> Self:
        # On a GPU, padding costs less than the many small attention calls that are needed to avoid it.
        if self.model is not None and device == "cpu" and precision != "float16":
            self._unpadded = build_unpadded_encoder(self.model.base_model)
        else:
            self._unpadded = None
        return super().prepare_for_inference(device, precision)

    def plan_batches(self, lengths: Sequence[int]) -> Iterator[list[int]]:
        """Yields the indices of the texts in each forward pass. Texts with a length of 0 are left out."""
        max_padding: float
        if self._unpadded is not None:
            max_padding = math.inf
        elif self.precision == "int8":
            max_padding = 0  # Padding changes the last bit of a sum, and int8 quantization would amplify that.
        else:
            max_padding = _MAX_PADDING_PER_BATCH[self.device.type]
        return batches_by_length(lengths, _MAX_TOKENS_PER_BATCH[self.device.type], max_padding)


class SentenceEncoder(TextModel, ABC):
    """A text model that returns one vector for each sentence, from each of one or more layers."""

    shape: tuple[int, int]
    """The shape of one sentence's output: the number of layers, and the size of a vector."""

    @abstractmethod
    def tokenize(self, texts: Sequence[str]) -> list[list[Any]]:
        """Returns each text's tokens, truncated to the encoder's limit."""

    @abstractmethod
    def forward(self, sentences: Sequence[list[Any]]) -> Tensor:
        """Returns [sentences, layers, size].

        A sentence's output must not depend on padding or on the other sentences.
        """

    @torch.inference_mode()
    def encode(self, texts: Sequence[str]) -> Vectors:
        """Returns [texts, layers, size]. A text that has no tokens gets zeros."""
        vectors = np.zeros((len(texts), *self.shape), np.float32)
        sentences = self.tokenize(texts) if texts else []
        lengths = [len(sentence) for sentence in sentences]
        for rows in self.plan_batches(lengths):
            batch = [sentences[row] for row in rows]
            vectors[rows] = self(batch).cpu().numpy()
        return vectors


def batches_by_length(lengths: Sequence[int], max_tokens: int, max_padding: float) -> Iterator[list[int]]:
    """Yields batches of indices into `lengths`, longest first, leaving out lengths of 0.

    Once padded, a batch has at most `max_tokens` tokens, unless it is a single text. At most `max_padding` of those
    tokens are padding.
    """
    rows = [row for row, length in enumerate(lengths) if length]
    rows.sort(key=lambda row: -lengths[row])

    batch: list[int] = []
    padding = 0
    for row in rows:
        if batch:
            longest = lengths[batch[0]]
            padding += longest - lengths[row]
            is_full = (len(batch) + 1) * longest > max_tokens
            if is_full or padding > max_padding:
                yield batch
                batch = []
                padding = 0
        batch.append(row)
    if batch:
        yield batch
