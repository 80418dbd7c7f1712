"""The training losses."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from capcritic.learner.policies.captioner import Captioner, State
from capcritic.learner.policies.decoding import Captions, Samples
from capcritic.learner.policies.vocabulary import END


def _inputs(captions: Captions) -> Tensor:
    return functional.pad(captions.tokens[:, :-1], (1, 0), value=END)


def teacher_forced(model: Captioner, state: State, captions: Captions) -> Tensor:
    """The logits for each of `captions.tokens[captions.mask]`, given the tokens before it."""
    return model(state, _inputs(captions), captions.mask)


def cross_entropy_loss(model: Captioner, state: State, captions: Captions) -> Tensor:
    """The mean negative log-likelihood per token."""
    return functional.cross_entropy(teacher_forced(model, state, captions), captions.tokens[captions.mask])


def rescored(model: Captioner, state: State, samples: Samples, temperature: float = 1.0) -> Samples:
    """Samples that were drawn from `state` without a gradient, with one from a single teacher-forced pass."""
    mask = samples.mask
    logits, rows = model.forward_samples(state, _inputs(samples), mask, samples.prefixes)
    policy = model.policy(logits, temperature)
    log_probs = policy.flatten().index_select(0, rows * logits.shape[1] + samples.tokens[mask])
    return replace(samples, log_probs=log_probs.new_zeros(mask.shape).masked_scatter(mask, log_probs))


def reinforce_loss(
    samples: Samples, advantages: Tensor, gamma: float, captions_in_update: int, limit: int | None = None
) -> Tensor:
    """-1/N sum_i sum_t A_i gamma^(T - t) log p(w_it), where T is the `limit`, or else the caption's own length.

    N counts captions, not tokens. Dividing by a sampled length would bias the gradient.
    """
    mask = samples.mask
    tokens_after = (limit or mask.sum(1, keepdim=True)) - mask.cumsum(1)
    weights = advantages[:, None] * torch.pow(gamma, tokens_after.to(advantages.dtype)) * mask
    return -(weights * samples.log_probs).sum() / captions_in_update


def kl_loss(samples: Samples, at_start: Samples, captions_in_update: int) -> tuple[Tensor, Tensor]:
    """A term with the gradient of KL(policy || starting model), and each caption's estimate of that divergence.

    A token answers for the divergence of those that follow it too, as it would for their rewards.
    """
    drift = (samples.log_probs - at_start.log_probs).detach() * samples.mask
    from_here_on = drift.flip(1).cumsum(1).flip(1)
    return (from_here_on * samples.log_probs).sum() / captions_in_update, drift.sum(1)
