"""A request in, an answer out. Every back end ends here, which is why they all agree."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from capcritic.common.errors import RewardError
from capcritic.common.messages import AnswerItem, RewardAnswer, RewardRequest
from capcritic.embedder.sentences import Embedder
from capcritic.reward_server.advantages import baselines_and_advantages
from capcritic.reward_server.candidates import Candidates
from capcritic.reward_server.reference_set import ReferenceSet
from capcritic.reward_server.rewards import find_reward

# Raised whenever the same request would get another answer.
SCORER_VERSION = 1

Held = TypeVar("Held")


def find_set(sets: Mapping[str, Held], request: RewardRequest) -> Held:
    if request.reference_set not in sets:
        raise RewardError(f"There is no reference set {request.reference_set}.")
    return sets[request.reference_set]


def score(request: RewardRequest, references: ReferenceSet, embedder: Embedder | None = None) -> RewardAnswer:
    candidates, sizes = _flatten(request, references, embedder)
    parts = {name: find_reward(name).score(candidates, references) for name in request.rewards}
    with np.errstate(over="ignore", invalid="ignore"):
        weighted = np.sum([weight * parts[name] for name, weight in request.rewards.items()], axis=0)
    if not np.isfinite(weighted).all():
        raise RewardError(f"The rewards {request.rewards} gave a number that is not finite.")

    totals, components = weighted.tolist(), {name: part.tolist() for name, part in parts.items()}
    items, start = [], 0
    for item, size in zip(request.items, sizes, strict=True):
        own = slice(start, start + len(item.captions))
        answer = AnswerItem(rewards=totals[own], components={name: part[own] for name, part in components.items()})
        if request.baseline:
            group = totals[start : start + size]
            answer.baselines, answer.advantages = baselines_and_advantages(request.baseline, group)
        items.append(answer)
        start += size
    return RewardAnswer(items=items, reference_set=references.name, scorer_version=SCORER_VERSION)


def _flatten(
    request: RewardRequest, references: ReferenceSet, embedder: Embedder | None
) -> tuple[Candidates, list[int]]:
    """Every caption, with each image's baseline caption after its own, and how many belong to each image."""
    captions: list[str] = []
    ended: list[bool] = []
    sizes = []
    for item in request.items:
        before = len(captions)
        captions += item.captions
        ended += item.ended or [True] * len(item.captions)
        if item.baseline_caption is not None:
            captions.append(item.baseline_caption)
            ended.append(item.baseline_ended)
        sizes.append(len(captions) - before)
    images = references.numbers_of([item.image_id for item in request.items]).repeat(sizes)
    return Candidates(
        captions, images, np.array(ended, np.bool_), request.end_token, references.tokenizer, embedder
    ), sizes
