"""The SCST step as it is usually written: the peer of `rl_speed`."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils import parametrize

from capcritic.learner.policies.captioner import Captioner, Features, State, repeat_rows, row_count
from capcritic.learner.policies.decoding import Captions
from capcritic.learner.policies.vocabulary import END

LENGTH = 16

Cider = Callable[[list[str], list[int]], list[float]]
"""The rewards of captions, given each one's image's place in the batch."""


def textbook_loss(model: Captioner, features: Features, samples: int, cider: Cider, cached: bool) -> Tensor:
    """Sample to a fixed length, decode greedily, score, and subtract, one after the other.

    Without `cached`, the model has no state to step from, and reads the whole prefix again for each word.
    """
    state = model.eval().encode(features)
    repeated = repeat_rows(model, state, samples)
    with torch.set_grad_enabled(not model.parallel_forward):
        sampled, log_probs = _decode(model, repeated, cached, greedy=False)
    with torch.no_grad():
        likeliest, _ = _decode(model, state, cached, greedy=True)
    if model.parallel_forward:
        logits = _at_every_position(model, repeated, functional.pad(sampled.tokens[:, :-1], (1, 0), value=END))
        log_probs = model.policy(logits).gather(2, sampled.tokens[:, :, None])[:, :, 0]

    images = list(range(row_count(state)))
    owners = [image for image in images for _ in range(samples)]
    rewards = log_probs.new_tensor(cider(_spelt(model, sampled) + _spelt(model, likeliest), owners + images))
    advantages = rewards[: len(owners)] - rewards[len(owners) :][owners]
    return -(advantages[:, None] * log_probs * sampled.mask).sum() / len(owners)


@parametrize.cached()
def _decode(model: Captioner, state: State, cached: bool, greedy: bool) -> tuple[Captions, Tensor]:
    tokens, chosen = torch.full((row_count(state), 1), END, device=model.device), []
    for _ in range(LENGTH):
        if cached:
            logits, state = model.step(state, tokens[:, -1])
        else:
            logits = _at_every_position(model, state, tokens)[:, -1]
        log_probs = model.policy(logits)
        words = log_probs.argmax(1, keepdim=True) if greedy else torch.multinomial(log_probs.exp(), 1)
        tokens = torch.cat([tokens, words], dim=1)
        chosen.append(log_probs.gather(1, words))
    return Captions(tokens[:, 1:]), torch.cat(chosen, dim=1)


def _at_every_position(model: Captioner, state: State, inputs: Tensor) -> Tensor:
    return model(state, inputs, torch.ones_like(inputs, dtype=torch.bool)).unflatten(0, inputs.shape)


def _spelt(model: Captioner, captions: Captions) -> list[str]:
    return Captions(captions.tokens.masked_fill(~captions.mask, END)).decode(model.vocabulary)[0]
