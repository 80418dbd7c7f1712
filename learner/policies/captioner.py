"""What every captioner provides. Decoding and the losses are written against this alone."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from copy import deepcopy
from typing import ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from capcritic.learner.policies.vocabulary import Vocabulary

# Named tensors whose first dimension is the batch: "pooled" [B, D], "grid" [B, R, D] with "grid_mask" [B, R], and
# "objects" with "objects_mask" likewise.
Features = dict[str, Tensor]
State = dict[str, Tensor]
# What features describe: the whole image ("pooled" and "grid"), or the objects that a detector found in it.
Source = Literal["image", "objects"]
FeatureKind = Literal["pooled", "grid", "cells"]

# Its exponential is exactly 0, yet unlike -inf it gives no NaN when multiplied by that 0.
_IMPOSSIBLE = -1e9


def row_count(state: State) -> int:
    return len(next(iter(state.values())))


def mean_region(regions: Tensor, mask: Tensor) -> Tensor:
    """Of each image's own, without its padding."""
    return (regions * mask[:, :, None]).sum(1) / mask.sum(1, keepdim=True)


class Captioner(nn.Module, ABC):
    feature_kind: ClassVar[FeatureKind]
    """What it asks of an image encoder."""
    parallel_forward: ClassVar[bool] = False
    """Whether `forward` reads all positions at once, which makes its gradient cheaper than that of the steps."""
    standardizes: ClassVar[bool] = True
    """Whether it reads its features through their mean and deviation in the training set."""
    beams_at_once: ClassVar[int] = 384
    """How many a split is decoded with."""
    longest_caption: float = math.inf
    """In tokens."""
    feature_mean: Tensor
    feature_std: Tensor
    _policy_bias: Tensor

    def __init__(self, vocabulary: Vocabulary, inputs: Mapping[str, int]) -> None:
        """`inputs` has the size of each of the features that it reads."""
        super().__init__()
        self.vocabulary, self.inputs = vocabulary, dict(inputs)
        self.register_buffer("feature_mean", torch.zeros(sum(inputs.values())))
        self.register_buffer("feature_std", torch.ones(sum(inputs.values())))
        bias = torch.zeros(len(vocabulary))
        bias[vocabulary.banned_tokens] = _IMPOSSIBLE
        self.register_buffer("_policy_bias", bias, persistent=False)

    @abstractmethod
    def encode(self, features: Features) -> State:
        """The state before the first token."""

    @abstractmethod
    def forward(self, state: State, inputs: Tensor, mask: Tensor) -> Tensor:
        """Teacher forcing. Gives the logits that follow each of `inputs[mask]`, so padding costs nothing."""

    def forward_samples(self, state: State, inputs: Tensor, mask: Tensor, prefixes: Tensor) -> tuple[Tensor, Tensor]:
        """`forward` for several captions of each of the state's rows, where equal `prefixes` need be read only once.

        Gives logits, and for each of `inputs[mask]`, which of them are its own.
        """
        logits = self(repeat_rows(self, state, len(inputs) // row_count(state)), inputs, mask)
        return logits, torch.arange(len(logits), device=self.device)

    @abstractmethod
    def step(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        """Read one token per row. Gives the next token's logits, and the new state."""

    def select(self, state: State, rows: Tensor) -> State:
        """Keep, repeat or reorder rows."""
        return {name: tensor.index_select(0, rows) for name, tensor in state.items()}

    def policy(self, logits: Tensor, temperature: float = 1.0) -> Tensor:
        """The log-probabilities that captions are decoded from, and that RL trains: never the unknown word."""
        return torch.log_softmax(torch.add(self._policy_bias, logits, alpha=1 / temperature), dim=-1)

    def statistics(self, name: str) -> tuple[Tensor, Tensor]:
        """Views of one input's mean and deviation."""
        sizes, place = list(self.inputs.values()), list(self.inputs).index(name)
        return self.feature_mean.split(sizes)[place], self.feature_std.split(sizes)[place]

    def standardized(self, features: Features, name: str) -> Tensor:
        mean, deviation = self.statistics(name)
        return (features[name] - mean) / deviation

    def frozen_copy(self) -> Self:
        """As it is now, whatever training does to this one. The two share the weights that are not trained."""
        shared = [self.vocabulary, *(weight for weight in self.parameters() if not weight.requires_grad)]
        return deepcopy(self, {id(each): each for each in shared}).eval().requires_grad_(False)

    @property
    def device(self) -> torch.device:
        return self.feature_mean.device


def repeat_rows(model: Captioner, state: State, times: int) -> State:
    """Each row `times` times in a row, so that an image is encoded once for all its captions."""
    return model.select(state, torch.arange(row_count(state) * times, device=model.device) // times)
