"""The convolutional captioner of SC-RANK: one stream over the whole image, one over its objects, or both fused."""

import math
from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm

from capcritic.learner.policies.captioner import Captioner, Features, Source, State, mean_region, row_count
from capcritic.learner.policies.conv_tokens import KERNEL_SIZE, SequenceLayout, StepLayout
from capcritic.learner.policies.vocabulary import Vocabulary

LAYER_COUNT = 5
# A sum of two terms is multiplied by this, so that it has the variance of one.
_RESIDUAL_SCALE = math.sqrt(0.5)


class ConvCaptioner(Captioner):
    """A captioner with one `Stream` for each source of features, whose outputs are concatenated."""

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
        inputs = {"grid" if source == "image" else source: size for source, size in sizes.items()}
        super().__init__(vocabulary, inputs)
        self.streams = nn.ModuleList(
            Stream(
                name,
                feature_size=size,
                vocabulary_size=len(vocabulary),
                hidden_size=hidden_size,
                embedding_size=embedding_size,
                dropout=dropout,
            )
            for name, size in self.inputs.items()
        )
        self.dropout = nn.Dropout(dropout)
        self.output = _normalized_linear(len(sizes) * _head_size(hidden_size), len(vocabulary), dropout)

    def encode(self, features: Features) -> State:
        state: State = {}
        for stream in self._streams():
            state |= stream.encode(self.standardized(features, stream.name), features[f"{stream.name}_mask"])
        return state

    def forward(self, state: State, inputs: Tensor, mask: Tensor) -> Tensor:
        logits, _ = self._run_streams(state, SequenceLayout(inputs, mask))
        return logits

    def forward_samples(self, state: State, inputs: Tensor, mask: Tensor, prefixes: Tensor) -> tuple[Tensor, Tensor]:
        layout = SequenceLayout(inputs, mask, prefixes, image_count=row_count(state))
        logits, _ = self._run_streams(state, layout)
        return logits, layout.packed_indices[mask]

    def step(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        return self._run_streams(state, StepLayout(tokens))

    def _run_streams(self, state: State, layout: StepLayout) -> tuple[Tensor, State]:
        """Returns the logits after each of the layout's tokens, and the new state."""
        new_state = dict(state)  # The streams write into it.
        fused = torch.cat([stream(new_state, layout) for stream in self._streams()], dim=1)
        return self.output(self.dropout(fused)), new_state

    def _streams(self) -> list["Stream"]:
        return cast(list[Stream], list(self.streams))


class Stream(nn.Module):
    """The convolutional captioner of Aneja et al. (2018), without its output layer."""

    def __init__(
        self,
        name: str,
        *,
        feature_size: int,
        vocabulary_size: int,
        hidden_size: int,
        embedding_size: int,
        dropout: float,
    ) -> None:
        """`name` is that of the features that the stream reads. Its entries in the state begin with that name."""
        super().__init__()
        self.name = name
        self.embedding = nn.Embedding(vocabulary_size, embedding_size)
        self.word = _normalized_linear(embedding_size, hidden_size, dropout)
        self.regions = _normalized_linear(feature_size, hidden_size, dropout)
        self.image = _normalized_linear(feature_size, hidden_size, dropout)

        self.layers = nn.ModuleList()
        for index in range(LAYER_COUNT):
            input_size = 2 * hidden_size if index == 0 else hidden_size  # The first reads the word and the image.
            self.layers.append(Layer(input_size, hidden_size, dropout))
        self.head = _normalized_linear(hidden_size, _head_size(hidden_size), dropout=0)
        self.dropout = nn.Dropout(dropout)

    def encode(self, regions: Tensor, mask: Tensor) -> State:
        """Returns this stream's part of the state before the first token."""
        image = self.image(self.dropout(mean_region(regions, mask))).relu()
        state = {"image": image, "regions": self.regions(regions), "mask": mask}
        for index, layer in enumerate(self.layers):
            # These zeros are the causal padding: a token's window ends at that token, and may start before the first.
            state[f"past{index}"] = image.new_zeros(len(image), KERNEL_SIZE - 1, cast(Layer, layer).input_size)
        return {f"{self.name}_{key}": tensor for key, tensor in state.items()}

    def forward(self, state: State, layout: StepLayout) -> Tensor:
        """Returns the stream's output for each token.

        Each layer's latest inputs are written into `state`, so that the next step needs no pass over earlier tokens.
        """
        image = state[f"{self.name}_image"]
        regions = state[f"{self.name}_regions"]
        mask = state[f"{self.name}_mask"]

        words = self.word(self.dropout(self.embedding(layout.token_ids)))
        hidden = torch.cat([words, layout.repeat_for_tokens(image)], dim=1)
        for index, layer in enumerate(self.layers):
            key = f"{self.name}_past{index}"
            hidden, state[key] = layer(hidden, past=state[key], words=words, regions=regions, mask=mask, layout=layout)
        return self.head(hidden)


class Layer(nn.Module):
    """A causal convolution with a gated linear unit, then attention over the regions, each with a residual sum."""

    def __init__(self, input_size: int, hidden_size: int, dropout: float) -> None:
        super().__init__()
        self.input_size = input_size
        # A convolution is a linear layer over a window. The gate lets a quarter of the variance through.
        self.convolution = _normalized_linear(KERNEL_SIZE * input_size, 2 * hidden_size, dropout, gain=4)
        if input_size == hidden_size:
            self.shortcut: nn.Module = nn.Identity()
        else:
            self.shortcut = _normalized_linear(input_size, hidden_size, dropout=0)
        self.query = _normalized_linear(hidden_size, hidden_size, dropout=0)
        self.attended = _normalized_linear(hidden_size, hidden_size, dropout=0)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, inputs: Tensor, *, past: Tensor, words: Tensor, regions: Tensor, mask: Tensor, layout: StepLayout
    ) -> tuple[Tensor, Tensor]:
        """Returns the output for each packed token, and the `past` that the token after it needs."""
        windows = layout.windows(past, self.dropout(inputs))
        gated = functional.glu(self.convolution(windows))

        query_scale = _RESIDUAL_SCALE / math.sqrt(words.shape[1])
        query = layout.group_by_image((self.query(gated) + words) * query_scale)
        attention = (query @ regions.mT).masked_fill(~mask[:, None], -torch.inf).softmax(dim=2)
        context = self.attended(layout.pack(attention @ regions))

        hidden = (gated + context) * _RESIDUAL_SCALE
        outputs = (hidden + self.shortcut(inputs)) * _RESIDUAL_SCALE
        next_past = windows.unflatten(1, (KERNEL_SIZE, -1))[:, 1:]
        return outputs, next_past


def _head_size(hidden_size: int) -> int:
    return math.ceil(hidden_size / 2)


def _normalized_linear(input_size: int, output_size: int, dropout: float, gain: float = 1) -> nn.Module:
    """Returns a weight-normalised linear layer, for inputs that have been through `dropout`.

    It is initialised so that its output has `gain` times its input's variance, since the model has no other norm.
    """
    layer = nn.Linear(input_size, output_size)
    nn.init.normal_(layer.weight, std=math.sqrt(gain * (1 - dropout) / input_size))
    nn.init.zeros_(layer.bias)
    return weight_norm(layer)
