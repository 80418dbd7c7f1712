"""The `Rollout` type, which is the input of every RL loss."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from capcritic.learner.policies.captions import Candidates, Samples
from capcritic.learner.policies.vocabulary import Vocabulary


@dataclass(frozen=True)
class Rollout:
    """A batch of sampled captions, in which the captions of one image are adjacent.

    Every tensor has the shape [captions, max_length] unless it says otherwise. Log-probabilities and entropies mean
    nothing outside `mask`.
    """

    tokens: Tensor
    """The sampled tokens, padded with the end token."""
    mask: Tensor
    """True for a caption's tokens, including its end token, and False for padding."""
    texts: list[str]
    """The text of each caption, exactly as it is scored."""
    vocabulary: Vocabulary
    """The vocabulary that decoded `tokens` into `texts`."""
    log_probs: Tensor
    """The log-probability of each token under the policy that is trained. It carries a gradient."""
    sampler_log_probs: Tensor
    """The log-probability that each token had when it was drawn.

    Training is on-policy, so it differs from `log_probs` only by rounding.
    """
    entropies: Tensor
    """The entropy of the distribution that each token was drawn from."""
    reference_log_probs: Tensor | None = None
    """The log-probability of each token under the frozen reference model, or None if there is no KL penalty."""
    advantages: Tensor | None = None
    """The advantage of each token, which is 0 for padding. It is None until the captions have been scored."""
    candidates: Candidates | None = None
    """The likeliest tokens at each position, if credit is by word. Their log-probabilities carry a gradient too."""
    reference_candidates: Candidates | None = None
    """The same tokens, with their log-probabilities under the reference model, if there is one."""
    candidate_advantages: Tensor | None = None
    """The advantage of each candidate, as [captions, max_length, candidates], once the captions have been scored."""

    @classmethod
    def from_samples(cls, samples: Samples, texts: list[str], vocabulary: Vocabulary) -> Self:
        """Returns an unscored rollout whose `log_probs` are those of the sampling pass."""
        return cls(
            tokens=samples.tokens,
            mask=samples.mask,
            texts=texts,
            vocabulary=vocabulary,
            log_probs=samples.log_probs,
            sampler_log_probs=samples.log_probs.detach(),
            entropies=samples.entropies,
            candidates=samples.candidates,
        )

    def with_policy(self, rescored: Samples) -> Self:
        """Returns a copy whose log-probabilities are those of a second pass of the policy."""
        return replace(self, log_probs=rescored.log_probs, candidates=rescored.candidates)

    def with_reference(self, rescored: Samples) -> Self:
        """Returns a copy that has the log-probabilities of the reference model."""
        return replace(self, reference_log_probs=rescored.log_probs, reference_candidates=rescored.candidates)

    def with_advantages(self, advantages: Tensor, candidate_advantages: Tensor | None = None) -> Self:
        """Returns a copy that has these advantages, one for each token, and one for each of any candidates."""
        return replace(self, advantages=advantages, candidate_advantages=candidate_advantages)

    @cached_property
    def offsets(self) -> Tensor:
        """The `(start, end)` of each token in its caption's text, as [captions, max_length, 2] on the CPU.

        `Vocabulary.offsets` defines them. They are computed on first use, since credit by caption does not need them.
        """
        return torch.tensor([self.vocabulary.offsets(row) for row in self.tokens.tolist()])
