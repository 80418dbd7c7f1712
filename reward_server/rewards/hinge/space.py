"""The space in which captions are ranked: `S(I, x)`, fitted once on training data and then frozen."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from capcritic.embedder.serving.models import Vectors

# [images, size]
ImageVectors = NDArray[np.float32]


def unit(vectors: Vectors) -> Vectors:
    """Each layer at length 1. Zeros stay zeros, so their cosine with anything is 0."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), np.float32(1e-12))


@dataclass(frozen=True)
class Projection:
    """`P`: a ridge regression from images to their captions' unit vectors."""

    mean: ImageVectors
    weights: NDArray[np.float32]

    @classmethod
    def fit(cls, images: ImageVectors, captions: Vectors) -> Self:
        mean, deviation = images.mean(0), images.std(0, dtype=np.float64)
        deviation = np.maximum(deviation, 0.1 * deviation.mean() + 1e-6)
        inputs, size = (images - mean) / deviation, images.shape[1]
        # A penalty equal to a standardised image's squared length suits features of any size and scale.
        products = inputs.T.astype(np.float32) @ captions.reshape(len(captions), -1)
        weights = np.linalg.solve(inputs.T @ inputs + size * np.eye(size), products)
        return cls(mean, (weights / deviation[:, None]).astype(np.float32))

    def __call__(self, images: ImageVectors) -> NDArray[np.float32]:
        return (images - self.mean) @ self.weights


@dataclass(frozen=True)
class Space:
    center: Vectors
    """The mean caption. Without it, all sentences have a cosine near 1 in BERT's layers."""
    projection: Projection | None

    @classmethod
    def fit(cls, captions: Vectors, images: ImageVectors | None) -> Self:
        """From a sample of training captions and, for the similarity variant, each one's image."""
        center = captions.mean(0, dtype=np.float64).astype(np.float32)
        return cls(center, None if images is None else Projection.fit(images, unit(captions - center)))

    def place(self, captions: Vectors, images: ImageVectors | None, owners: NDArray[np.int64]) -> Vectors:
        """`S(I, x)` at length 1, where caption `i` goes with `images[owners[i]]`."""
        centered = captions - self.center
        if self.projection is None:
            return unit(centered)
        assert images is not None
        return unit(unit(self.projection(images).reshape(len(images), *self.center.shape))[owners] * unit(centered))
