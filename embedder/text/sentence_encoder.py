"""What every sentence encoder shares: batches of like length, so that little work goes into padding."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from capcritic.embedder.serving.models import Vectors

# In tokens, by device: the padding that costs as much as one more pass, and the most in a pass.
_PADDING_WORTH_A_PASS = {"cpu": 48, "cuda": 4096}
_MOST_IN_A_PASS = {"cpu": 1024, "cuda": 32_768}


class SentenceEncoder(nn.Module, ABC):
    shape: tuple[int, int]
    """Layers, and the size of each."""

    @abstractmethod
    def tokenize(self, texts: Sequence[str]) -> list[list[Any]]:
        """Each text's tokens, cut at the encoder's limit."""

    @abstractmethod
    def forward(self, sentences: Sequence[list[Any]]) -> Tensor:
        """[sentences, layers, size]. No row depends on another, or on padding."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Of all that shapes the vectors."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @torch.inference_mode()
    def encode(self, texts: Sequence[str]) -> Vectors:
        """A text in which the encoder finds no token gets zeros."""
        vectors = np.zeros((len(texts), *self.shape), np.float32)
        sentences = self.tokenize(texts) if texts else []
        for rows in batches_by_length([*map(len, sentences)], self.device.type):
            vectors[rows] = self([sentences[row] for row in rows]).cpu().numpy()
        return vectors


def batches_by_length(lengths: Sequence[int], device_type: str) -> Iterator[list[int]]:
    """The rows that are not empty, longest first."""
    batch: list[int] = []
    padding = 0
    for row in sorted((row for row, length in enumerate(lengths) if length), key=lambda row: -lengths[row]):
        if batch:
            longest = lengths[batch[0]]
            padding += longest - lengths[row]
            is_full = (len(batch) + 1) * longest > _MOST_IN_A_PASS[device_type]
            if is_full or padding > _PADDING_WORTH_A_PASS[device_type]:
                yield batch
                batch, padding = [], 0
        batch.append(row)
    if batch:
        yield batch
