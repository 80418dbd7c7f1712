"""Chooses the critic's constants, on the tuning half of each large set. D-FOIL and the experts have no part in it.

Usage: python -m benchmarks.judgments.constants [DATA]
"""

import random
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from benchmarks.judgments.batches import DATA, KEPT_ROWS, batch_for
from benchmarks.judgments.kept_rows import KeptRows
from benchmarks.judgments.sets import Case, Judged, halved_sets
from capcritic.common.readers.examples import read_examples
from capcritic.reward_server.rewards import calls
from capcritic.reward_server.rewards.critic.evidence import Amounts
from capcritic.reward_server.rewards.critic.formula import Constants, Judgment
from capcritic.reward_server.rewards.critic.rewards import Critic
from capcritic.reward_server.rewards.image_match import ImageMatch

_CHOICES: dict[str, tuple[float, ...]] = {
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
# A point of correlation is far harder to gain than a point of pairs.
_WEIGHTS = {"CxC": 6, "spoiled": 2, "cut short": 0, "shuffled": 0}
# What a policy could exploit comes before any of that. Below 56 for `cut short`, it learns to say very little.
_FLOORS, _COST_OF_A_MISS = {"padded": 100, "shuffled": 98.5, "cut short": 56}, 10
_STARTS, _PHOTOS = 16, 40
# Many choices are within noise of each other, and a change of constants changes every user's numbers.
_WORTH_A_CHANGE = 1


def agreements(constants: Constants, found: Mapping[str, tuple[Judged, Amounts]]) -> dict[str, float]:
    return {name: each.agreement(Judgment.of(amounts, constants).score()) for name, (each, amounts) in found.items()}


def chosen(found: Mapping[str, tuple[Judged, Amounts]]) -> Constants:
    """From several random starts, changes one constant at a time until no change helps."""

    @cache
    def merit(constants: Constants) -> float:
        figures = agreements(constants, found)
        missed = sum(max(floor - figures[name], 0) for name, floor in _FLOORS.items())
        return sum(_WEIGHTS.get(name, 1) * value for name, value in figures.items()) - _COST_OF_A_MISS * missed

    def climbed(best: Constants) -> Constants:
        before = None
        while best != before:
            before = best
            for name, values in _CHOICES.items():
                best = max([best, *(best._replace(**{name: value}) for value in values)], key=merit)
        return best

    rng = random.Random(0)
    starts = (Constants(**{name: rng.choice(values) for name, values in _CHOICES.items()}) for _ in range(_STARTS))
    best = max(map(climbed, starts), key=merit)
    return best if merit(best) > merit(Constants()) + _WORTH_A_CHANGE else Constants()


def weight_beside_the_photo(flickr8k: Path, models: KeptRows) -> float:
    """The weight that gives `critic` the spread of `image_match`, on captions for Flickr8k's validation photos."""
    names = (flickr8k / "Flickr_8k.devImages.txt").read_text().split()[::5][:_PHOTOS]
    examples = {each.path.name: each for each in read_examples(flickr8k)}
    drawn = [examples[name] for name in names]
    cases = [
        Case(drawn[at - shift].captions[0], each.captions[1:], each.path)
        for at, each in enumerate(drawn)
        for shift in range(3)
    ]
    batch = batch_for(cases, models)
    return float(ImageMatch().score(batch, None).std() / calls.score(Critic(), batch, None).values.std())


def main() -> None:
    folder, critic = Path(sys.argv[1]) if sys.argv[1:] else DATA, Critic()
    models, sets = KeptRows([critic, ImageMatch()], KEPT_ROWS), halved_sets(folder / "judgments", "tuning")
    found = {name: (each, critic.amounts(batch_for(each.cases, models))) for name, each in sets.items()}
    for title, constants in {"in the code": Constants(), "chosen": chosen(found)}.items():
        print(f"{title}: {constants}")
        print("  ", ", ".join(f"{name} {value:.1f}" for name, value in agreements(constants, found).items()))
    print(f"critic's weight beside image_match: {weight_beside_the_photo(folder / 'flickr8k', models):.2f}")


if __name__ == "__main__":
    main()
