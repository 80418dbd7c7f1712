"""Weights that mean the same for any reward, whatever the size of its numbers."""

import numpy as np
import torch

from capcritic.common.console import say
from capcritic.common.messages import RewardBackend
from capcritic.embedder.devices import autocast
from capcritic.learner.data.features import ImageSet
from capcritic.learner.objectives.rl import items_of, request_for
from capcritic.learner.policies.captioner import Captioner
from capcritic.learner.policies.decoding import draw_uniforms, sample
from capcritic.learner.randomness import batch_rows, derive_seed
from capcritic.learner.settings import RlSettings

_IMAGES, _SAMPLES = 128, 4  # Enough to measure a spread within about a tenth.
_NO_SPREAD = 1e-6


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
    """Each weight, divided by its reward's spread among the starting model's samples of one image.

    It is measured once, and not in each batch, so that an advantage depends on no other image, learner or micro-batch.
    """
    torch.manual_seed(seed := derive_seed(seed, "balance"))
    rows = batch_rows(seed, len(images.examples), _IMAGES, 0)
    at_once, scored = settings.batch_size // settings.micro_batches, []
    for part in np.split(rows, range(at_once, _IMAGES, at_once)):
        with autocast(model.device):
            state = model.eval().encode(images.features(part))
            uniforms = draw_uniforms(model, len(part) * _SAMPLES, max_length)
            drawn = sample(
                model, state, max_length, uniforms=uniforms, copies=_SAMPLES, temperature=settings.temperature
            )
        items = items_of(images, part, *drawn.spell(model.vocabulary))
        scored += rewards.submit(request_for(items, settings, reference_set, None)).result().items

    weights = {}
    for name, weight in settings.rewards.items():
        spread = float(np.sqrt(np.var([item.components[name] for item in scored], axis=1, ddof=1).mean()))
        if spread < _NO_SPREAD:
            say(f"Warning: {name} gives an image's samples the same reward, so its weight stays as it is.")
        weights[name] = weight if spread < _NO_SPREAD else float(f"{weight / spread:.3g}")
    say(f"Balanced, the weights are {', '.join(f'{name}={weight:g}' for name, weight in weights.items())}.")
    return weights
