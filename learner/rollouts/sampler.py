"""Samples the captions of an RL step, and computes their log-probabilities."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from capcritic.common.messages import CAPTION_BASELINES
from capcritic.common.token_choices import TokenChoices
from capcritic.embedder.devices import autocast
from capcritic.learner.data.features import ImageSet
from capcritic.learner.policies.captioner import Captioner, Features, State
from capcritic.learner.policies.captions import DecodedCaptions, Samples
from capcritic.learner.policies.decoding import draw_uniforms, greedy, sample
from capcritic.learner.policies.teacher_forcing import rescore
from capcritic.learner.randomness import batch_rows
from capcritic.learner.rollouts.choices import CANDIDATES_PER_TOKEN, describe_choices
from capcritic.learner.rollouts.rollout import Rollout
from capcritic.learner.settings import RlSettings


@dataclass(frozen=True)
class MicroBatch:
    """Some of a step's images, with the random numbers that their captions are drawn with."""

    rows: NDArray[np.int64]
    """The images' rows in the training set."""
    uniforms: Tensor
    """The random numbers for the samples, as [max_length, images * samples, 1]."""
    baseline_uniforms: Tensor | None
    """The random numbers for the `sample` baseline, as [max_length, images, 1], or None for any other baseline."""


@dataclass(frozen=True)
class RolloutPart:
    """Some of a micro-batch's captions, whose gradient comes from one backward pass."""

    captions: slice
    """The part's rows among the micro-batch's captions."""
    build: Callable[[], Rollout]
    """A function that runs the passes that only a loss needs, and returns the part's unscored rollout."""


@dataclass(frozen=True)
class SampledBatch:
    """A micro-batch's captions as soon as they are drawn, so that they can be scored while the rollouts are built."""

    captions: DecodedCaptions
    baselines: DecodedCaptions | None
    """One more caption for each image, if the baseline is `greedy` or `sample`."""
    choices: list[TokenChoices] | None
    """The tokens of each caption and their candidates, if credit is by word."""
    parts: list[RolloutPart]


class RolloutSampler:
    """Samples each micro-batch by itself, and makes one rollout of it."""

    def __init__(
        self,
        model: Captioner,
        images: ImageSet,
        settings: RlSettings,
        *,
        max_length: int,
        seed: int,
        reference_model: Captioner | None = None,
    ) -> None:
        self._model = model
        self._images = images
        self._settings = settings
        self._max_length = max_length
        self._seed = seed
        self._reference_model = reference_model
        self._candidate_count = CANDIDATES_PER_TOKEN if settings.credit == "word" else 0

    def micro_batches(self, step: int, shard: slice) -> list[MicroBatch]:
        """Returns the micro-batches that cover `shard`, which is this learner's part of the batch at `step`.

        Random numbers are drawn for the whole batch, so the samples do not depend on how the batch is divided.
        """
        settings = self._settings
        batch_size = settings.batch_size
        rows = batch_rows(self._seed, len(self._images.examples), batch_size, step)

        uniforms = draw_uniforms(self._model, batch_size * settings.samples, self._max_length)
        uniforms_by_image = uniforms.unflatten(1, (batch_size, -1))
        baseline_uniforms = None
        if settings.baseline == "sample":
            baseline_uniforms = draw_uniforms(self._model, batch_size, self._max_length)

        return [
            MicroBatch(
                rows=rows[indices],
                uniforms=uniforms_by_image[:, indices].flatten(1, 2),
                baseline_uniforms=None if baseline_uniforms is None else baseline_uniforms[:, indices],
            )
            for indices in np.array_split(np.arange(batch_size)[shard], self._micro_batch_count)
        ]

    @property
    def _micro_batch_count(self) -> int:
        return self._settings.micro_batches

    def sample(self, batch: MicroBatch) -> SampledBatch:
        """Draws the captions of a micro-batch, and any baseline captions."""
        # Dropout is off, so that the policy that is trained is the one that was sampled.
        model = self._model.eval()
        with autocast(model.device):
            features = self._images.features(batch.rows)
            state = model.encode(features)

        # A model that reads all positions at once gets its gradient more cheaply from a second pass.
        with autocast(model.device), torch.set_grad_enabled(not model.parallel_forward):
            samples = self._draw(state, batch.uniforms, copies=self._settings.samples)
        captions = samples.decode(model.vocabulary)

        baselines = None
        if self._settings.baseline in CAPTION_BASELINES:
            baselines = self._baseline_captions(state, batch.baseline_uniforms)

        build = partial(self._build_rollout, features, state, samples, captions.texts)
        return SampledBatch(captions, baselines, self._choices(samples), parts=[RolloutPart(slice(None), build)])

    def _choices(self, samples: Samples) -> list[TokenChoices] | None:
        if samples.candidates is None:
            return None
        return describe_choices(samples, self._model.vocabulary)

    def _build_rollout(self, features: Features, state: State, samples: Samples, texts: list[str]) -> Rollout:
        """Returns the unscored rollout, with the policy's gradient and any reference model's log-probabilities."""
        model = self._model.eval()  # An XE term may have turned dropout on since the captions were sampled.
        temperature = self._settings.temperature
        rollout = Rollout.from_samples(samples, texts, model.vocabulary)

        if model.parallel_forward:
            with autocast(model.device):
                rollout = rollout.with_policy(rescore(model, state, samples, temperature))

        if self._reference_model is not None:
            with autocast(model.device), torch.no_grad():
                reference_state = self._reference_model.encode(features)
                rollout = rollout.with_reference(rescore(self._reference_model, reference_state, samples, temperature))
        return rollout

    def _draw(self, state: State, uniforms: Tensor, copies: int) -> Samples:
        return sample(
            self._model,
            state,
            self._max_length,
            uniforms=uniforms,
            copies=copies,
            temperature=self._settings.temperature,
            candidate_count=self._candidate_count,
        )

    @torch.no_grad()
    def _baseline_captions(self, state: State, uniforms: Tensor | None) -> DecodedCaptions:
        """Returns one caption for each image: sampled with `uniforms`, or greedy if there are none."""
        model = self._model
        with autocast(model.device):
            if uniforms is None:
                captions = greedy(model, state, self._max_length)
            else:
                captions = self._draw(state, uniforms, copies=1)
        return captions.decode(model.vocabulary)
