"""What every model of text shares: batches of like length, so that little work goes into padding."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from capcritic.embedder.precision import FrozenModel
from capcritic.embedder.serving.models import Precision, Vectors
from capcritic.embedder.text.unpadded import Unpadded

# In tokens, by device: the padding that costs as much as one more pass, and the most in a pass.
_PADDING_WORTH_A_PASS = {"cpu": 48, "cuda": 4096}
_MOST_IN_A_PASS = {"cpu": 1024, "cuda": 32_768}


class TextModel(FrozenModel):
    model: Any
    _unpadded: Unpadded | None

    def __init__(self) -> None:
        super().__init__()
        self.model = self._unpadded = None

    def placed(self, device: str, precision: Precision) -> Self:
        # On a GPU, padding costs less than the many small passes of attention that going without it takes.
        suits = self.model is not None and device == "cpu" and precision != "float16"
        self._unpadded = Unpadded.of(self.model.base_model) if suits else None
        return super().placed(device, precision)

    def passes(self, lengths: Sequence[int]) -> Iterator[list[int]]:
        # Padding moves a sum by its last bit, and rounding to int8 would make much of that.
        usual = 0 if self.precision == "int8" else _PADDING_WORTH_A_PASS[self.device.type]
        return batches_by_length(lengths, _MOST_IN_A_PASS[self.device.type], math.inf if self._unpadded else usual)


class SentenceEncoder(TextModel, ABC):
    shape: tuple[int, int]
    """Layers, and the size of each."""

    @abstractmethod
    def tokenize(self, texts: Sequence[str]) -> list[list[Any]]:
        """Each text's tokens, cut at the encoder's limit."""

    @abstractmethod
    def forward(self, sentences: Sequence[list[Any]]) -> Tensor:
        """[sentences, layers, size]. No row depends on another, or on padding."""

    @torch.inference_mode()
    def encode(self, texts: Sequence[str]) -> Vectors:
        """A text in which the encoder finds no token gets zeros."""
        vectors = np.zeros((len(texts), *self.shape), np.float32)
        sentences = self.tokenize(texts) if texts else []
        for rows in self.passes([*map(len, sentences)]):
            vectors[rows] = self([sentences[row] for row in rows]).cpu().numpy()
        return vectors


def batches_by_length(lengths: Sequence[int], most_tokens: int, most_padding: float) -> Iterator[list[int]]:
    """The rows that are not empty, longest first."""
    batch: list[int] = []
    padding = 0
    for row in sorted((row for row, length in enumerate(lengths) if length), key=lambda row: -lengths[row]):
        if batch:
            longest = lengths[batch[0]]
            padding += longest - lengths[row]
            is_full = (len(batch) + 1) * longest > most_tokens
            if is_full or padding > most_padding:
                yield batch
                batch, padding = [], 0
        batch.append(row)
    if batch:
        yield batch
