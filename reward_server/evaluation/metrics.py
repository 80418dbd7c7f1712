"""Uses a reward as a metric. Corpus, image and bootstrap scores all come from one row of statistics per image."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from capcritic.embedder.serving.models import Models
from capcritic.embedder.serving.server import NO_MODELS
from capcritic.reward_server.rewards import calls
from capcritic.reward_server.rewards.base import FloatArray, Reward, ratio_of_counts
from capcritic.reward_server.rewards.batch import Batch
from capcritic.reward_server.rewards.protocols import SummedReward
from capcritic.reward_server.rewards.traits import get_traits, reward_title
from capcritic.reward_server.scoring.prepared_set import PreparedReward
from capcritic.reward_server.sets.caption_set import CaptionSet


@dataclass(frozen=True)
class MetricMeasurement:
    """One metric's measurement of one system."""

    statistics: FloatArray
    """A row for each image. The sum of any images' rows is the row of those images as a corpus."""
    score: Callable[[FloatArray], FloatArray]
    """The function that returns a score for each row of statistics."""
    lower_is_better: bool = False

    def corpus_score(self) -> float:
        corpus_row = self.statistics.sum(axis=0, keepdims=True)
        return float(self.score(corpus_row)[0])

    def image_scores(self) -> list[float]:
        return self.score(self.statistics).tolist()


def make_metric_batch(
    captions: Sequence[str], data: CaptionSet, models: Models = NO_MODELS, images: Sequence[int] | None = None
) -> Batch:
    """Returns a batch in which caption `i` describes image number `images[i]`, or by default image number `i`."""
    if images is None:
        images = range(len(captions))
    return Batch(
        captions=list(captions),
        completions=list(captions),
        image_ids=[data.ids[number] for number in images],
        data=data,
        numbers=np.array(images, np.int64),
        ended=np.ones(len(captions), np.bool_),
        models=models,
        photos=[data.photos[number] for number in images] if data.photos else [],
        columns={name: data.column(name, images) for name in data.columns},
    )


def measure(batch: Batch, rewards: Mapping[str, PreparedReward]) -> dict[str, MetricMeasurement]:
    """Measures the batch by each reward, and by each of its parts under the key `REWARD.PART`."""
    measured = {}
    for name, (reward, state) in rewards.items():
        statistics = calls.statistics(reward, batch, state)
        if statistics is not None:
            measured[name] = MetricMeasurement(statistics, partial(calls.from_statistics, reward))
        if isinstance(reward, SummedReward):
            # It has no parts, and its `score` would only compute the statistics again.
            continue

        scores = calls.score(reward, batch, state)
        if statistics is None:
            measured[name] = mean_measurement(scores.values)

        parts = {part: mean_measurement(values) for part, values in scores.parts.items()}
        for part, ratios in calls.part_ratios(reward, batch, state).items():
            parts[part] = MetricMeasurement(ratios, ratio_of_counts)
        for part, measurement in parts.items():
            lower_is_better = part in get_traits(reward).lower_is_better
            measured[f"{name}.{part}"] = replace(measurement, lower_is_better=lower_is_better)
    return measured


def metric_key(name: str, rewards: Mapping[str, Reward]) -> str:
    """Returns the key that a reward, or a `REWARD.PART`, has in the results, such as `CIDEr` for `cider`."""
    if name in rewards:
        return reward_title(rewards[name], name)

    reward_name, _, part = name.rpartition(".")
    if reward_name in rewards:
        return f"{reward_title(rewards[reward_name], reward_name)}.{part}"
    return name


def rewards_needing(need: str, rewards: Mapping[str, Reward]) -> dict[str, Reward]:
    """Returns the rewards that have `need`, such as "corpus" or "photo", among their needs."""
    return {name: reward for name, reward in rewards.items() if need in reward.needs}


def mean_measurement(values: ArrayLike) -> MetricMeasurement:
    """Returns the measurement whose corpus score is the mean of these numbers, one for each image."""
    sums_and_counts = np.column_stack([values, np.ones_like(values)])
    return MetricMeasurement(sums_and_counts, ratio_of_counts)
