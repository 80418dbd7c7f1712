"""Gives each clause of a caption an advantage of its own, so that a true clause gets more than a false one beside it.

A reward says what some spans of a caption earned. A span's clause is the span with all the text since the span before
it, because those are the words that led to it. A clause's advantage is its caption's advantage plus its span's credit.
The caption's advantage is kept, because a clause's own credit does not see what the clause rules out later.
"""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from capcritic.common.errors import RequestError
from capcritic.reward_server.rewards.base import Span
from capcritic.reward_server.rewards.batch import Batch
from capcritic.reward_server.rewards.results import CheckedScores

WeightedSpans = tuple[float, Sequence[Span]]
"""One reward's weight, and its spans for one caption."""


def advantages_by_clause(
    scores: Mapping[str, CheckedScores], weights: Mapping[str, float], batch: Batch, row: int, caption_advantage: float
) -> list[Span]:
    """Returns `clause_advantages` for one row of a scored batch."""
    by_reward = [(weights[name], result.spans[row]) for name, result in scores.items() if result.spans is not None]
    stretches = clause_advantages(batch.completions[row], batch.captions[row], by_reward, caption_advantage)
    if not all(math.isfinite(advantage) for _, _, advantage in stretches):
        raise RequestError(f"The spans of the rewards {weights} gave a number that is not finite.")
    return stretches


def clause_advantages(
    completion: str, caption: str, by_reward: Sequence[WeightedSpans], caption_advantage: float
) -> list[Span]:
    """Returns adjacent stretches that cover `completion`, each with its advantage.

    The spans count the characters of `caption`, which is the part of the completion that was scored. The last stretch
    is the text after all spans. It may be empty, and it is also the stretch of the end token.
    """
    ends = sorted({end for _, spans in by_reward for _, end, _ in spans})
    advantages = np.full(len(ends) + 1, caption_advantage)

    for weight, spans in by_reward:
        credit_by_end: dict[int, float] = {}
        for _, end, credit in spans:
            credit_by_end[end] = credit_by_end.get(end, 0) + credit

        # Another reward's spans may cut this reward's clause into several stretches.
        first_stretch = 0
        for end, credit in sorted(credit_by_end.items()):
            after_last_stretch = bisect_right(ends, end)
            advantages[first_stretch:after_last_stretch] += weight * credit
            first_stretch = after_last_stretch

    boundaries = [0, *_offsets_in_completion(ends, caption, completion), len(completion)]
    stretches = zip(pairwise(boundaries), advantages.tolist(), strict=True)
    return [(start, end, advantage) for (start, end), advantage in stretches]


def _offsets_in_completion(ends: list[int], caption: str, completion: str) -> list[int]:
    """Moves ends of spans from the caption to the completion, which may also have reasoning, tags or Markdown."""
    start = completion.rfind(caption)
    if start >= 0:
        return [start + end for end in ends]

    # The characters are matched from the back, since a caption comes after any reasoning. One that was changed, as by
    # an escape in JSON, is passed over.
    characters = set(completion)
    offsets = [0] * (len(caption) + 1)
    limit = len(completion)
    for end in range(len(caption), 0, -1):
        character = caption[end - 1]
        found = completion.rfind(character, 0, limit) if character in characters else -1
        if found < 0:
            characters.discard(character)
        offsets[end] = found + 1 if found >= 0 else limit
        limit = found if found >= 0 else limit
    return [offsets[end] for end in ends]
