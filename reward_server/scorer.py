"""A request in, an answer out. Every back end ends here, which is why they all agree."""

import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from capcritic.common.errors import RequestError
from capcritic.common.messages import AnswerItem, RequestItem, RewardAnswer, RewardRequest
from capcritic.embedder.sentences import Embedder
from capcritic.reward_server.advantages import baselines_and_advantages
from capcritic.reward_server.candidates import Candidates
from capcritic.reward_server.given_references import set_of_items
from capcritic.reward_server.hinge.settings import HINGE
from capcritic.reward_server.reference_set import ReferenceSet
from capcritic.reward_server.rewards import find_reward

# Raised whenever the same request would get another answer.
SCORER_VERSION = 1

Held = TypeVar("Held")
Timer = Callable[[str, float], None]
"""Is told each reward's name, and the seconds that it took."""


def find_set(sets: Mapping[str, Held], request: RewardRequest) -> Held:
    if request.reference_set is None or request.reference_set not in sets:
        raise RequestError(f"There is no reference set {request.reference_set}.")
    return sets[request.reference_set]


def score(
    request: RewardRequest, references: ReferenceSet, embedder: Embedder | None = None, timer: Timer | None = None
) -> RewardAnswer:
    by_id = [item for item in request.items if item.references is None]
    given = [item for item in request.items if item.references is not None]
    images = references.numbers_of([item.image_id for item in by_id])
    answers = _score_items(request, by_id, images, references, embedder, timer) if by_id or not given else []
    if given:
        own = set_of_items(given, references, ranked=HINGE in request.rewards)
        first, second = iter(answers), iter(_score_items(request, given, np.arange(len(given)), own, embedder, timer))
        answers = [next(first if item.references is None else second) for item in request.items]
    return RewardAnswer(items=answers, reference_set=references.name, scorer_version=SCORER_VERSION)


def _score_items(
    request: RewardRequest,
    items: list[RequestItem],
    images: NDArray[np.int64],
    references: ReferenceSet,
    embedder: Embedder | None,
    timer: Timer | None,
) -> list[AnswerItem]:
    captions, ended, sizes = _flatten(items)
    candidates = Candidates(
        captions, images.repeat(sizes), ended, request.end_token, references.tokenizer, embedder, request.bad_endings
    )
    parts = {}
    for name in request.rewards:
        started = time.perf_counter()
        if references.own and name in references.own.functions:
            parts[name] = references.own.score(name, candidates)
        else:
            parts[name] = find_reward(name).score(candidates, references)
        if timer:
            timer(name, time.perf_counter() - started)
    with np.errstate(over="ignore", invalid="ignore"):
        weighted = np.sum([weight * parts[name] for name, weight in request.rewards.items()], axis=0)
    if not np.isfinite(weighted).all():
        raise RequestError(f"The rewards {request.rewards} gave a number that is not finite.")

    totals, components = weighted.tolist(), {name: part.tolist() for name, part in parts.items()}
    answers, start = [], 0
    for item, size in zip(items, sizes, strict=True):
        own = slice(start, start + len(item.captions))
        answer = AnswerItem(rewards=totals[own], components={name: part[own] for name, part in components.items()})
        if request.baseline:
            group = totals[start : start + size]
            answer.baselines, answer.advantages = baselines_and_advantages(request.baseline, group)
        answers.append(answer)
        start += size
    return answers


def _flatten(items: list[RequestItem]) -> tuple[list[str], NDArray[np.bool_], list[int]]:
    """Every caption, each image's baseline caption after its own; whether each ended; and how many each image has."""
    captions: list[str] = []
    ended: list[bool] = []
    sizes = []
    for item in items:
        before = len(captions)
        captions += item.captions
        ended += item.ended or [True] * len(item.captions)
        if item.baseline_caption is not None:
            captions.append(item.baseline_caption)
            ended.append(item.baseline_ended)
        sizes.append(len(captions) - before)
    return captions, np.array(ended, np.bool_), sizes
