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

from capcritic.common.messages import CAPTION_BASELINES, RequestItem, RewardAnswer, RewardBackend, RewardRequest
from capcritic.learner.caption_stats import caption_stats
from capcritic.learner.captioner import Captioner, State
from capcritic.learner.decoding import Samples, greedy, repeat_rows, sample
from capcritic.learner.devices import autocast
from capcritic.learner.features import ImageSet
from capcritic.learner.losses import reinforce_loss, rescored
from capcritic.learner.randomness import batch_rows, derive_seed
from capcritic.learner.settings import RlSettings
from capcritic.learner.xe import ReferenceBatches


@dataclass(frozen=True)
class _Rollout:
    samples: Samples
    texts: list[str]
    answer: Future[RewardAnswer]


class Reinforce:
    """The loss is `xe_weight * XE + rl_weight * RL`. Each term sums over a caption's tokens, and averages captions."""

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
    ) -> None:
        """With `take_turns`, it rests while rewards are computed, since they need the cores that it would use."""
        self._take_turns = take_turns
        self._model, self._images, self._settings, self._max_length = model, images, settings, max_length
        self._rewards, self._reference_set = rewards, reference_set
        self._seed = derive_seed(seed, self.name)
        self.steps_per_epoch = math.ceil(len(images.examples) / settings.batch_size)
        self.total_steps = settings.steps
        self.headline = "reward" if settings.rl_weight else "loss"
        if settings.xe_weight:
            xe_seed = derive_seed(seed, self.name, "xe")
            self._references = ReferenceBatches(model, images, settings.batch_size, max_length, xe_seed)

    def backward(self, step: int) -> dict[str, float]:
        settings = self._settings
        rows = batch_rows(self._seed, len(self._images.examples), settings.batch_size, step)
        seen: dict[str, list[float]] = defaultdict(list)
        parts = np.array_split(rows, settings.micro_batches) if settings.rl_weight else []
        rollouts = (self._roll_out(part, seen) for part in parts)
        rollout = next(rollouts, None)
        # The XE term, and each later micro-batch, are computed while the pool scores the one before.
        if settings.xe_weight:
            self._learn_from_references(step, seen)
        while rollout:
            following = next(rollouts, None)
            self._learn_from(rollout, seen)
            rollout = following
        return {name: (sum if name in ("loss", "reward_wait") else fmean)(values) for name, values in seen.items()}

    def _roll_out(self, rows: NDArray[np.int64], seen: dict[str, list[float]]) -> _Rollout:
        # Without dropout, the policy that is trained is the one that was sampled.
        model, settings = self._model.eval(), self._settings
        with autocast(model.device):
            state = model.encode(self._images.features(rows))
            repeated = repeat_rows(model, state, settings.samples)
        with autocast(model.device), torch.set_grad_enabled(not model.parallel_forward):
            samples = sample(model, repeated, self._max_length)
        texts, ended = samples.spell(model.vocabulary)

        items = []
        for number, row in enumerate(rows):
            own = slice(number * settings.samples, (number + 1) * settings.samples)
            image_id = str(self._images.examples[row].image_id)
            items.append(RequestItem(image_id=image_id, captions=texts[own], ended=ended[own]))
        if settings.baseline in CAPTION_BASELINES:
            for item, text, did_end in zip(items, *self._baseline_captions(state), strict=True):
                item.baseline_caption, item.baseline_ended = text, did_end

        request = RewardRequest(
            items=items,
            reference_set=self._reference_set,
            rewards=settings.rewards,
            baseline=settings.baseline,
            end_token=settings.end_token,
            bad_endings=settings.bad_endings,
        )
        answer = self._rewards.submit(request)
        if self._take_turns:
            _wait_for(answer, seen)
        if model.parallel_forward:
            with autocast(model.device):
                samples = rescored(model, repeated, samples)
        return _Rollout(samples, texts, answer)

    @torch.no_grad()
    def _baseline_captions(self, state: State) -> tuple[list[str], list[bool]]:
        decode = greedy if self._settings.baseline == "greedy" else sample
        with autocast(self._model.device):
            return decode(self._model, state, self._max_length).spell(self._model.vocabulary)

    def _learn_from_references(self, step: int, seen: dict[str, list[float]]) -> None:
        per_token, tokens_per_caption = self._references.loss(step)
        loss = self._settings.xe_weight * per_token * tokens_per_caption
        loss.backward()
        seen["loss"].append(loss.item())
        seen["xe_loss"].append(per_token.item())

    def _learn_from(self, rollout: _Rollout, seen: dict[str, list[float]]) -> None:
        """Add one micro-batch's gradient, and its measurements to `seen`."""
        samples, settings = rollout.samples, self._settings
        seen["entropy"] += samples.entropies[samples.mask].tolist()
        for name, value in caption_stats(rollout.texts, self._model.vocabulary.tokenizer).items():
            seen[name] += [value] * len(rollout.texts)

        items = _wait_for(rollout.answer, seen).items
        advantages = [advantage for item in items for advantage in item.advantages or ()]
        loss = settings.rl_weight * reinforce_loss(
            samples,
            samples.log_probs.new_tensor(advantages),
            settings.gamma,
            captions_in_update=settings.batch_size * settings.samples,
        )
        loss.backward()

        seen["loss"].append(loss.item())
        seen["advantage"] += advantages
        seen["advantage_abs"] += map(abs, advantages)
        for item in items:
            seen["reward"] += item.rewards
            seen["baseline"] += item.baselines or ()
            for name, values in item.components.items():
                seen[f"reward_{name}"] += values


def _wait_for(answer: Future[RewardAnswer], seen: dict[str, list[float]]) -> RewardAnswer:
    started = time.perf_counter()
    result = answer.result()
    seen["reward_wait"].append(time.perf_counter() - started)
    return result
