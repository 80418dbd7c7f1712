"""Chooses the training samples that a report shows, and shades each of their tokens by its advantage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from capcritic.learner.objectives.samples import TrainingSample

MAX_STEPS_SHOWN = 8
# Advantages above this quantile all get the deepest shade, so that one outlier does not wash out the rest.
_FULL_SHADE_QUANTILE = 0.95
_END_MARK = " \u220e"


class ShadedToken(NamedTuple):
    text: str
    advantage: float
    shade: float
    """The depth of the token's colour, from 0 to 1."""


@dataclass(frozen=True)
class ShownSample:
    sample: TrainingSample
    tokens: list[ShadedToken]


@dataclass(frozen=True)
class ShownStep:
    """The best and the worst of the captions that one step sampled for one image."""

    step: int
    image_id: str
    samples: list[ShownSample]


def choose_steps(samples_by_step: Mapping[int, Sequence[TrainingSample]]) -> dict[int, Sequence[TrainingSample]]:
    """Returns evenly spaced steps, from the first to the last."""
    steps = list(samples_by_step)
    positions = np.linspace(0, len(steps) - 1, min(len(steps), MAX_STEPS_SHOWN)).round().astype(int)
    return {steps[position]: samples_by_step[steps[position]] for position in positions}


def build_sample_history(samples_by_step: Mapping[int, Sequence[TrainingSample]]) -> list[ShownStep]:
    """Returns the steps to show. A shade means the same advantage in all of them."""
    chosen = {step: _best_and_worst(samples) for step, samples in choose_steps(samples_by_step).items()}
    magnitudes = []
    for samples in chosen.values():
        for sample in samples:
            magnitudes += [abs(advantage) for _, advantage in _tokens_with_end(sample)]
    full_shade = float(np.quantile(magnitudes or [0], _FULL_SHADE_QUANTILE)) or 1.0

    history = []
    for step, samples in chosen.items():
        shown = [ShownSample(sample, _shade(sample, full_shade)) for sample in samples]
        history.append(ShownStep(step, samples[0].image_id, shown))
    return history


def _best_and_worst(samples: Sequence[TrainingSample]) -> list[TrainingSample]:
    best, *others = sorted(samples, key=lambda sample: -sample.reward)
    different = [sample for sample in others if sample.caption != best.caption]
    return [best, *different[-1:]]


def _tokens_with_end(sample: TrainingSample) -> list[tuple[str, float]]:
    if sample.end_advantage is None:
        return sample.token_advantages
    return [*sample.token_advantages, (_END_MARK, sample.end_advantage)]


def _shade(sample: TrainingSample, full_shade: float) -> list[ShadedToken]:
    """Returns the sample's tokens, with neighbours of equal advantage joined."""
    tokens: list[ShadedToken] = []
    for text, advantage in _tokens_with_end(sample):
        if tokens and tokens[-1].advantage == advantage:
            text = tokens.pop().text + text
        tokens.append(ShadedToken(text, advantage, shade=min(abs(advantage) / full_shade, 1)))
    return tokens
