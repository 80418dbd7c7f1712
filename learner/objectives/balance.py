"""Rescales the rewards' weights, so that a weight means the same whatever the scale of its reward (`rl.balance`)."""

import numpy as np
import torch

from capcritic.common.console import say
from capcritic.common.messages import AnswerItem, RewardBackend
from capcritic.embedder.devices import autocast
from capcritic.learner.data.features import ImageSet
from capcritic.learner.policies.captioner import Captioner
from capcritic.learner.policies.captions import join_captions
from capcritic.learner.policies.decoding import draw_uniforms
from capcritic.learner.policies.large_captioner import sample_in_parts
from capcritic.learner.randomness import batch_rows, derive_seed
from capcritic.learner.rollouts.scoring import RolloutScorer
from capcritic.learner.settings import RlSettings

# These are enough to measure a standard deviation to within about a tenth.
_IMAGES = 128
_SAMPLES_PER_IMAGE = 4
# A reward that varies less than this is taken to be constant.
_MIN_DEVIATION = 1e-6


@torch.no_grad()
def balanced_weights(
    model: Captioner,
    images: ImageSet,
    settings: RlSettings,
    max_length: int,
    seed: int,
    rewards: RewardBackend,
    reference_set: str,
) -> dict[str, float]:
    """Returns each weight, divided by its reward's standard deviation among the model's samples of one image.

    The deviations are measured once, and not in each batch, so that an advantage depends on no other image, learner or
    micro-batch.
    """
    balance_seed = derive_seed(seed, "balance")
    torch.manual_seed(balance_seed)
    all_rows = batch_rows(balance_seed, len(images.examples), _IMAGES, step=0)
    scorer = RolloutScorer(rewards, images.examples, settings, reference_set=reference_set, baseline=None)

    micro_batch_size = settings.batch_size // settings.micro_batches
    scored: list[AnswerItem] = []
    for start in range(0, _IMAGES, micro_batch_size):
        rows = all_rows[start : start + micro_batch_size]
        with autocast(model.device):
            features = images.features(rows)
        uniforms = draw_uniforms(model, len(rows) * _SAMPLES_PER_IMAGE, max_length)
        parts = sample_in_parts(model, features, uniforms, copies=_SAMPLES_PER_IMAGE, temperature=settings.temperature)
        answer = scorer.submit(rows, join_captions(parts).decode(model.vocabulary)).result()
        scored.extend(answer.items)

    weights = {name: _rescale_weight(name, weight, scored) for name, weight in settings.rewards.items()}
    listing = ", ".join(f"{name}={weight:g}" for name, weight in weights.items())
    say(f"After balancing the rewards by their spread, the weights are {listing}.")
    return weights


def _rescale_weight(name: str, weight: float, scored: list[AnswerItem]) -> float:
    """Returns the weight divided by its reward's within-image standard deviation, to three significant digits."""
    variance_by_image = np.var([item.components[name] for item in scored], axis=1, ddof=1)
    deviation = float(np.sqrt(variance_by_image.mean()))
    if deviation < _MIN_DEVIATION:
        say(f"Warning: {name} gives an image's samples the same reward, so its weight stays as it is.")
        return weight
    return float(f"{weight / deviation:.3g}")
