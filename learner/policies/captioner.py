"""`Captioner`, the base class of every model that can be trained. Decoding and the losses use nothing else."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from copy import deepcopy
from typing import ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from capcritic.learner.policies.vocabulary import Vocabulary

Features = dict[str, Tensor]
"""A batch's image features, by name. `Captioner.encode` lists the names and shapes."""
State = dict[str, Tensor]
"""All that a captioner remembers between tokens, by name. The first dimension of every tensor is the row."""
Source = Literal["image", "objects"]
"""The origin of some features: the whole image ("pooled" and "grid"), or a detector's objects ("objects")."""
FeatureKind = Literal["pooled", "grid", "cells"]
"""The output of an image encoder: one vector, a vector for each patch, or the patches averaged into a few cells."""

# The exponential of this is exactly 0. Unlike -inf, it gives no NaN when it is multiplied by that 0, as in an entropy.
_BANNED_LOGIT = -1e9


def row_count(state: State) -> int:
    """Returns the number of rows in `state`, which is the first dimension of any of its tensors."""
    return len(next(iter(state.values())))


def mean_region(regions: Tensor, mask: Tensor) -> Tensor:
    """Averages `regions` [images, regions, size] to [images, size], leaving out those where `mask` is False."""
    return (regions * mask[:, :, None]).sum(1) / mask.sum(1, keepdim=True)


class Captioner(nn.Module, ABC):
    """A model that writes a caption one token at a time, from an image's features.

    A subclass creates its layers in `__init__`, and implements the first two of these methods:

    - `encode` turns a batch of features into a state, once for each image.
    - `step` reads one token for each row and predicts the next. Sampling and beam search call it.
    - `forward` does the same for whole captions at once, by teacher forcing. The XE loss calls it. By default it calls
      `step` once for each position, so overriding it is only an optimisation.

    In eval mode, `step` and `forward` must give the same logits for the same tokens. Both return raw logits, with one
    column for each of the `len(self.vocabulary)` tokens. Token 1, `END`, ends a caption and pads it. It is also the
    first input, where it stands for the start.

    A state is a dict of tensors whose first dimension is the row. There is one row for each image at first. Decoding
    then calls `select` to copy, drop and reorder rows, so that each stands for a partly written caption. Everything
    that depends on the image or on earlier tokens must therefore be in the state, and not in attributes.
    """

    feature_kind: ClassVar[FeatureKind] = "pooled"
    """The kind of features that the captioner needs from the image encoder."""
    parallel_forward: ClassVar[bool] = False
    """Whether `forward` reads all positions at once, as a transformer does.

    If so, RL samples without a gradient, and gets it from one teacher-forced pass, which is cheaper. If not, RL
    differentiates through the calls of `step`.
    """
    accumulates_step_gradients: ClassVar[bool] = False
    """Whether sampling may use `accumulate_gradients_in_place`, which is faster on a CPU.

    That is safe only for a model that changes no layer's output in place, and gives its embeddings no special options.
    """
    standardizes: ClassVar[bool] = True
    """Whether the captioner calls `standardized`, so that training must measure the features' mean and deviation."""
    evaluation_beams: ClassVar[int] = 384
    """The number of beams in one evaluation batch."""
    max_caption_tokens: float = math.inf
    """The most tokens that a caption can have, for a model with a fixed number of positions."""

    feature_mean: Tensor
    feature_std: Tensor
    _policy_bias: Tensor

    def __init__(self, vocabulary: Vocabulary, feature_size: int | Mapping[str, int]) -> None:
        """`feature_size` is the length of one feature vector.

        A captioner that reads several kinds of features gives the size of each by name, as in
        `{"grid": 768, "objects": 256}`.
        """
        super().__init__()
        self.vocabulary = vocabulary

        if isinstance(feature_size, Mapping):
            self.inputs = dict(feature_size)
        else:
            input_name = "pooled" if self.feature_kind == "pooled" else "grid"
            self.inputs = {input_name: feature_size}

        total_size = sum(self.inputs.values())
        self.register_buffer("feature_mean", torch.zeros(total_size))
        self.register_buffer("feature_std", torch.ones(total_size))

        bias = torch.zeros(len(vocabulary))
        bias[vocabulary.banned_tokens] = _BANNED_LOGIT
        self.register_buffer("_policy_bias", bias, persistent=False)

    @abstractmethod
    def encode(self, features: Features) -> State:
        """Returns the state before the first token, with one row for each image.

        `features` is on the model's device, and holds:

        - "pooled" [images, size], if `feature_kind` is "pooled";
        - "grid" [images, regions, size] and "grid_mask" [images, regions], if it is "grid" or "cells". The mask is
          False for the padding of an image that has fewer regions than the others;
        - "objects" and "objects_mask", shaped like those two, if the model has an object stream.

        An LSTM might return `{"hidden": [images, hidden_size], "cell": [images, hidden_size]}`.
        """

    def forward(self, state: State, inputs: Tensor, mask: Tensor) -> Tensor:
        """Returns the logits of the token after each of `inputs[mask]`, as [mask.sum(), vocabulary].

        `state` is from `encode`, and has one row for each caption. `inputs` [captions, length] holds the captions'
        tokens shifted right by one, so its first column is `END`. `mask` [captions, length] is False for the padding at
        the end of each row. The logits at a position may depend only on the inputs up to that position.

        If you compute logits as [captions, length, vocabulary], return `logits[mask]`. It is faster to apply the mask
        before the output layer, so that padding costs nothing there.
        """
        longest = int(mask.sum(1).max())
        logits_by_position = []
        for position in range(longest):
            logits, state = self.step(state, inputs[:, position])
            logits_by_position.append(logits)
        return torch.stack(logits_by_position, dim=1)[mask[:, :longest]]

    @abstractmethod
    def step(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        """Reads one token for each row, and returns the next token's logits [rows, vocabulary] and the new state.

        `tokens` [rows] is all `END` on the first call. `state` is from `encode`, `select` or the last `step`. Return a
        new dict, and change neither `state` nor its tensors in place, because one state is decoded from several times.
        """

    def select(self, state: State, rows: Tensor) -> State:
        """Returns a state whose row i is row `rows[i]` of `state`. `rows` [new_rows] may repeat, omit and reorder rows.

        Sampling uses this to give an image several captions, and beam search to follow its best beams. Override it only
        if the state holds something that cannot be indexed along its first dimension, such as a key-value cache object.
        """
        return {name: tensor.index_select(0, rows) for name, tensor in state.items()}

    def start_decoding(self, state: State, max_rows: int, max_length: int) -> State:
        """Returns the state that one decoding loop starts from. Overriding this is only an optimisation.

        The loop uses each of its states once, and has at most `max_rows` rows and `max_length` steps. So a model can
        allocate buffers here, and `step` and `select` may then change those in place.
        """
        return state

    def forward_samples(self, state: State, inputs: Tensor, mask: Tensor, prefixes: Tensor) -> tuple[Tensor, Tensor]:
        """Runs `forward` on several captions for each row of `state`. The captions of one row are adjacent in `inputs`.

        Returns logits [n, vocabulary], and for each of `inputs[mask]`, the index of its row in them. Overriding this is
        only an optimisation: positions with equal `prefixes` [captions, length] have equal logits, and can share a row.
        """
        captions_per_row = len(inputs) // row_count(state)
        logits = self(repeat_rows(self, state, captions_per_row), inputs, mask)
        return logits, torch.arange(len(logits), device=self.device)

    def policy(self, logits: Tensor, temperature: float = 1.0) -> Tensor:
        """Turns logits into the log-probabilities that captions are decoded from, and that RL trains.

        The vocabulary's banned tokens, such as the unknown word, get a probability of 0.
        """
        return torch.log_softmax(torch.add(self._policy_bias, logits, alpha=1 / temperature), dim=-1)

    def statistics(self, name: str) -> tuple[Tensor, Tensor]:
        """Returns the mean and standard deviation of the input `name`, as views of the buffers that store them."""
        sizes = list(self.inputs.values())
        index = list(self.inputs).index(name)
        return self.feature_mean.split(sizes)[index], self.feature_std.split(sizes)[index]

    def standardized(self, features: Features, name: str) -> Tensor:
        """Returns `features[name]`, standardized with its mean and standard deviation in the training set."""
        mean, deviation = self.statistics(name)
        return (features[name] - mean) / deviation

    def frozen_copy(self) -> Self:
        """Returns a copy that training does not change, to be the reference model of the KL penalty.

        To save memory, the copy shares the vocabulary and the weights that are not trained.
        """
        frozen_weights = [weight for weight in self.parameters() if not weight.requires_grad]
        memo = {id(shared): shared for shared in [self.vocabulary, *frozen_weights]}
        return deepcopy(self, memo).eval().requires_grad_(False)

    @property
    def device(self) -> torch.device:
        return self.feature_mean.device


def repeat_rows(model: Captioner, state: State, times: int) -> State:
    """Returns a state with `times` adjacent copies of each row, so an image is encoded once for all its captions."""
    rows = torch.arange(row_count(state) * times, device=model.device) // times
    return model.select(state, rows)
