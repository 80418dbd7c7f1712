"""The rollouts of a large model, whose gradient takes far more memory than its sampling does."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from capcritic.common.messages import CAPTION_BASELINES
from capcritic.embedder.devices import autocast
from capcritic.learner.policies.captioner import Features, State
from capcritic.learner.policies.decoding import Captions, DecodedCaptions, greedy, join_captions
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
                model, features, batch.uniforms, copies=settings.samples, temperature=settings.temperature
            )
            if settings.baseline in CAPTION_BASELINES:
                baselines = self._baselines_in_parts(features, batch.baseline_uniforms)

        all_captions = join_captions(drawn)
        decoded = all_captions.decode(model.vocabulary)
        sampler_log_probs = torch.cat([samples.log_probs for samples in drawn])
        entropies = torch.cat([samples.entropies for samples in drawn])

        def build_rollout(part: Part) -> Rollout:
            captions = Captions(all_captions.tokens[part.captions])
            rollout = Rollout(
                tokens=captions.tokens,
                mask=captions.mask,
                texts=decoded.texts[part.captions],
                vocabulary=model.vocabulary,
                log_probs=sampler_log_probs[part.captions],
                sampler_log_probs=sampler_log_probs[part.captions],
                entropies=entropies[part.captions],
            )
            # The reference model runs first, so that its pass does not come on top of the policy's graph.
            if self._reference_model is not None:
                with torch.no_grad():
                    rollout = replace(rollout, reference_log_probs=self._rescore(self._reference_model, part, captions))
            return replace(rollout, log_probs=self._rescore(model, part, captions))

        parts = model.training_parts(features, all_captions, settings.micro_batches)
        return SampledBatch(
            decoded, baselines, parts=[RolloutPart(part.captions, partial(build_rollout, part)) for part in parts]
        )

    def _rescore(self, model: LargeCaptioner, part: Part, captions: Captions) -> Tensor:
        model.eval()
        with autocast(model.device):
            return model.token_log_probs(part, captions, partial(model.policy, temperature=self._settings.temperature))

    def _baselines_in_parts(self, features: Features, uniforms: Tensor | None) -> DecodedCaptions:
        """Returns one caption for each image: sampled with `uniforms`, or greedy if there are none."""
        model = self._model

        def decode(state: State, part: Part) -> Captions:
            if uniforms is None:
                return greedy(model, state, self._max_length)
            return self._draw(state, uniforms[:, part.captions], copies=1)

        parts = decode_in_parts(model, features, decode, copies=1, max_length=self._max_length)
        return join_captions(parts).decode(model.vocabulary)
