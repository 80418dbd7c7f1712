"""Estimates what an unfinished caption is worth, by scoring it as it stands with the rewards that are cheap enough."""

from collections.abc import Mapping, Sequence

from capcritic.reward_server.rewards import calls
from capcritic.reward_server.rewards.batch import Batch
from capcritic.reward_server.rewards.results import weighted_sum
from capcritic.reward_server.rewards.traits import get_traits
from capcritic.reward_server.scoring.prepared_set import PreparedReward

Continuation = tuple[str, str | None]
"""A prefix of a caption, and the text of a token that follows it. The end token is None."""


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
        rows += [row] * len(continuations)
        texts += [(prefix + (token or "")).strip() for prefix, token in continuations]
        ended += [token is None for _, token in continuations]
    prefix_batch = batch.with_captions(rows, texts, ended)

    scores = {}
    for name, (reward, state) in rewards.items():
        if weights[name] and get_traits(reward).scores_prefixes:
            scores[name] = calls.score(reward, prefix_batch, state)
    values = weighted_sum(scores, weights, len(texts))

    remaining_values = iter(values.tolist())
    return {
        row: dict(zip(continuations, remaining_values, strict=False))
        for row, continuations in continuations_by_row.items()
    }
