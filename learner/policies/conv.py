"""The convolutional captioner of SC-RANK: one stream over the whole image, one over its objects, or both fused."""

import math
from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm

from capcritic.learner.policies.captioner import Captioner, Features, Source, State, mean_region, row_count
from capcritic.learner.policies.conv_tokens import KERNEL, NextTokens, Tokens
from capcritic.learner.policies.vocabulary import Vocabulary

LAYERS = 5
_KEEP_VARIANCE = math.sqrt(0.5)  # Of a sum of two terms.


class ConvCaptioner(Captioner):
    feature_kind = "cells"
    parallel_forward = True

    def __init__(
        self,
        vocabulary: Vocabulary,
        sizes: Mapping[Source, int],
        *,
        hidden_size: int,
        embedding_size: int,
        dropout: float,
    ) -> None:
        super().__init__(vocabulary, {"grid" if source == "image" else source: size for source, size in sizes.items()})
        self.streams = nn.ModuleList(
            Stream(name, size, len(vocabulary), hidden_size, embedding_size, dropout)
            for name, size in self.inputs.items()
        )
        self.dropout = nn.Dropout(dropout)
        self.output = _linear(len(sizes) * _head_size(hidden_size), len(vocabulary), dropout)

    def encode(self, features: Features) -> State:
        state: State = {}
        for stream in self._streams():
            state |= stream.encode(self.standardized(features, stream.name), features[f"{stream.name}_mask"])
        return state

    def forward(self, state: State, inputs: Tensor, mask: Tensor) -> Tensor:
        return self._read(state, Tokens(inputs, mask))[0]

    def forward_samples(self, state: State, inputs: Tensor, mask: Tensor, prefixes: Tensor) -> tuple[Tensor, Tensor]:
        tokens = Tokens(inputs, mask, prefixes, row_count(state))
        return self._read(state, tokens)[0], tokens.packed_places[mask]

    def step(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        return self._read(state, NextTokens(tokens))

    def _read(self, state: State, tokens: NextTokens) -> tuple[Tensor, State]:
        state = dict(state)
        fused = torch.cat([stream(state, tokens) for stream in self._streams()], dim=1)
        return self.output(self.dropout(fused)), state

    def _streams(self) -> list["Stream"]:
        return cast(list[Stream], list(self.streams))


class Stream(nn.Module):
    """Convolutional captioning (Aneja et al. 2018), up to its last fully connected features."""

    def __init__(
        self, name: str, feature_size: int, words: int, hidden_size: int, embedding_size: int, dropout: float
    ) -> None:
        super().__init__()
        self.name = name
        self.embedding = nn.Embedding(words, embedding_size)
        self.word = _linear(embedding_size, hidden_size, dropout)
        self.regions = _linear(feature_size, hidden_size, dropout)
        self.image = _linear(feature_size, hidden_size, dropout)
        self.layers = nn.ModuleList(
            Layer(2 * hidden_size if number == 0 else hidden_size, hidden_size, dropout) for number in range(LAYERS)
        )
        self.head = _linear(hidden_size, _head_size(hidden_size), 0)
        self.dropout = nn.Dropout(dropout)

    def encode(self, regions: Tensor, mask: Tensor) -> State:
        image = self.image(self.dropout(mean_region(regions, mask))).relu()
        state = {"image": image, "regions": self.regions(regions), "mask": mask}
        for number, layer in enumerate(self.layers):
            # Zeros before the first token are the causal mask: a window ends at its own token.
            state[f"past{number}"] = image.new_zeros(len(image), KERNEL - 1, cast(Layer, layer).input_size)
        return {f"{self.name}_{key}": tensor for key, tensor in state.items()}

    def forward(self, state: State, tokens: NextTokens) -> Tensor:
        """A step leaves in `state` each layer's last inputs, so that the next needs no pass over earlier tokens."""
        image, regions, mask = (state[f"{self.name}_{key}"] for key in ("image", "regions", "mask"))
        words = self.word(self.dropout(self.embedding(tokens.numbers)))
        hidden = torch.cat([words, tokens.each(image)], dim=1)
        for number, layer in enumerate(self.layers):
            past = f"{self.name}_past{number}"
            hidden, state[past] = layer(hidden, state[past], words, regions, mask, tokens)
        return self.head(hidden)


class Layer(nn.Module):
    """A causal convolution with a gated linear unit, then attention over the regions, each with a residual sum."""

    def __init__(self, input_size: int, hidden_size: int, dropout: float) -> None:
        super().__init__()
        self.input_size = input_size
        # A convolution is a linear layer over a window. The gate lets a quarter of the variance through.
        self.convolution = _linear(KERNEL * input_size, 2 * hidden_size, dropout, gain=4)
        self.shortcut = nn.Identity() if input_size == hidden_size else _linear(input_size, hidden_size, 0)
        self.query = _linear(hidden_size, hidden_size, 0)
        self.attended = _linear(hidden_size, hidden_size, 0)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, inputs: Tensor, past: Tensor, words: Tensor, regions: Tensor, mask: Tensor, tokens: NextTokens
    ) -> tuple[Tensor, Tensor]:
        windows = tokens.windows(past, self.dropout(inputs))
        gated = functional.glu(self.convolution(windows))

        query = tokens.by_image((self.query(gated) + words) * (_KEEP_VARIANCE / math.sqrt(words.shape[1])))
        attention = (query @ regions.mT).masked_fill(~mask[:, None], -torch.inf).softmax(dim=2)
        seen = (gated + self.attended(tokens.packed(attention @ regions))) * _KEEP_VARIANCE
        return (seen + self.shortcut(inputs)) * _KEEP_VARIANCE, windows.unflatten(1, (KERNEL, -1))[:, 1:]


def _head_size(hidden_size: int) -> int:
    return math.ceil(hidden_size / 2)


def _linear(inputs: int, outputs: int, dropout: float, gain: float = 1) -> nn.Module:
    """Weight-normalised, and started so that its output has its input's variance, as there is no other norm."""
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=math.sqrt(gain * (1 - dropout) / inputs))
    nn.init.zeros_(layer.bias)
    return weight_norm(layer)
