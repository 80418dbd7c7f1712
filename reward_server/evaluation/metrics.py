"""A reward as a metric. It gives statistics per image, so that corpus, image and bootstrap scores share one path."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from capcritic.embedder.serving.models import Models
from capcritic.embedder.serving.server import NO_MODELS
from capcritic.reward_server.rewards.base import Batch, Table
from capcritic.reward_server.sets.caption_set import CaptionSet


@dataclass(frozen=True)
class Measured:
    statistics: Table
    """A row per image. The sum of any images' rows is the row of those images as a corpus."""
    score: Callable[[Table], Table]
    """Gives a score for each row of statistics."""

    def corpus_score(self) -> float:
        return float(self.score(self.statistics.sum(axis=0, keepdims=True))[0])

    def image_scores(self) -> list[float]:
        return self.score(self.statistics).tolist()


def batch_of(
    captions: Sequence[str], data: CaptionSet, models: Models = NO_MODELS, images: Sequence[int] | None = None
) -> Batch:
    """Caption `i` describes image number `images[i]`, or without those, number `i`."""
    images = range(len(captions)) if images is None else images
    ids, photos = [data.ids[at] for at in images], [data.photos[at] for at in images if data.photos]
    numbers, ended = np.array(images, np.int64), np.ones(len(captions), np.bool_)
    return Batch(list(captions), list(captions), ids, data, numbers, ended, models, photos)


def measure(batch: Batch) -> dict[str, Measured]:
    """By each reward that the batch's set is prepared for, and as `NAME.PART`, by each of its parts."""
    measured = {}
    for name, (reward, state) in batch.data.rewards.items():
        measured[name] = Measured(reward.statistics(batch, state), reward.from_statistics)
        for part, values in reward.parts(batch, state).items():
            measured[f"{name}.{part}"] = mean_of(values)
    return measured


def mean_of(values: ArrayLike) -> Measured:
    """From a number for each image."""
    return Measured(np.column_stack([values, np.ones_like(values)]), lambda rows: rows[:, 0] / rows[:, 1])
