"""Estimates what an unfinished caption is worth, by scoring it with the rewards that are cheap enough for that."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from capcritic.common.errors import RequestError
from capcritic.reward_server.rewards import calls
from capcritic.reward_server.rewards.batch import Batch
from capcritic.reward_server.rewards.traits import get_traits
from capcritic.reward_server.scoring.prepared_set import PreparedReward

Continuation = tuple[str, str | None]
"""A prefix of a caption, and the text of a token that follows it. The end token is None."""

# Alone, a short prefix would have a high precision and a heavy length penalty, and the finished caption will have
# neither. So a prefix is padded to the length of its references, with words that match nothing.
_MAX_PADDING_WORDS = 40
_PADDING_WORDS = [f" zq{number}" for number in range(_MAX_PADDING_WORDS)]
_PADDING_BY_LENGTH = ["".join(_PADDING_WORDS[:length]) for length in range(_MAX_PADDING_WORDS + 1)]


def continuation_values(
    continuations_by_row: Mapping[int, Sequence[Continuation]],
    batch: Batch,
    rewards: Mapping[str, PreparedReward],
    weights: Mapping[str, float],
) -> dict[int, dict[Continuation, float]]:
    """Returns the value of each continuation, for the image of the row of `batch` that it is listed under.

    A value is the weighted sum of the rewards that score prefixes. It is 0 if there are no such rewards.
    """
    rows: list[int] = []
    texts: list[str] = []
    ended: list[bool] = []
    for row, continuations in continuations_by_row.items():
        padded_length = _padded_length(batch, row)
        rows += [row] * len(continuations)
        texts += [_text_to_score(prefix, token, padded_length) for prefix, token in continuations]
        ended += [token is None for _, token in continuations]
    prefix_batch = batch.with_captions(rows, texts, ended)

    values = np.zeros(len(texts))
    for name, (reward, state) in rewards.items():
        if weights[name] and get_traits(reward).scores_prefixes:
            values += weights[name] * calls.score(reward, prefix_batch, state).values

    if not np.isfinite(values).all():
        raise RequestError(f"The rewards {weights} gave a prefix a number that is not finite.")

    remaining_values = iter(values.tolist())
    return {
        row: dict(zip(continuations, remaining_values, strict=False))
        for row, continuations in continuations_by_row.items()
    }


def _padded_length(batch: Batch, row: int) -> int:
    """Returns the number of words that a prefix is padded to, which is the mean length of its image's references."""
    references = batch.data.references[batch.numbers[row]] if batch.data.references else ()
    if not references:
        return 0
    mean_length = fmean(len(reference.split()) for reference in references)
    return min(round(mean_length), _MAX_PADDING_WORDS)


def _text_to_score(prefix: str, token: str | None, padded_length: int) -> str:
    if token is None:
        return prefix.strip()
    text = (prefix + token).strip()
    missing_words = max(padded_length - len(text.split()), 0)
    return text + _PADDING_BY_LENGTH[missing_words]
