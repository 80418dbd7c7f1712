"""The reinforcement stage: sample captions, have them scored, and follow the advantages with REINFORCE."""

import math
import time
from collections import defaultdict
from concurrent.futures import Future
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from capcritic.common.caption_stats import caption_stats
from capcritic.common.messages import CAPTION_BASELINES, Baseline, RewardBackend, ScoreAnswer, ScoreItem, ScoreRequest
from capcritic.embedder.devices import autocast
from capcritic.learner.data.features import ImageSet
from capcritic.learner.objectives.losses import kl_loss, reinforce_loss, rescored
from capcritic.learner.objectives.xe import ReferenceBatches
from capcritic.learner.policies.captioner import Captioner, State
from capcritic.learner.policies.decoding import Samples, draw_uniforms, greedy, sample
from capcritic.learner.randomness import batch_rows, derive_seed
from capcritic.learner.settings import RlSettings
from capcritic.learner.training.team import ALONE, Team

Seen = dict[str, list[float]]
"""A step's measurements."""
_SUMMED = ("loss", "xe_loss", "reward_wait")


@dataclass(frozen=True)
class _Part:
    """Some of an update's images, and the random numbers that their captions are drawn with."""

    rows: NDArray[np.int64]
    uniforms: Tensor
    baseline_uniforms: Tensor | None


@dataclass(frozen=True)
class _Rollout:
    samples: Samples
    texts: list[str]
    answer: Future[ScoreAnswer]
    at_start: Samples | None
    """The same captions, with the starting model's log-probabilities."""


class Reinforce:
    """The loss is `xe_weight * XE + rl_weight * RL + kl_weight * KL`, each a mean of its captions' sums."""

    name = "rl"

    def __init__(
        self,
        model: Captioner,
        images: ImageSet,
        settings: RlSettings,
        max_length: int,
        seed: int,
        rewards: RewardBackend,
        reference_set: str,
        take_turns: bool = False,
        team: Team = ALONE,
    ) -> None:
        """With `take_turns`, the learner rests while rewards are computed, since they need its cores."""
        self._take_turns, self._team = take_turns, team
        self._model, self._images, self._settings, self._max_length = model, images, settings, max_length
        self._rewards, self._reference_set = rewards, reference_set
        self._seed = derive_seed(seed, self.name)
        self.steps_per_epoch = math.ceil(len(images.examples) / settings.batch_size)
        self.total_steps = settings.steps
        self.headline = "reward" if settings.rl_weight else "loss"
        # Before any checkpoint is loaded, so that a resumed run is held to the same model.
        self._start = model.frozen_copy() if settings.kl_weight else None
        if settings.xe_weight:
            xe_seed = derive_seed(seed, self.name, "xe")
            self._references = ReferenceBatches(model, images, settings, max_length, xe_seed, team)

    def backward(self, step: int) -> dict[str, float]:
        team, last_loss = self._team, []

        def work() -> Seen:
            seen: Seen = defaultdict(list)
            last_loss.append(self._last_term(step, seen))
            return seen

        # Before the gradients are summed, so that one learner's failed reward leaves no other waiting.
        by_learner = team.each(work)
        team.finish(last_loss[0])
        merged: Seen = defaultdict(list)
        for seen in by_learner:
            for name, values in seen.items():
                merged[name] += values
        metrics = {name: (sum if name in _SUMMED else fmean)(values) for name, values in merged.items()}
        return {name: value / team.size if name == "reward_wait" else value for name, value in metrics.items()}

    def _last_term(self, step: int, seen: Seen) -> Tensor:
        """The loss's last term, for `Team.finish`. The gradients of the terms before it are added on the way."""
        if not self._settings.rl_weight:
            return self._xe_loss(step, seen)
        first, *later = self._parts(step)
        rollout = self._roll_out(first, seen)
        # The XE term, and each later micro-batch, are computed while the pool scores the one before.
        if self._settings.xe_weight:
            self._team.accumulate(self._xe_loss(step, seen))
        for part in later:
            following = self._roll_out(part, seen)
            self._team.accumulate(self._rl_loss(rollout, seen))
            rollout = following
        return self._rl_loss(rollout, seen)

    def _parts(self, step: int) -> list[_Part]:
        """Random numbers are drawn for the whole update, so samples are the same for any learners and parts."""
        settings, count = self._settings, self._settings.batch_size
        rows = batch_rows(self._seed, len(self._images.examples), count, step)
        uniforms = draw_uniforms(self._model, count * settings.samples, self._max_length).unflatten(1, (count, -1))
        more = draw_uniforms(self._model, count, self._max_length) if settings.baseline == "sample" else None
        return [
            _Part(rows[places], uniforms[:, places].flatten(1, 2), None if more is None else more[:, places])
            for places in np.array_split(np.arange(count)[self._team.share(count)], settings.micro_batches)
        ]

    def _roll_out(self, part: _Part, seen: Seen) -> _Rollout:
        # Without dropout, the policy that is trained is the one that was sampled.
        model, settings = self._model.eval(), self._settings
        with autocast(model.device):
            state = model.encode(features := self._images.features(part.rows))
        with autocast(model.device), torch.set_grad_enabled(not model.parallel_forward):
            samples = self._sample(state, part.uniforms, settings.samples)
        texts, ended = samples.spell(model.vocabulary)
        seen["cut_off"] += [float(not has_ended) for has_ended in ended]
        items = items_of(self._images, part.rows, texts, ended)
        if settings.baseline in CAPTION_BASELINES:
            for item, text, did_end in zip(items, *self._baseline_captions(state, part), strict=True):
                item.baseline_caption, item.baseline_ended = text, did_end

        answer = self._rewards.submit(request_for(items, settings, self._reference_set, settings.baseline))
        if self._take_turns:
            _wait_for(answer, seen)
        if model.parallel_forward:
            with autocast(model.device):
                samples = rescored(model, state, samples, settings.temperature)
        with autocast(model.device), torch.no_grad():
            start = self._start
            at_start = None if start is None else rescored(start, start.encode(features), samples, settings.temperature)
        return _Rollout(samples, texts, answer, at_start)

    def _sample(self, state: State, uniforms: Tensor, copies: int) -> Samples:
        temperature = self._settings.temperature
        return sample(self._model, state, self._max_length, uniforms=uniforms, copies=copies, temperature=temperature)

    @torch.no_grad()
    def _baseline_captions(self, state: State, part: _Part) -> tuple[list[str], list[bool]]:
        model, uniforms = self._model, part.baseline_uniforms
        with autocast(model.device):
            captions = greedy(model, state, self._max_length) if uniforms is None else self._sample(state, uniforms, 1)
        return captions.spell(model.vocabulary)

    def _xe_loss(self, step: int, seen: Seen) -> Tensor:
        last_term, loss = self._references.last_term(step, self._settings.xe_weight)
        seen["loss"].append(loss.weighted)
        seen["xe_loss"].append(loss.per_token)
        return last_term

    def _rl_loss(self, rollout: _Rollout, seen: Seen) -> Tensor:
        samples, settings = rollout.samples, self._settings
        seen["entropy"] += samples.entropies[samples.mask].tolist()
        for name, value in caption_stats(rollout.texts, self._model.vocabulary.tokenizer).items():
            seen[name] += [value] * len(rollout.texts)

        items = _wait_for(rollout.answer, seen).items
        advantages = [advantage for item in items for advantage in item.advantages or ()]
        count = settings.batch_size * settings.samples
        limit = self._max_length if settings.discount_from == "limit" else None
        loss = settings.rl_weight * reinforce_loss(
            samples, samples.log_probs.new_tensor(advantages), settings.gamma, count, limit
        )
        if rollout.at_start and settings.kl_weight:
            term, divergences = kl_loss(samples, rollout.at_start, count)
            loss = loss + settings.kl_weight * term
            seen["kl"] += divergences.tolist()

        seen["loss"].append(loss.item())
        seen["advantage"] += advantages
        seen["advantage_abs"] += map(abs, advantages)
        for item in items:
            seen["reward"] += item.rewards
            seen["baseline"] += item.baselines or ()
            seen["too_long"] += map(float, item.too_long or [False] * len(item.rewards))
            for name, values in item.components.items():
                seen[f"reward_{name}"] += values
        return loss


def items_of(images: ImageSet, rows: NDArray[np.int64], texts: list[str], ended: list[bool]) -> list[ScoreItem]:
    """Each of these images has as many of the captions, one image's after another's."""
    each = len(texts) // len(rows)
    owns = (slice(start, start + each) for start in range(0, len(texts), each))
    return [
        ScoreItem(image_id=str(images.examples[row].image_id), captions=texts[own], ended=ended[own])
        for row, own in zip(rows, owns, strict=True)
    ]


def request_for(
    items: list[ScoreItem], settings: RlSettings, reference_set: str, baseline: Baseline | None
) -> ScoreRequest:
    return ScoreRequest(
        items=items,
        reference_set=reference_set,
        rewards=settings.rewards,
        baseline=baseline,
        end_token=settings.end_token,
        extract=False,  # Its captions have only the words of the references, from which markers are gone.
        **settings.reward_options,
    )


def _wait_for(answer: Future[ScoreAnswer], seen: Seen) -> ScoreAnswer:
    started = time.perf_counter()
    result = answer.result()
    seen["reward_wait"].append(time.perf_counter() - started)
    return result
