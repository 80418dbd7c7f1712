"""What every captioner provides. Decoding and the losses are written against this alone."""

from abc import ABC, abstractmethod
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from capcritic.learner.vocabulary import UNKNOWN, Vocabulary

# Named tensors whose first dimension is the batch: "pooled" [B, D], or "grid" [B, R, D] with "grid_mask" [B, R].
Features = dict[str, Tensor]
State = dict[str, Tensor]

# Its exponential is exactly 0, yet unlike -inf it gives no NaN when multiplied by that 0.
_IMPOSSIBLE = -1e9


class Captioner(nn.Module, ABC):
    feature_kind: ClassVar[Literal["pooled", "grid"]]
    feature_mean: Tensor
    feature_std: Tensor
    _policy_bias: Tensor

    def __init__(self, vocabulary: Vocabulary, feature_size: int) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self.register_buffer("feature_mean", torch.zeros(feature_size))
        self.register_buffer("feature_std", torch.ones(feature_size))
        bias = torch.zeros(len(vocabulary))
        bias[UNKNOWN] = _IMPOSSIBLE
        self.register_buffer("_policy_bias", bias, persistent=False)

    @abstractmethod
    def encode(self, features: Features) -> State:
        """The state before the first token."""

    @abstractmethod
    def forward(self, state: State, inputs: Tensor, mask: Tensor) -> Tensor:
        """Teacher forcing. Gives the logits that follow each of `inputs[mask]`, so padding costs nothing."""

    @abstractmethod
    def step(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        """Read one token per row. Gives the next token's logits, and the new state."""

    def select(self, state: State, rows: Tensor) -> State:
        """Keep, repeat or reorder rows."""
        return {name: tensor.index_select(0, rows) for name, tensor in state.items()}

    def policy(self, logits: Tensor) -> Tensor:
        """The log-probabilities that captions are decoded from, and that RL trains: never the unknown word."""
        return torch.log_softmax(logits + self._policy_bias, dim=-1)

    def standardized(self, features: Features) -> Tensor:
        return (features[self.feature_kind] - self.feature_mean) / self.feature_std

    @property
    def device(self) -> torch.device:
        return self.feature_mean.device
