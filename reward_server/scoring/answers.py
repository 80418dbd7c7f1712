"""A request in, an answer out. Every back end ends here, which is why they all agree."""

import time
from collections.abc import Callable, Collection, Iterable
from itertools import accumulate
from math import fsum, sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capcritic.common.completions import bare_references
from capcritic.common.completions.setting import Extract
from capcritic.common.errors import RequestError, suggest
from capcritic.common.explanations import Explanation
from capcritic.common.messages import (
    CAPTION_BASELINES,
    AnswerItem,
    Baseline,
    ScoreAnswer,
    ScoreItem,
    ScoreRequest,
)
from capcritic.common.photos import Photo
from capcritic.common.tokenizer import tokenizer_for
from capcritic.embedder.serving.models import Models
from capcritic.reward_server.rewards.base import Batch, Reward
from capcritic.reward_server.rewards.language_check import require_readable
from capcritic.reward_server.rewards.registry import canonical
from capcritic.reward_server.scoring.completion_batch import CompletionBatch
from capcritic.reward_server.scoring.filler import cost_of
from capcritic.reward_server.sets.caption_set import CaptionSet

# Raised whenever the same request would get another answer.
SCORER_VERSION = 3
# Keeps a group of tied rewards at advantage 0, where rounding error alone would be scaled up to 1.
_GROUP_EPSILON = 1e-6
_IN_THE_SET, _NO_REFERENCES = "in the set", "no references"

Timer = Callable[[str, float], None]
"""Is told each reward's name, and the seconds that it took."""


def score(request: ScoreRequest, data: CaptionSet, models: Models, timer: Timer | None = None) -> ScoreAnswer:
    """`data` is prepared for the request's rewards."""
    if unknown := [name for name in request.rewards if canonical(name) not in data.rewards]:
        raise RequestError(f"There is no reward {unknown[0]!r:.80} here. {suggest(unknown[0], data.rewards)}")
    held = {name: data.rewards[canonical(name)] for name in request.rewards}
    rewards = [reward for reward, _ in held.values()]
    needs = {need for reward in rewards for need in reward.needs}
    if request.check_language:
        require_readable(rewards, [item.references for item in request.items if item.references])

    def answer(items: list[ScoreItem], kind: str) -> list[AnswerItem]:
        texts, ended, sizes = _flatten(items)
        completions = CompletionBatch.of(texts, request)
        if any(reward.reads_sentences for reward in rewards):
            completions = completions.within_the_sentence_limit()
        own, numbers = _set_of(items, kind, data, needs, request.extract)
        owners = [item for item, size in zip(items, sizes, strict=True) for _ in range(size)]
        photos = _photos_of(owners, data, needs)
        images = ([item.image_id for item in owners], own, numbers.repeat(sizes))
        batch = Batch(completions.captions, texts, *images, ended, models, photos, request.end_token, request)
        parts = {}
        for name, (reward, state) in held.items():
            started = time.perf_counter()
            parts[name] = np.asarray(reward.score(batch, state), np.float64)
            parts |= {f"{name}.{key}": np.asarray(each, np.float64) for key, each in reward.parts(batch, state).items()}
            if timer:
                timer(name, time.perf_counter() - started)
        filler = completions.filler(batch)
        answers = _answers(request, items, sizes, parts, completions, filler)
        if request.explain:
            explanations = _explanations(batch, held.values())
            for each, start in zip(answers, accumulate([0, *sizes]), strict=False):
                each.explanations = explanations[start : start + len(each.rewards)]
        return answers

    kinds = [_kind_of(item, data) for item in request.items]
    pairs = list(zip(kinds, request.items, strict=True))
    by_kind = {kind: iter(answer([item for own, item in pairs if own == kind], kind)) for kind in dict.fromkeys(kinds)}
    answers = [next(by_kind[kind]) for kind in kinds]
    return ScoreAnswer(items=answers, reference_set=data.name or None, scorer_version=SCORER_VERSION)


def _explanations(batch: Batch, held: Iterable[tuple[Reward, Any]]) -> list[Explanation]:
    for reward, state in held:
        if explanations := reward.explain(batch, state):
            return explanations
    raise RequestError("None of these rewards explains itself. Name critic, soft_match, entailment or image_match.")


def _kind_of(item: ScoreItem, stored: CaptionSet) -> str:
    """Items with references of their own are scored apart, by the tokenizer that suits each."""
    if item.references:
        return tokenizer_for(item.references, usual=stored.tokenizer)
    return _IN_THE_SET if item.image_id and stored.ids else _NO_REFERENCES


def _set_of(
    items: list[ScoreItem], kind: str, stored: CaptionSet, needs: Collection[str], extract: Extract
) -> tuple[CaptionSet, NDArray[np.int64]]:
    """The set that has these items' references, and each one's number in it."""
    ids = [item.image_id for item in items]
    if "references" in needs and (kind == _NO_REFERENCES or (kind == _IN_THE_SET and not stored.references)):
        raise RequestError("These rewards need references. Give an image_id or references: an id needs a set.")
    if kind == _IN_THE_SET:
        return stored, stored.numbers_of(ids)
    if kind == _NO_REFERENCES:
        return CaptionSet(ids, tokenizer=stored.tokenizer, is_from_a_request=True), np.arange(len(items))
    references = [bare_references(item.references or (), extract) for item in items]
    has_vectors = "image_vectors" in needs and stored.image_vectors is not None
    vectors = np.asarray(stored.image_vectors)[stored.numbers_of(ids)] if has_vectors else None
    given = CaptionSet(ids, references, tokenizer=kind, image_vectors=vectors, is_from_a_request=True)
    for item, start, stop in zip(items, given.image_starts, given.image_starts[1:], strict=False):
        if not "".join(given.tokenized[start:stop]).strip():
            raise RequestError(
                f"The {kind} tokenizer finds no word in the references {item.references!r:.80} "
                f"(image_id {item.image_id!r:.80})."
            )
    return given, np.arange(len(items))


def _photos_of(items: list[ScoreItem], stored: CaptionSet, needs: Collection[str]) -> list[Photo]:
    # Beside references of its own, an id is only a label, unless the photo is needed.
    needed = "photo" in needs
    if stored.photos and all(item.image or (item.image_id and (needed or not item.references)) for item in items):
        ids = [*dict.fromkeys(item.image_id for item in items if not item.image)]
        by_id = {image_id: stored.photos[number] for image_id, number in zip(ids, stored.numbers_of(ids), strict=True)}
        return [item.image or by_id[item.image_id] for item in items]
    if all(item.image for item in items):
        return [item.image for item in items if item.image]
    if needed:
        ways = "give each item's `image` (images= in Python), or use a set that has photos"
        raise RequestError(f"These rewards look at the photo, so {ways}.")
    return []


def _answers(
    request: ScoreRequest,
    items: list[ScoreItem],
    sizes: list[int],
    parts: dict[str, NDArray[np.float64]],
    completions: CompletionBatch,
    filler: NDArray[np.float64] | None,
) -> list[AnswerItem]:
    with np.errstate(over="ignore", invalid="ignore"):
        weighted = np.sum([weight * parts[name] for name, weight in request.rewards.items()], axis=0)
    if not np.isfinite(weighted).all():
        raise RequestError(f"The rewards {request.rewards} gave a number that is not finite.")

    costs = None if filler is None else cost_of(filler, weighted)
    totals = (weighted if costs is None else weighted - costs).tolist()
    components = {name: part.tolist() for name, part in parts.items()}
    answers, start = [], 0
    for item, size in zip(items, sizes, strict=True):
        own = slice(start, start + len(item.captions))
        answer = AnswerItem(rewards=totals[own], components={name: part[own] for name, part in components.items()})
        if completions.extracted and completions.extracted[own] != item.captions:
            answer.extracted = list(completions.extracted[own])
        if completions.too_long and any(completions.too_long[own]):
            answer.too_long = list(completions.too_long[own])
        if costs is not None and costs[own].any():
            answer.filler = costs[own].tolist()
        if request.baseline:
            group = totals[start : start + size]
            answer.baselines, answer.advantages = _baselines_and_advantages(request.baseline, group)
        answers.append(answer)
        start += size
    return answers


def _flatten(items: list[ScoreItem]) -> tuple[list[str], NDArray[np.bool_], list[int]]:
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


def _baselines_and_advantages(kind: Baseline, rewards: list[float]) -> tuple[list[float], list[float]]:
    """For one image. With `greedy` or `sample`, the last reward is the baseline caption's, and gets no entry."""
    count, total, scale = len(rewards), fsum(rewards), 1.0
    if kind in CAPTION_BASELINES:
        *rewards, baseline = rewards
        baselines = [baseline] * len(rewards)
    elif kind == "leave-one-out":
        baselines = [(total - reward) / (count - 1) for reward in rewards]
    else:
        mean = total / count
        baselines = [mean] * count
        scale = sqrt(fsum((reward - mean) ** 2 for reward in rewards) / (count - 1)) + _GROUP_EPSILON
    return baselines, [(reward - baseline) / scale for reward, baseline in zip(rewards, baselines, strict=True)]
