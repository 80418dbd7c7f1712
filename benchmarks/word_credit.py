"""Compares credit by word with credit by caption, by validation CIDEr against the number of sampled captions.

The default captioner is trained with XE once. Each arm then runs RL from that model with three seeds, and a learning
rate that falls to 0 at its last step. A stopped run resumes. The plot is written to OUT/word-credit.svg.

Usage: python -m benchmarks.word_credit FLICKR8K OUT [--start XE_MODEL], or `make bench-word-credit DATA=flickr8k`.
"""

import argparse
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

import capcritic
from capcritic.learner.settings import RlSettings
from capcritic.learner.training.run_log import RunLog


class Arm(NamedTuple):
    """One way to train."""

    credit: str
    steps: int


class Outcome(NamedTuple):
    """What one run reached."""

    cider_by_step: dict[int, float]
    """The validation CIDEr, times 100, beginning with the XE model's at step 0."""
    seconds: float
    """The time of the steps, without validation."""


ARMS = (Arm("caption", steps=900), Arm("caption", steps=300), Arm("word", steps=300))
# Each credit was tuned by itself on validation data, and the same values came out best for both.
SETTINGS = {"rl.temperature": 0.7, "rl.lr": 3e-4, "rl.kl_weight": 0, "rl.log_every": 1}
SEEDS = (1, 2, 3)  # Seed 0 was used for tuning.
VALIDATIONS = 3
SAMPLES_PER_STEP = RlSettings().batch_size * RlSettings().samples


def train_arm(data: Path, start: Path, out: Path, arm: Arm, seed: int) -> Outcome:
    settings = SETTINGS | {
        "seed": seed,
        "rl.credit": arm.credit,
        "rl.steps": arm.steps,
        "rl.validate_every": arm.steps // VALIDATIONS,
    }
    folder = out / f"{arm.credit}-{arm.steps}-seed-{seed}"
    run = capcritic.train(data, out=folder, start=start, backend="inline", settings=settings)

    records = RunLog(folder).records("rl")
    cider_by_step = {0: 100 * run.scores["xe"]["val"]["cider"]}
    cider_by_step |= {record["step"]: 100 * record["val_cider"] for record in records if "val_cider" in record}
    return Outcome(cider_by_step, seconds=sum(record.get("step_seconds", 0) for record in records))


def plot(outcomes: Mapping[Arm, list[Outcome]], path: Path) -> None:
    """Draws each arm's mean as a line, and its seeds as dots."""
    from matplotlib import pyplot  # Only the plot needs it, and the make target installs it.

    figure, axes = pyplot.subplots(figsize=(6.4, 3.6), layout="constrained")
    for arm, runs in outcomes.items():
        steps = list(runs[0].cider_by_step)
        samples = [step * SAMPLES_PER_STEP / 1000 for step in steps]
        curves = [list(run.cider_by_step.values()) for run in runs]
        means = np.mean(curves, axis=0)
        (line,) = axes.plot(samples, means, label=f"credit by {arm.credit}, {arm.steps} steps")
        for curve in curves:
            axes.plot(samples, curve, ".", color=line.get_color())

    axes.set(xlabel="sampled captions, in thousands", ylabel="validation CIDEr, times 100")
    axes.legend(loc="lower right")
    with pyplot.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Creator": None, "Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--start", type=Path, help="An XE model of the default recipe, if you have one.")
    arguments = parser.parse_args()
    data = arguments.data
    out = arguments.out

    start = arguments.start
    if start is None:
        start = capcritic.train(data, out=out / "xe", backend="inline", settings={"rl.steps": 0}).path

    # The arms take turns, so that a change in the machine's speed affects them all alike.
    outcomes: dict[Arm, list[Outcome]] = {arm: [] for arm in ARMS}
    for seed in SEEDS:
        for arm in ARMS:
            outcomes[arm].append(train_arm(data, start, out, arm, seed))

    for arm, runs in outcomes.items():
        final = [run.cider_by_step[arm.steps] for run in runs]
        by_seed = ", ".join(f"{cider:.1f}" for cider in final)
        seconds = fmean(run.seconds for run in runs)
        print(f"By {arm.credit}, {arm.steps} steps: CIDEr {fmean(final):.1f} ({by_seed}) in {seconds:.0f} s")
    plot(outcomes, out / "word-credit.svg")


if __name__ == "__main__":
    main()
