"""Gives each token of a caption an advantage of its own, from what it adds to the reward of the words before it.

A token's gain is the change that it makes to the value of the unfinished caption. A caption's gains add up to its
reward, apart from a remainder, so the gradient of the expected reward has two terms at each position:

- the token's own gain, which is summed exactly over the position's candidates, where REINFORCE takes one sample;
- the expected gains of the later positions and the remainder, less the same for the image's other captions.

The gradient is unbiased whatever the values are. Better values only make it less noisy. docs/methods.md says more.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from capcritic.common.token_choices import TokenChoices
from capcritic.reward_server.rewards.base import FloatArray
from capcritic.reward_server.scoring.prefix_values import Continuation


class WordCredit(NamedTuple):
    """The advantages of one image's captions, as the fields of `AnswerItem` with the same names describe them."""

    token_advantages: list[list[float]]
    candidate_advantages: list[list[list[float]]]


class _Gains(NamedTuple):
    """The gains at each position of one caption."""

    of_candidates: list[list[float]]
    unlisted: FloatArray
    """The gain of the token that was drawn if it is not a candidate, and otherwise 0."""
    later: FloatArray
    """An unbiased estimate of all that the caption gains after the position, without the remainder."""
    total: float
    """The sum of the gains of the tokens that were drawn."""


def list_continuations(captions: Sequence[TokenChoices]) -> list[Continuation]:
    """Returns the distinct continuations whose values `word_advantages` needs for these captions of one image."""
    continuations: dict[Continuation, None] = {}
    for caption in captions:
        for prefix, token, candidates in zip(caption.prefixes(), caption.tokens, caption.candidates, strict=False):
            continuations[prefix, token] = None
            for candidate, _ in candidates:
                continuations[prefix, candidate] = None
    return list(continuations)


def word_advantages(
    captions: Sequence[TokenChoices], rewards: Sequence[float], values: Mapping[Continuation, float]
) -> WordCredit:
    """Returns the advantages of one image's captions, with a leave-one-out baseline at each position."""
    all_gains = [_gains(caption, values) for caption in captions]

    # The remainder holds the rewards that score no prefixes, and any way in which the tokens' texts misspell a caption.
    longest = max(len(caption.tokens) for caption in captions)
    rewards_to_go = np.zeros((len(captions), longest))
    for row, gains in enumerate(all_gains):
        remainder = rewards[row] - gains.total
        rewards_to_go[row, : len(gains.later)] = gains.later
        rewards_to_go[row] += remainder
    baselines = (rewards_to_go.sum(0) - rewards_to_go) / (len(captions) - 1)

    token_advantages = []
    for gains, advantages_to_go in zip(all_gains, rewards_to_go - baselines, strict=True):
        advantages = gains.unlisted + advantages_to_go[: len(gains.unlisted)]
        token_advantages.append(advantages.tolist())
    return WordCredit(token_advantages, [gains.of_candidates for gains in all_gains])


def _gains(caption: TokenChoices, values: Mapping[Continuation, float]) -> _Gains:
    """Returns a caption's gains. They are 0 at the positions that come too late to get credit of their own."""
    of_candidates = [[0.0] * len(candidates) for candidates in caption.candidates]
    unlisted = np.zeros(len(caption.tokens))
    expected = np.zeros(len(caption.tokens))

    prefix_value = 0.0
    for position, prefix in enumerate(caption.prefixes()):
        expected_gain = 0.0
        for index, (candidate, probability) in enumerate(caption.candidates[position]):
            gain = values[prefix, candidate] - prefix_value
            of_candidates[position][index] = gain
            expected_gain += probability * gain

        next_value = values[prefix, caption.tokens[position]]
        if not caption.is_candidate[position]:
            unlisted[position] = next_value - prefix_value
        expected[position] = expected_gain
        prefix_value = next_value

    expected += unlisted
    later = expected.sum() - expected.cumsum()
    return _Gains(of_candidates, unlisted, later, total=prefix_value)
