"""The reinforcement learning (RL) stage: sample captions, have them scored, assign credit, and apply REINFORCE."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from capcritic.common.messages import RewardBackend, ScoreAnswer
from capcritic.learner.data.features import ImageSet
from capcritic.learner.objectives.losses import kl_loss, log_ratios, reinforce_loss
from capcritic.learner.objectives.samples import TrainingSample, describe_samples
from capcritic.learner.objectives.step_metrics import StepMetrics, summarize
from capcritic.learner.objectives.xe import ReferenceBatches
from capcritic.learner.policies.captioner import Captioner
from capcritic.learner.policies.large_captioner import LargeCaptioner
from capcritic.learner.randomness import derive_seed
from capcritic.learner.rollouts.credit import assign_credit
from capcritic.learner.rollouts.large_sampler import LargeRolloutSampler
from capcritic.learner.rollouts.rollout import Rollout
from capcritic.learner.rollouts.sampler import MicroBatch, RolloutPart, RolloutSampler
from capcritic.learner.rollouts.scoring import RolloutScorer
from capcritic.learner.settings import RlSettings
from capcritic.learner.training.learner_group import SINGLE_LEARNER, LearnerGroup


@dataclass(frozen=True)
class _PendingBatch:
    """A micro-batch whose captions are being scored."""

    first_image_id: str
    parts: list[RolloutPart]
    answer: Future[ScoreAnswer]


class Reinforce:
    """The RL objective. It orders sampling, scoring, credit and the losses, so that scoring overlaps other work.

    The loss is `xe_weight * XE + rl_weight * RL + kl_weight * KL`. Each term is summed over a caption's tokens, and
    averaged over captions.
    """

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
        *,
        overlap_scoring: bool = True,
        learners: LearnerGroup = SINGLE_LEARNER,
    ) -> None:
        """Set `overlap_scoring` to False if the rewards need the learner's cores. It then idles while they run."""
        self.total_steps = settings.steps
        self.steps_per_epoch = math.ceil(len(images.examples) / settings.batch_size)
        self.progress_metric = "reward" if settings.rl_weight else "loss"

        self._settings = settings
        self._examples = images.examples
        # Few steps are logged, so the samples are described only on request.
        self._describe_latest_samples: Callable[[], list[TrainingSample]] = list
        self._overlap_scoring = overlap_scoring
        self._learners = learners
        self._has_rnn_layer = any(isinstance(layer, nn.RNNBase) for layer in model.modules())
        self._discount_horizon = max_length if settings.discount_from == "limit" else None

        # The copy is made before any checkpoint is loaded, so that a resumed run has the same reference model.
        reference_model = model.frozen_copy() if settings.kl_weight else None
        sampler_class = LargeRolloutSampler if isinstance(model, LargeCaptioner) else RolloutSampler
        self._sampler = sampler_class(
            model,
            images,
            settings,
            max_length=max_length,
            seed=derive_seed(seed, self.name),
            reference_model=reference_model,
        )
        self._scorer = RolloutScorer(
            rewards, images.examples, settings, reference_set=reference_set, baseline=settings.baseline
        )
        if settings.xe_weight:
            xe_seed = derive_seed(seed, self.name, "xe")
            self._reference_batches = ReferenceBatches(
                model, images, settings, max_length=max_length, seed=xe_seed, learners=learners
            )

    def backward(self, step: int) -> dict[str, float]:
        """Computes the gradient of update number `step`, and returns its metrics."""
        last_term: Tensor | None = None

        def run_local_step() -> StepMetrics:
            nonlocal last_term
            metrics = StepMetrics()
            # RL differentiates the model in eval mode, which cuDNN refuses for nn.LSTM and nn.GRU.
            with _without_cudnn() if self._has_rnn_layer else nullcontext():
                last_term = self._backward_all_but_last(step, metrics)
            return metrics

        # The all-gather comes before the gradient sync, so that if one learner's reward fails, no other waits for it.
        metrics_by_learner = self._learners.all_gather(run_local_step)
        assert last_term is not None
        self._learners.backward_and_sync(last_term)
        return summarize(metrics_by_learner)

    def latest_samples(self) -> list[TrainingSample]:
        """Returns the latest update's captions of one image."""
        return self._describe_latest_samples()

    def _backward_all_but_last(self, step: int, metrics: StepMetrics) -> Tensor:
        """Accumulates the gradients of this learner's loss terms, except for the last term, which it returns."""
        settings = self._settings
        if not settings.rl_weight:
            return self._xe_term(step, metrics)

        first_batch, *later_batches = self._sampler.micro_batches(step, self._learners.shard(settings.batch_size))
        pending = self._sample_and_submit(first_batch, metrics)

        # The XE term, and each later micro-batch, are computed while the micro-batch before is being scored.
        if settings.xe_weight:
            self._learners.backward(self._xe_term(step, metrics))
        for batch in later_batches:
            next_pending = self._sample_and_submit(batch, metrics)
            self._learners.backward(self._rl_term(pending, metrics))
            pending = next_pending
        return self._rl_term(pending, metrics)

    def _sample_and_submit(self, batch: MicroBatch, metrics: StepMetrics) -> _PendingBatch:
        sampled = self._sampler.sample(batch)
        metrics.extend("cut_off", [float(not ended) for ended in sampled.captions.ended])

        answer = self._scorer.submit(batch.rows, sampled.captions, sampled.baselines, sampled.choices)
        if not self._overlap_scoring:
            _wait_for_answer(answer, metrics)
        first_image_id = str(self._examples[batch.rows[0]].image_id)
        return _PendingBatch(first_image_id, sampled.parts, answer)

    def _rl_term(self, pending: _PendingBatch, metrics: StepMetrics) -> Tensor:
        """Returns the loss of a micro-batch's last part, after accumulating the gradients of the others.

        Each part's backward pass frees its graph before the next part's graph is built.
        """
        settings = self._settings
        first_part, *later_parts = pending.parts

        rollout = first_part.build()  # This runs while the captions are being scored.
        answer = _wait_for_answer(pending.answer, metrics)
        metrics.add_answer(answer)

        def loss_of(part: RolloutPart, rollout: Rollout) -> Tensor:
            scored = assign_credit(answer, rollout, settings.gamma, self._discount_horizon, rows=part.captions)
            if part is first_part:
                first_scores = answer.items[0]
                self._describe_latest_samples = partial(describe_samples, pending.first_image_id, first_scores, scored)
            return self._rollout_loss(scored, metrics)

        loss = loss_of(first_part, rollout)
        for part in later_parts:
            self._learners.backward(loss)
            loss = loss_of(part, part.build())
        return loss

    def _rollout_loss(self, rollout: Rollout, metrics: StepMetrics) -> Tensor:
        """Returns a scored rollout's weighted REINFORCE loss, plus any KL penalty."""
        settings = self._settings
        metrics.add_rollout(rollout)

        captions_in_update = settings.batch_size * settings.samples
        loss = settings.rl_weight * reinforce_loss(rollout, captions_in_update)
        if settings.kl_weight:
            loss = loss + settings.kl_weight * kl_loss(rollout, captions_in_update)
            metrics.extend("kl", log_ratios(rollout).sum(1).tolist())

        metrics.add("loss", loss.item())
        return loss

    def _xe_term(self, step: int, metrics: StepMetrics) -> Tensor:
        """Returns the weighted XE loss of the last micro-batch, after accumulating the gradients of the others."""
        loss = self._reference_batches.backward_all_but_last(step, caption_weight=self._settings.xe_weight)
        metrics.add("loss", loss.weighted)
        metrics.add("xe_loss", loss.per_token)
        return loss.last_term


@contextmanager
def _without_cudnn() -> Iterator[None]:
    was_enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


def _wait_for_answer(future: Future[ScoreAnswer], metrics: StepMetrics) -> ScoreAnswer:
    started = time.perf_counter()
    answer = future.result()
    metrics.add("reward_wait", time.perf_counter() - started)
    return answer
