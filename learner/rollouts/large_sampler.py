"""The rollouts of a large model, whose gradient takes far more memory than its sampling does."""

from functools import partial

import torch
from torch import Tensor

from capcritic.common.messages import CAPTION_BASELINES
from capcritic.embedder.devices import autocast
from capcritic.learner.policies.captioner import Features, State
from capcritic.learner.policies.captions import Captions, DecodedCaptions, Samples, join_captions, join_samples
from capcritic.learner.policies.decoding import greedy
from capcritic.learner.policies.large_captioner import LargeCaptioner, Part, decode_in_parts, sample_in_parts
from capcritic.learner.rollouts.rollout import Rollout
from capcritic.learner.rollouts.sampler import MicroBatch, RolloutPart, RolloutSampler, SampledBatch


class LargeRolloutSampler(RolloutSampler):
    """Samples a learner's whole batch at once, and makes a rollout of each part that fits the device.

    Sampling takes nearly as long for a few captions as for many. So `rl.micro_batches` does not divide the sampling
    here, and is only the least number of parts.
    """

    _model: LargeCaptioner
    _reference_model: LargeCaptioner | None

    @property
    def _micro_batch_count(self) -> int:
        return 1

    def sample(self, batch: MicroBatch) -> SampledBatch:
        model = self._model
        settings = self._settings
        features = self._images.features(batch.rows)

        baselines = None
        with model.for_decoding():
            drawn = sample_in_parts(
                model,
                features,
                batch.uniforms,
                copies=settings.samples,
                temperature=settings.temperature,
                candidate_count=self._candidate_count,
            )
            if settings.baseline in CAPTION_BASELINES:
                baselines = self._baselines_in_parts(features, batch.baseline_uniforms)

        all_samples = join_samples(drawn)
        decoded = all_samples.decode(model.vocabulary)

        def build_rollout(part: Part) -> Rollout:
            samples = all_samples.select(part.captions)
            rollout = Rollout.from_samples(samples, decoded.texts[part.captions], model.vocabulary)
            # The reference model runs first, so that its pass does not come on top of the policy's graph.
            if self._reference_model is not None:
                with torch.no_grad():
                    rollout = rollout.with_reference(self._rescore(self._reference_model, part, samples))
            return rollout.with_policy(self._rescore(model, part, samples))

        parts = model.training_parts(features, all_samples, settings.micro_batches)
        rollout_parts = [RolloutPart(part.captions, partial(build_rollout, part)) for part in parts]
        return SampledBatch(decoded, baselines, self._choices(all_samples), rollout_parts)

    def _rescore(self, model: LargeCaptioner, part: Part, samples: Samples) -> Samples:
        model.eval()
        policy = partial(model.policy, temperature=self._settings.temperature)
        with autocast(model.device):
            log_probs = model.next_token_log_probs(part, samples, samples.tokens_to_rescore(), policy)
        return samples.with_log_probs(log_probs)

    def _baselines_in_parts(self, features: Features, uniforms: Tensor | None) -> DecodedCaptions:
        """Returns one caption for each image: sampled with `uniforms`, or greedy if there are none."""
        model = self._model

        def decode(state: State, part: Part) -> Captions:
            if uniforms is None:
                return greedy(model, state, self._max_length)
            return self._draw(state, uniforms[:, part.captions], copies=1)

        parts = decode_in_parts(model, features, decode, copies=1, max_length=self._max_length)
        return join_captions(parts).decode(model.vocabulary)
