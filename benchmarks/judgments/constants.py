"""Chooses the critic's constants, on the tuning half of each large set. D-FOIL and the experts have no part in it.

Usage: python -m benchmarks.judgments.constants [DATA]
"""

import sys
from collections.abc import Mapping
from pathlib import Path

from benchmarks.judgments.batches import DATA, KEPT_ROWS, batch_for
from benchmarks.judgments.kept_rows import KeptRows
from benchmarks.judgments.sets import Judged, halved_sets
from capcritic.reward_server.rewards.critic.evidence import Amounts
from capcritic.reward_server.rewards.critic.formula import Constants, Judgment
from capcritic.reward_server.rewards.critic.rewards import Critic

_CHOICES = {
    "meaning": (0.1, 0.2, 0.3, 0.4, 0.5),
    "phrases": (0, 0.1, 0.2, 0.3, 0.4),
    "unsupported_phrases": (0, 0.25, 0.5, 0.75),
    "orderly": (0.6, 0.65, 0.7, 0.75, 0.8),
    "contradicted": (0, 0.05, 0.1, 0.2, 0.3, 0.5, 1),
    "left_open": (0, 0.05, 0.1, 0.2, 0.3, 0.5),
}
# A point of correlation is far harder to gain than a point of pairs.
_WEIGHTS = {"CxC": 3}


def agreements(constants: Constants, found: Mapping[str, tuple[Judged, Amounts]]) -> dict[str, float]:
    return {name: each.agreement(Judgment.of(amounts, constants).score()) for name, (each, amounts) in found.items()}


def chosen(found: Mapping[str, tuple[Judged, Amounts]]) -> Constants:
    """Changes one constant at a time, from the middle of its choices, until no change helps."""

    def merit(constants: Constants) -> float:
        return sum(_WEIGHTS.get(name, 1) * value for name, value in agreements(constants, found).items())

    best, before = Constants(**{name: values[len(values) // 2] for name, values in _CHOICES.items()}), None
    while best != before:
        before = best
        for name, values in _CHOICES.items():
            best = max([best, *(best._replace(**{name: value}) for value in values)], key=merit)
    return best


def main() -> None:
    folder, critic = Path(sys.argv[1]) if sys.argv[1:] else DATA, Critic()
    models, sets = KeptRows([critic], KEPT_ROWS), halved_sets(folder / "judgments", "tuning")
    found = {name: (each, critic.amounts(batch_for(each.cases, models))) for name, each in sets.items()}
    for title, constants in {"in the code": Constants(), "chosen": chosen(found)}.items():
        print(f"{title}: {constants}")
        print("  ", ", ".join(f"{name} {value:.1f}" for name, value in agreements(constants, found).items()))


if __name__ == "__main__":
    main()
