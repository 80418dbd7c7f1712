"""Tunes the critic reward's constants on the tuning half of each large set.

D-FOIL and the Flickr8k experts are held out entirely.

Usage: python -m benchmarks.judgments.constants [DATA]
"""

import random
import sys
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path

from benchmarks.judgments.batches import DEFAULT_DATA_FOLDER, make_batch
from benchmarks.judgments.cached_models import CACHE_FILE, DiskCachedModels
from benchmarks.judgments.sets import Case, JudgmentSet, load_large_sets
from capcritic.common.readers.examples import read_examples
from capcritic.embedder.serving.models import Models
from capcritic.reward_server.rewards import calls
from capcritic.reward_server.rewards.critic.evidence import Amounts
from capcritic.reward_server.rewards.critic.formula import Constants, Judgment
from capcritic.reward_server.rewards.critic.rewards import Critic
from capcritic.reward_server.rewards.image_match import ImageMatch

# The values to try for each field of `Constants`.
_SEARCH_GRID: dict[str, tuple[float, ...]] = {
    "meaning": (0.1, 0.2, 0.3, 0.4, 0.5),
    "phrasing": (0.1, 0.2, 0.3, 0.4, 0.5),
    "disorderly": (0.3, 0.4, 0.5, 0.55),
    "orderly": (0.6, 0.65, 0.7),  # People's long descriptions start at 0.7, and must count in full.
    "backwards": (0, 0.5, 0.7, 0.8, 0.9, 1),
    "forwards": (1.05, 1.08, 1.1, 1.12),
    "words": (0.1, 0.2, 0.3, 0.4, 0.5, 0.75, 1),
    "phrases": (0, 0.1, 0.2, 0.3, 0.5),
    "sentences": (0, 0.2, 0.3, 0.5, 0.75, 1, 1.5),
    "contradicted": (0, 0.2, 0.3, 0.5, 0.75, 1, 1.5),
    "left_open": (0, 0.025, 0.05, 0.1, 0.2),
}
# Each set's weight in the objective, which is 1 unless listed. CxC's is high because a point of correlation is far
# harder to gain than a point of pairwise accuracy.
_SET_WEIGHTS = {"CxC": 6, "spoiled": 2, "cut short": 0, "shuffled": 0}
# Resisting reward hacking comes before agreement, so these sets have a minimum. Below 56 on `cut short`, a policy
# learns to say very little.
_MIN_AGREEMENT = {"padded": 100, "shuffled": 98.5, "cut short": 56}
_PENALTY_PER_POINT_BELOW_MINIMUM = 10
_RANDOM_RESTARTS = 16
# Many choices are within noise of each other, and a change of constants changes every user's numbers.
_MIN_IMPROVEMENT = 1

_CALIBRATION_PHOTOS = 40
_CAPTIONS_PER_CALIBRATION_PHOTO = 3

MeasuredSets = Mapping[str, tuple[JudgmentSet, Amounts]]
"""A mapping from a set's name to its judgments and the critic's measurements, which do not depend on the constants."""


def agreement_by_set(constants: Constants, sets: MeasuredSets) -> dict[str, float]:
    """Returns how well the critic, with these constants, agrees with each set."""
    agreements = {}
    for name, (judgments, amounts) in sets.items():
        scores = Judgment.from_amounts(amounts, constants).score()
        agreements[name] = judgments.agreement(scores)
    return agreements


def tune_constants(sets: MeasuredSets) -> Constants:
    """Returns the best constants from coordinate ascent with random restarts, or the current ones if they are close."""

    @cache
    def objective(constants: Constants) -> float:
        agreements = agreement_by_set(constants, sets)
        weighted_agreement = sum(_SET_WEIGHTS.get(name, 1) * value for name, value in agreements.items())
        shortfall = sum(max(minimum - agreements[name], 0) for name, minimum in _MIN_AGREEMENT.items())
        return weighted_agreement - _PENALTY_PER_POINT_BELOW_MINIMUM * shortfall

    rng = random.Random(0)
    local_optima = []
    for _ in range(_RANDOM_RESTARTS):
        start = Constants(**{name: rng.choice(values) for name, values in _SEARCH_GRID.items()})
        local_optima.append(_coordinate_ascent(start, objective))

    best = max(local_optima, key=objective)
    current = Constants()
    return best if objective(best) > objective(current) + _MIN_IMPROVEMENT else current


def _coordinate_ascent(start: Constants, objective: Callable[[Constants], float]) -> Constants:
    """Changes one constant at a time, until no change raises the objective."""
    best = start
    while True:
        previous = best
        for name, values in _SEARCH_GRID.items():
            neighbours = [best._replace(**{name: value}) for value in values]
            best = max([best, *neighbours], key=objective)
        if best == previous:
            return best


def calibrate_critic_weight(flickr8k: Path, models: Models) -> float:
    """Returns the weight that gives `critic` the standard deviation of `image_match`, on Flickr8k validation photos."""
    validation_names = (flickr8k / "Flickr_8k.devImages.txt").read_text().split()
    chosen_names = validation_names[::5][:_CALIBRATION_PHOTOS]
    example_by_name = {example.path.name: example for example in read_examples(flickr8k)}
    examples = [example_by_name[name] for name in chosen_names]

    # Each photo gets its own first caption, and then those of the photos before it, which are wrong for it.
    cases = []
    for index, example in enumerate(examples):
        for offset in range(_CAPTIONS_PER_CALIBRATION_PHOTO):
            caption = examples[index - offset].captions[0]
            cases.append(Case(caption, references=example.captions[1:], photo=example.path))

    batch = make_batch(cases, models)
    image_match_scores = ImageMatch().score(batch, None)
    critic_scores = calls.score(Critic(), batch, None).values
    return float(image_match_scores.std() / critic_scores.std())


def main() -> None:
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_DATA_FOLDER
    critic = Critic()
    models = DiskCachedModels([critic, ImageMatch()], CACHE_FILE)

    sets = {}
    for name, judgments in load_large_sets(folder / "judgments", "tuning").items():
        amounts = critic.amounts(make_batch(judgments.cases, models))
        sets[name] = (judgments, amounts)

    candidates = {"in the code": Constants(), "chosen": tune_constants(sets)}
    for title, constants in candidates.items():
        agreements = agreement_by_set(constants, sets)
        print(f"{title}: {constants}")
        print("  ", ", ".join(f"{name} {value:.1f}" for name, value in agreements.items()))

    weight = calibrate_critic_weight(folder / "flickr8k", models)
    print(f"critic's weight beside image_match: {weight:.2f}")


if __name__ == "__main__":
    main()
