"""The loss of self-critical sequence training (SCST), as it is usually written.

This module is not run by itself. `benchmarks.rl_speed` and `benchmarks.gpu` time capcritic's RL step against it.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils import parametrize

from capcritic.learner.policies.captioner import Captioner, Features, State, repeat_rows, row_count
from capcritic.learner.policies.captions import Captions
from capcritic.learner.policies.vocabulary import END

TEXTBOOK_LENGTH = 16
"""The number of tokens that are decoded for every caption, even after it has ended."""

RewardFunction = Callable[[list[str], list[int]], list[float]]
"""A function that takes captions and the batch index of each caption's image, and returns their rewards."""


def textbook_loss(
    model: Captioner, features: Features, samples_per_image: int, compute_rewards: RewardFunction, use_cache: bool
) -> Tensor:
    """Returns the SCST loss. It samples, decodes the greedy baseline and computes the rewards, one after the other.

    If `use_cache` is false, the model keeps no decoding state, and reads the whole prefix again for each token.
    """
    state = model.eval().encode(features)
    repeated_state = repeat_rows(model, state, samples_per_image)
    with torch.set_grad_enabled(not model.parallel_forward):
        sampled, log_probs = _decode(model, repeated_state, use_cache, greedy=False)
    with torch.no_grad():
        greedy_captions, _ = _decode(model, state, use_cache, greedy=True)

    if model.parallel_forward:
        # Sampling recorded no gradient, so the log-probabilities are computed again by teacher forcing.
        inputs = functional.pad(sampled.tokens[:, :-1], (1, 0), value=END)
        logits = _logits_at_every_position(model, repeated_state, inputs)
        log_probs = model.policy(logits).gather(2, sampled.tokens[:, :, None])[:, :, 0]

    greedy_images = list(range(row_count(state)))
    sampled_images = []
    for image in greedy_images:
        sampled_images.extend([image] * samples_per_image)
    texts = _to_texts(model, sampled) + _to_texts(model, greedy_captions)
    rewards = log_probs.new_tensor(compute_rewards(texts, sampled_images + greedy_images))

    sample_count = len(sampled_images)
    sampled_rewards = rewards[:sample_count]
    greedy_rewards = rewards[sample_count:]
    advantages = sampled_rewards - greedy_rewards[sampled_images]
    return -(advantages[:, None] * log_probs * sampled.mask).sum() / sample_count


@parametrize.cached()
def _decode(model: Captioner, state: State, use_cache: bool, greedy: bool) -> tuple[Captions, Tensor]:
    """Returns captions of `TEXTBOOK_LENGTH` tokens, and the log-probability of each token."""
    tokens = torch.full((row_count(state), 1), END, device=model.device)
    token_log_probs = []
    for _ in range(TEXTBOOK_LENGTH):
        if use_cache:
            logits, state = model.step(state, tokens[:, -1])
        else:
            logits = _logits_at_every_position(model, state, tokens)[:, -1]
        log_probs = model.policy(logits)
        next_tokens = log_probs.argmax(1, keepdim=True) if greedy else torch.multinomial(log_probs.exp(), 1)
        tokens = torch.cat([tokens, next_tokens], dim=1)
        token_log_probs.append(log_probs.gather(1, next_tokens))
    return Captions(tokens[:, 1:]), torch.cat(token_log_probs, dim=1)


def _logits_at_every_position(model: Captioner, state: State, inputs: Tensor) -> Tensor:
    mask = torch.ones_like(inputs, dtype=torch.bool)
    return model(state, inputs, mask).unflatten(0, inputs.shape)


def _to_texts(model: Captioner, captions: Captions) -> list[str]:
    """Returns the text of each caption, without the tokens that were decoded after its end."""
    tokens = captions.tokens.masked_fill(~captions.mask, END)
    return Captions(tokens).decode(model.vocabulary).texts
