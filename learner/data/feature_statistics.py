"""Summaries of a split's features: their mean and standard deviation, and one vector for each image."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from capcritic.learner.data.features import ImageSet, encoder_batch_size
from capcritic.learner.policies.captioner import Captioner, Features, mean_region

_MAX_IMAGES_FOR_STATISTICS = 2048


@torch.no_grad()
def fit_standardization(model: Captioner, images: ImageSet) -> None:
    """Sets the captioner's feature mean and standard deviation, from images spread evenly through the set."""
    counts = dict.fromkeys(model.inputs, 0)
    sums = dict.fromkeys(model.inputs, torch.zeros(()))
    sums_of_squares = dict.fromkeys(model.inputs, torch.zeros(()))
    stride = math.ceil(len(images.examples) / _MAX_IMAGES_FOR_STATISTICS)
    for features in _iterate_batches(images, model.device, stride):
        for name in model.inputs:
            vectors = features[name].double()
            if vectors.ndim == 3:  # Every region that is not padding counts as one vector.
                vectors = vectors[features[f"{name}_mask"]]
            counts[name] += len(vectors)
            sums[name] = sums[name] + vectors.sum(0)
            sums_of_squares[name] = sums_of_squares[name] + vectors.square().sum(0)

    for name, count in counts.items():
        mean = sums[name] / count
        variance = sums_of_squares[name] / count - mean.square()
        deviation = variance.clamp(min=0).sqrt()
        # The floor keeps a channel that hardly varied in training from swamping the rest on a new photo.
        floor = 0.1 * deviation.mean().item() + 1e-6

        stored_mean, stored_deviation = model.statistics(name)
        stored_mean.copy_(mean)
        stored_deviation.copy_(deviation.clamp(min=floor))


@torch.no_grad()
def image_vectors(model: Captioner, images: ImageSet) -> NDArray[np.float32]:
    """Returns one vector for each image: the captioner's inputs, each averaged over its regions, and concatenated."""
    batches = []
    for features in _iterate_batches(images, model.device, stride=1):
        means = []
        for name in model.inputs:
            values = features[name]
            if values.ndim == 3:
                values = mean_region(values, features[f"{name}_mask"])
            means.append(values)
        batches.append(torch.cat(means, dim=1).cpu().numpy())
    return np.concatenate(batches)


def _iterate_batches(images: ImageSet, device: torch.device, stride: int) -> Iterator[Features]:
    """Yields the features of every `stride`-th image, in batches."""
    rows = np.arange(0, len(images.examples), stride)
    batch_count = math.ceil(len(rows) / encoder_batch_size(device))
    for batch_rows in np.array_split(rows, batch_count):
        yield images.features(batch_rows)
