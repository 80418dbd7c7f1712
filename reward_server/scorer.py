"""A request in, an answer out. Every back end ends here, which is why they all agree."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from capcritic.common.errors import RequestError
from capcritic.common.messages import AnswerItem, RequestItem, RewardAnswer, RewardRequest
from capcritic.embedder.sentences import Embedder
from capcritic.reward_server.advantages import baselines_and_advantages
from capcritic.reward_server.candidates import Candidates
from capcritic.reward_server.completion_batch import CompletionBatch
from capcritic.reward_server.filler import cost_of
from capcritic.reward_server.given_references import set_of_items, tokenizer_of
from capcritic.reward_server.hinge.settings import HINGE
from capcritic.reward_server.reference_set import ReferenceSet
from capcritic.reward_server.rewards import find_reward

# Raised whenever the same request would get another answer.
SCORER_VERSION = 2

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
    def answer(items: list[RequestItem], tokenizer: str | None) -> list[AnswerItem]:
        if tokenizer is None:
            own, images = references, references.numbers_of([item.image_id for item in items])
        else:
            own = set_of_items(items, references, tokenizer, bool(request.extract), ranked=HINGE in request.rewards)
            images = np.arange(len(items))
        return _score_items(request, items, images, own, embedder, timer)

    # Items with references of their own are scored apart, by the tokenizer that suits each.
    kinds = [None if item.references is None else tokenizer_of(item, references) for item in request.items]
    if not any(kinds):
        answers = answer(request.items, None)
    else:
        pairs = list(zip(kinds, request.items, strict=True))
        by_kind = {
            kind: iter(answer([item for own, item in pairs if own == kind], kind)) for kind in dict.fromkeys(kinds)
        }
        answers = [next(by_kind[kind]) for kind in kinds]
    return RewardAnswer(items=answers, reference_set=references.name, scorer_version=SCORER_VERSION)


def _score_items(
    request: RewardRequest,
    items: list[RequestItem],
    images: NDArray[np.int64],
    references: ReferenceSet,
    embedder: Embedder | None,
    timer: Timer | None,
) -> list[AnswerItem]:
    texts, ended, sizes = _flatten(items)
    batch = CompletionBatch.of(texts, request, references.tokenizer)
    candidates = Candidates(
        batch.captions,
        images.repeat(sizes),
        ended,
        request.end_token,
        references.tokenizer,
        embedder,
        request.bad_endings,
    )
    parts = {}
    for name in request.rewards:
        started = time.perf_counter()
        if references.own and name in references.own.functions:
            parts[name] = references.own.score(name, replace(candidates, captions=texts))  # It may judge the tags.
        else:
            parts[name] = find_reward(name).score(candidates, references)
        if timer:
            timer(name, time.perf_counter() - started)
    with np.errstate(over="ignore", invalid="ignore"):
        weighted = np.sum([weight * parts[name] for name, weight in request.rewards.items()], axis=0)
    if not np.isfinite(weighted).all():
        raise RequestError(f"The rewards {request.rewards} gave a number that is not finite.")

    costs = None if batch.filler is None else cost_of(batch.filler, weighted)
    totals = (weighted if costs is None else weighted - costs).tolist()
    components = {name: part.tolist() for name, part in parts.items()}
    answers, start = [], 0
    for item, size in zip(items, sizes, strict=True):
        own = slice(start, start + len(item.captions))
        answer = AnswerItem(rewards=totals[own], components={name: part[own] for name, part in components.items()})
        if batch.extracted and batch.extracted[own] != item.captions:
            answer.extracted = list(batch.extracted[own])
        if costs is not None and costs[own].any():
            answer.filler = costs[own].tolist()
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
