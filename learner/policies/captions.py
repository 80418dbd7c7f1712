"""The types that hold a batch of captions: as tokens, as samples with their log-probabilities, and as text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from capcritic.learner.policies.vocabulary import END, Vocabulary


class DecodedCaptions(NamedTuple):
    """A batch of captions as text."""

    texts: list[str]
    ended: list[bool]
    """False for a caption that was cut off at the length limit."""


@dataclass(frozen=True)
class Captions:
    """A batch of captions as tokens."""

    tokens: Tensor
    """The tokens as [captions, length], padded with `END`. A row without `END` was cut off at the length limit."""

    @property
    def mask(self) -> Tensor:
        """True for each caption's tokens, including its end token, and False for padding."""
        is_end = (self.tokens == END).long()
        earlier_ends = is_end.cumsum(1) - is_end
        return earlier_ends == 0

    def decode(self, vocabulary: Vocabulary) -> DecodedCaptions:
        """Returns each caption's text, and whether it ended."""
        rows = self.tokens.tolist()
        return DecodedCaptions(texts=[vocabulary.decode(row) for row in rows], ended=[row[-1] == END for row in rows])


class Candidates(NamedTuple):
    """The likeliest tokens at each position of some captions, as [captions, length, candidates], likeliest first."""

    tokens: Tensor
    log_probs: Tensor
    """The log-probability of each candidate. Like that of a sampled token, it can carry a gradient."""


@dataclass(frozen=True)
class Samples(Captions):
    """Sampled captions. The added tensors have the shape of `tokens`, and mean nothing outside `mask`."""

    log_probs: Tensor
    """The log-probability of each token. It can carry a gradient, so an LSTM's update needs no second pass."""
    entropies: Tensor
    """The entropy of the distribution that each token was drawn from."""
    prefixes: Tensor
    """An id of each token's context. Tokens with the same id follow the same words about the same image.

    The id for a first token is the index of its image, and later tokens have higher ids.
    """
    candidates: Candidates | None = None
    """The likeliest tokens at each position, if they were asked for."""

    def select(self, rows: slice) -> "Samples":
        """Returns some of the captions."""
        candidates = None
        if self.candidates is not None:
            candidates = Candidates(self.candidates.tokens[rows], self.candidates.log_probs[rows])
        return Samples(self.tokens[rows], self.log_probs[rows], self.entropies[rows], self.prefixes[rows], candidates)

    def tokens_to_rescore(self) -> Tensor:
        """Returns the sampled token and then any candidates at each position, as [captions, length, 1 + candidates]."""
        sampled = self.tokens[:, :, None]
        if self.candidates is None:
            return sampled
        return torch.cat([sampled, self.candidates.tokens], dim=2)

    def with_log_probs(self, log_probs: Tensor) -> "Samples":
        """Returns a copy with other log-probabilities, which have the layout of `tokens_to_rescore`."""
        candidates = None
        if self.candidates is not None:
            candidates = Candidates(self.candidates.tokens, log_probs[:, :, 1:])
        return replace(self, log_probs=log_probs[:, :, 0], candidates=candidates)


def join_captions(batches: Sequence[Captions]) -> Captions:
    """Returns the captions of several batches as one batch."""
    return Captions(torch.cat([batch.tokens for batch in batches]))


def join_samples(batches: Sequence[Samples]) -> Samples:
    """Returns the samples of several batches as one batch, in which `prefixes` are comparable only within a batch."""
    candidates = None
    candidates_by_batch = [batch.candidates for batch in batches if batch.candidates is not None]
    if candidates_by_batch:
        candidates = Candidates(
            tokens=torch.cat([batch.tokens for batch in candidates_by_batch]),
            log_probs=torch.cat([batch.log_probs for batch in candidates_by_batch]),
        )

    return Samples(
        tokens=torch.cat([batch.tokens for batch in batches]),
        log_probs=torch.cat([batch.log_probs for batch in batches]),
        entropies=torch.cat([batch.entropies for batch in batches]),
        prefixes=torch.cat([batch.prefixes for batch in batches]),
        candidates=candidates,
    )
