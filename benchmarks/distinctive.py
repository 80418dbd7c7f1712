"""The `distinctive` recipe against CIDEr-D alone, from one XE model and for the same number of steps.

Usage: python -m benchmarks.distinctive DATA FOLDER [--split test]. The runs go into FOLDER, and resume.
"""

import json
import random
from argparse import ArgumentParser
from pathlib import Path

import numpy as np

import capcritic
from benchmarks.comparisons.scores import Estimate, with_resamples
from benchmarks.comparisons.study import SEEDS, Model, Study
from benchmarks.comparisons.tables import shown, table
from benchmarks.scoring import data_at
from capcritic.common.caption_stats import caption_stats
from capcritic.common.dataset import Split
from capcritic.common.files import default_cache
from capcritic.embedder.serving.server import NO_MODELS
from capcritic.reward_server.evaluation.metrics import batch_of, mean_of, measure
from capcritic.reward_server.rewards.registry import find_rewards
from capcritic.services.recipes import Recipe
from capcritic.services.report.findings import FINDS, REPEATS, repetition_of
from capcritic.services.report.judge import Judge

RECIPE, SHOWN = "distinctive", 10
_CIDER_ALONE = "rl.rewards={cider=1}"
# By row: its runs' name, their seeds, and how they differ from the recipe.
ROWS = {
    "`distinctive`": ("hinge", SEEDS, []),
    "CIDEr-D alone, otherwise as `distinctive`": ("cider", SEEDS[:1], [_CIDER_ALONE]),
    "CIDEr-D alone, as in the default recipe": (
        "default",
        SEEDS,
        [_CIDER_ALONE, "rl.balance=false", f"rl.temperature={Recipe().rl.temperature}"],
    ),
    "`soft_match` for `hinge`": (
        "soft",
        SEEDS[:1],
        ["rl.rewards={cider=1, soft_match=1}", "soft_match.precision=int8"],
    ),
}


def train_all(data: Path, folder: Path) -> dict[str, list[Model]]:
    """The first run is the recipe as a user runs it, over Ray. The others start from its XE model."""
    if not (xe := Model(folder / "hinge-0", "xe")).is_finished:
        capcritic.train(data, out=xe.run, recipe=RECIPE)
    study = Study(data, folder, RECIPE, ["report.judge=false", "rl.patience=none"])
    return {"XE": [xe]} | {
        title: [study.rl(f"{name}-{seed}", xe, *settings, f"seed={seed}") for seed in seeds]
        for title, (name, seeds, settings) in ROWS.items()
    }


def print_results(path: Path, models: dict[str, list[Model]], split: Split) -> None:
    recipe, generator = Recipe(), np.random.default_rng(1)
    data = data_at(path, recipe).caption_set(split, recipe.model, whole=True)
    data = data.prepared(find_rewards(["cider"], {}), NO_MODELS)
    judge = Judge({"precision": "int8"}, "cpu", default_cache())
    written = {
        title: [[row["caption"] for row in json.loads(each.predictions(split).read_bytes())] for each in seeds]
        for title, seeds in models.items()
    }
    measures = {
        "CIDEr": lambda captions: measure(batch_of(captions, data))["cider"],
        FINDS: lambda captions: mean_of(judge.finds(captions, data.photos)),
        REPEATS: lambda captions: repetition_of(captions, data.tokenizer),
    }
    scores = {
        title: [
            Estimate.over_seeds([100 * with_resamples(measured(captions)) for captions in seeds], generator)
            for measured in measures.values()
        ]
        for title, seeds in written.items()
    }

    def row(title: str) -> list[str]:
        means = (f"{each.value:.1f} [{', '.join(f'{one:.1f}' for one in each.by_seed)}]" for each in scores[title])
        return [title, *means, f"{np.mean([caption_stats(each)['length'] for each in written[title]]):.1f}"]

    def lead(other: str) -> list[str]:
        pairs = zip(scores["`distinctive`"], scores[other], strict=True)
        return [other, *(shown(ours - theirs, "+") for ours, theirs in pairs)]

    print(table([f"{split}, with each seed's", *measures, "words"], map(row, scores)), end="\n\n")
    print(table(["`distinctive` less", *measures], (lead(each) for each in scores if each != "`distinctive`")))
    for place in random.Random(0).sample(range(len(data.ids)), SHOWN):
        print(f"\n{data.ids[place]}: {data.references[place][0]}")
        print(*(f"  {title}: {seeds[0][place]}" for title, seeds in written.items()), sep="\n")


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.distinctive")
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--split", choices=("val", "test"), default="val")
    options = parser.parse_args()
    print_results(options.data, train_all(options.data, options.folder), options.split)


if __name__ == "__main__":
    main()
