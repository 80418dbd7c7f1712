"""Photos a second through the default image backbone, as a run extracts them, beside transformers in float32.

Usage: python -m benchmarks.feature_speed. The pixels are random, since what a photo shows does not change the cost.
"""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np
import torch
from torch import Tensor

from capcritic.embedder.images.backbone import EncoderSettings, ImageEncoder
from capcritic.learner.data.features import frozen_features

PHOTOS, ROUNDS = 32, 5
BATCHES = (32, 4)  # The usual size, and one that fits a CPU's caches.


@torch.inference_mode()
def plain_loop(encoder: ImageEncoder, size: int, pixels: Tensor) -> Tensor:
    return torch.cat([encoder.backbone(batch).last_hidden_state for batch in pixels.split(size)])


def main() -> None:
    full, rounded = (ImageEncoder.create(EncoderSettings(precision=each), "cells") for each in ("float32", "int8"))
    ways: dict[str, Callable[[Tensor], Tensor]] = {
        **{f"transformers, batches of {size}": partial(plain_loop, full, size) for size in BATCHES},
        "float32": partial(frozen_features, full),
        "int8": partial(frozen_features, rounded.frozen()),
    }
    side = full.description.preprocessing.size  # type: ignore[union-attr]
    pixels = torch.randn(PHOTOS, 3, side, side)
    seconds: dict[str, list[float]] = {title: [] for title in ways}
    for _ in range(ROUNDS + 1):  # They take turns, and the first round warms them up.
        for title, way in ways.items():
            started = time.perf_counter()
            way(pixels)
            seconds[title].append(time.perf_counter() - started)
    print(f"{torch.get_num_threads()} thread(s), {torch.backends.cpu.get_cpu_capability()}")
    print(f"{'':30}{'photos/s':>10}{'ratio':>8}")
    peer = np.array(next(iter(seconds.values()))[1:])
    for title, (_, *taken) in seconds.items():
        print(f"{title:30}{PHOTOS / median(taken):10.1f}{np.median(peer / taken):8.2f}")


if __name__ == "__main__":
    main()
