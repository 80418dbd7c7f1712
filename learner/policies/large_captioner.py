"""`LargeCaptioner`, for models whose batch may not fit the device at once, and decoding in parts for any captioner."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from capcritic.embedder.devices import autocast
from capcritic.learner.policies.captioner import Captioner, Features, State
from capcritic.learner.policies.captions import Captions, Samples
from capcritic.learner.policies.decoding import sample

Result = TypeVar("Result")


@dataclass(frozen=True)
class Part:
    """A piece of a batch that fits the device: some images with all their captions, or one image with some of them."""

    features: Features
    """The features of the part's images."""
    captions: slice
    """The part's rows among the batch's captions, in which the captions of one image are adjacent."""
    copies: int
    """The number of captions that each image has in this part."""
    is_checkpointed: bool = False
    """Whether the backward pass recomputes each layer, so that the layers' activations need not be kept."""


class LargeCaptioner(Captioner):
    """A captioner that cuts each batch into parts, by the memory that its device has to spare.

    RL samples its whole batch without a gradient, and then gets the gradient from one part at a time.
    """

    memory_share = 1.0
    """The share of its usual memory that a part may take. Training lowers it if the device runs out of memory."""

    @abstractmethod
    def for_decoding(self) -> AbstractContextManager[None]:
        """Returns a context in which the model decodes faster, and must not be trained. It can be nested."""

    @abstractmethod
    def decoding_parts(self, features: Features, copies: int, max_length: int, keep_together: bool) -> list[Part]:
        """Returns the fewest parts in which `copies` captions of each image can be decoded.

        With `keep_together`, an image's captions are never split between parts, as the beams of a search must not be.
        """

    @abstractmethod
    def training_parts(self, features: Features, captions: Captions, min_parts: int) -> list[Part]:
        """Returns the parts in which the gradient is quickest to get. Each image has equally many `captions`."""

    @abstractmethod
    def next_token_log_probs(
        self, part: Part, captions: Captions, next_tokens: Tensor, normalize: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Returns the log-probabilities of `next_tokens` [captions, length, n], and 0 for padding, by teacher forcing.

        The n tokens at a position each stand in for the token of the part's `captions` there. `normalize` turns logits
        into log-probabilities. It gets a few rows at a time, since all would take gigabytes.
        """

    def token_log_probs(self, part: Part, captions: Captions, normalize: Callable[[Tensor], Tensor]) -> Tensor:
        """Returns `next_token_log_probs` for the captions' own tokens, as [captions, length]."""
        return self.next_token_log_probs(part, captions, captions.tokens[:, :, None], normalize)[:, :, 0]


def for_decoding(model: Captioner) -> AbstractContextManager[None]:
    """Returns a context in which several batches can be decoded, with the model prepared only once."""
    return model.for_decoding() if isinstance(model, LargeCaptioner) else nullcontext()


@torch.no_grad()
def decode_in_parts(
    model: Captioner,
    features: Features,
    decode: Callable[[State, Part], Result],
    *,
    copies: int,
    max_length: int,
    keep_together: bool = False,
) -> list[Result]:
    """Encodes each part of a batch, and returns what `decode` makes of it. Only a large captioner has several parts."""
    model.eval()
    with for_decoding(model), autocast(model.device):
        if isinstance(model, LargeCaptioner):
            parts = model.decoding_parts(features, copies, max_length, keep_together)
        else:
            parts = [Part(features, slice(None), copies)]
        return [decode(model.encode(part.features), part) for part in parts]


def sample_in_parts(
    model: Captioner, features: Features, uniforms: Tensor, *, copies: int, temperature: float, candidate_count: int = 0
) -> list[Samples]:
    """Samples `copies` captions of each image without a gradient. `uniforms` are from `draw_uniforms`."""
    max_length = len(uniforms)

    def draw(state: State, part: Part) -> Samples:
        part_uniforms = uniforms[:, part.captions]
        return sample(
            model,
            state,
            max_length,
            uniforms=part_uniforms,
            copies=part.copies,
            temperature=temperature,
            candidate_count=candidate_count,
        )

    return decode_in_parts(model, features, draw, copies=copies, max_length=max_length)
