"""Summaries of a split's features: each channel's mean and deviation, and each image's mean vector."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from capcritic.learner.data.features import ImageSet, encoder_batch_size
from capcritic.learner.policies.captioner import Captioner, Features, mean_region

_IMAGES_FOR_STATISTICS = 2048


@torch.no_grad()
def fit_standardization(model: Captioner, images: ImageSet) -> None:
    """Set the captioner's feature mean and deviation from images spread evenly through the set."""
    counts: dict[str, int] = defaultdict(int)
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))
    for features in _batches(model, images, every=math.ceil(len(images.examples) / _IMAGES_FOR_STATISTICS)):
        for name in model.inputs:
            values = features[name].double()
            if values.ndim == 3:
                values = values[features[f"{name}_mask"]]
            counts[name] += len(values)
            sums[name] = sums[name] + torch.stack([values.sum(0), values.square().sum(0)])
    for name, count in counts.items():
        mean, mean_square = sums[name] / count
        deviation = (mean_square - mean.square()).clamp(min=0).sqrt()
        stored_mean, stored_deviation = model.statistics(name)
        stored_mean.copy_(mean)
        # The floor keeps a channel that hardly varied in training from swamping the rest on a new photo.
        stored_deviation.copy_(deviation.clamp(min=0.1 * deviation.mean().item() + 1e-6))


@torch.no_grad()
def image_vectors(model: Captioner, images: ImageSet) -> NDArray[np.float32]:
    """For each image, the mean of each of the captioner's inputs, one after the other."""

    def mean(features: Features, name: str) -> Tensor:
        return features[name] if features[name].ndim == 2 else mean_region(features[name], features[f"{name}_mask"])

    batches = _batches(model, images, every=1)
    return np.concatenate([torch.cat([mean(each, name) for name in model.inputs], 1).cpu().numpy() for each in batches])


def _batches(model: Captioner, images: ImageSet, every: int) -> Iterator[Features]:
    rows = np.arange(0, len(images.examples), every)
    return map(images.features, np.array_split(rows, math.ceil(len(rows) / encoder_batch_size(model.device))))
