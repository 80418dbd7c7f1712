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
from capcritic.learner.losses import reinforce_loss
from capcritic.learner.randomness import batch_rows, derive_seed
from capcritic.learner.settings import RlSettings


@dataclass(frozen=True)
class _Rollout:
    samples: Samples
    texts: list[str]
    answer: Future[RewardAnswer]


class Reinforce:
    name = "rl"
    headline = "reward"

    def __init__(
        self,
        model: Captioner,
        images: ImageSet,
        settings: RlSettings,
        max_length: int,
        seed: int,
        rewards: RewardBackend,
        reference_set: str,
    ) -> None:
        self._model, self._images, self._settings, self._max_length = model, images, settings, max_length
        self._rewards, self._reference_set = rewards, reference_set
        self._seed = derive_seed(seed, self.name)
        self.steps_per_epoch = math.ceil(len(images.examples) / settings.batch_size)
        self.total_steps = settings.steps

    def backward(self, step: int) -> dict[str, float]:
        self._model.eval()  # Without dropout, the policy that is trained is the one that was sampled.
        rows = batch_rows(self._seed, len(self._images.examples), self._settings.batch_size, step)
        seen: dict[str, list[float]] = defaultdict(list)
        first, *rest = np.array_split(rows, self._settings.micro_batches)
        rollout = self._roll_out(first)
        for micro_batch in rest:
            following = self._roll_out(micro_batch)  # While the pool scores the one before.
            self._learn_from(rollout, seen)
            rollout = following
        self._learn_from(rollout, seen)
        return {name: (sum if name in ("loss", "reward_wait") else fmean)(values) for name, values in seen.items()}

    def _roll_out(self, rows: NDArray[np.int64]) -> _Rollout:
        model, settings = self._model, self._settings
        with autocast(model.device):
            state = model.encode(self._images.features(rows))
            samples = sample(model, repeat_rows(model, state, settings.samples), self._max_length)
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
        )
        return _Rollout(samples, texts, self._rewards.submit(request))

    @torch.no_grad()
    def _baseline_captions(self, state: State) -> tuple[list[str], list[bool]]:
        decode = greedy if self._settings.baseline == "greedy" else sample
        with autocast(self._model.device):
            return decode(self._model, state, self._max_length).spell(self._model.vocabulary)

    def _learn_from(self, rollout: _Rollout, seen: dict[str, list[float]]) -> None:
        """Add one micro-batch's gradient, and its measurements to `seen`."""
        samples, settings = rollout.samples, self._settings
        seen["entropy"] += samples.entropies[samples.mask].tolist()
        for name, value in caption_stats(rollout.texts, self._model.vocabulary.tokenizer).items():
            seen[name] += [value] * len(rollout.texts)

        started = time.perf_counter()
        items = rollout.answer.result().items
        seen["reward_wait"].append(time.perf_counter() - started)

        advantages = [advantage for item in items for advantage in item.advantages or ()]
        loss = reinforce_loss(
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
