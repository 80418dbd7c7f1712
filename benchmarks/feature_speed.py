"""Measures how many photos a second the default image encoder turns into features, against plain transformers.

capcritic runs in float32 and in int8, as a training run would call it, and transformers runs in float32. The pixels are
random, since what a photo shows does not change the cost.

Usage: python -m benchmarks.feature_speed
"""

import time
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median

import numpy as np
import torch
from torch import Tensor

from capcritic.embedder.images.backbone import EncoderSettings, ImageEncoder
from capcritic.learner.data.features import encode_without_gradient

PHOTOS = 32
ROUNDS = 5
# The first is the usual batch size, and the second fits in a CPU's caches.
PEER_BATCH_SIZES = (32, 4)

Extractor = Callable[[Tensor], Tensor]
"""A function from a batch of pixels to its features."""


@torch.inference_mode()
def extract_with_transformers(encoder: ImageEncoder, batch_size: int, pixels: Tensor) -> Tensor:
    """Returns the features from a plain loop over the transformers model inside an encoder."""
    return torch.cat([encoder.backbone(batch).last_hidden_state for batch in pixels.split(batch_size)])


def time_extractors(extractors: Mapping[str, Extractor], pixels: Tensor) -> dict[str, list[float]]:
    """Returns the seconds that each extractor takes in each of `ROUNDS` rounds, after one round of warm-up."""
    seconds: dict[str, list[float]] = {title: [] for title in extractors}
    # The extractors take turns, so that a change in the machine's speed affects them all.
    for _ in range(ROUNDS + 1):
        for title, extract in extractors.items():
            started = time.perf_counter()
            extract(pixels)
            seconds[title].append(time.perf_counter() - started)
    return {title: rounds[1:] for title, rounds in seconds.items()}


def print_speeds(seconds: Mapping[str, list[float]]) -> None:
    """Prints each extractor's median speed, and its median speed-up over the first extractor."""
    print(f"{torch.get_num_threads()} thread(s), {torch.backends.cpu.get_cpu_capability()}")
    print(f"{'':30}{'photos/s':>10}{'ratio':>8}")
    peer_seconds = np.array(next(iter(seconds.values())))
    for title, rounds in seconds.items():
        photos_per_second = PHOTOS / median(rounds)
        speed_up = np.median(peer_seconds / rounds)
        print(f"{title:30}{photos_per_second:10.1f}{speed_up:8.2f}")


def main() -> None:
    float32_encoder = ImageEncoder.create(EncoderSettings(precision="float32"), "cells")
    int8_encoder = ImageEncoder.create(EncoderSettings(precision="int8"), "cells")

    extractors: dict[str, Extractor] = {}
    for batch_size in PEER_BATCH_SIZES:
        title = f"transformers, batches of {batch_size}"
        extractors[title] = partial(extract_with_transformers, float32_encoder, batch_size)
    extractors["float32"] = partial(encode_without_gradient, float32_encoder)
    extractors["int8"] = partial(encode_without_gradient, int8_encoder.frozen())

    image_size = float32_encoder.description.preprocessing.size  # type: ignore[union-attr]
    pixels = torch.randn(PHOTOS, 3, image_size, image_size)
    print_speeds(time_extractors(extractors, pixels))


if __name__ == "__main__":
    main()
