"""Measures how well the captions of the `distinctive` recipe tell their photo from others, against CIDEr-D alone.

Every run starts from one XE model and takes the same number of RL steps. The benchmark prints each run's CIDEr, how
often its captions retrieve their own photo, and how much they repeat themselves. Finished runs are not repeated.

Usage: python -m benchmarks.distinctive DATA FOLDER [--split test], or `make bench-distinctive DATA=path/to/flickr8k`.
"""

import json
import random
from argparse import ArgumentParser
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import capcritic
from benchmarks.comparisons.scores import Estimate, score_with_resamples
from benchmarks.comparisons.study import SEEDS, Study, TrainedModel
from benchmarks.comparisons.tables import format_estimate, format_seed_scores, markdown_table
from benchmarks.scoring import load_training_data
from capcritic.common.caption_stats import caption_stats
from capcritic.common.dataset import Split
from capcritic.common.files import default_cache
from capcritic.embedder.serving.server import NO_MODELS
from capcritic.reward_server.evaluation.metrics import MetricMeasurement, make_metric_batch, mean_measurement, measure
from capcritic.reward_server.rewards.registry import find_rewards
from capcritic.reward_server.scoring.prepared_set import prepare_set
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.services.recipes import Recipe
from capcritic.services.report.findings import REPETITION_TITLE, RETRIEVAL_TITLE, measure_repetition
from capcritic.services.report.judge import RetrievalJudge

RECIPE = "distinctive"
EXAMPLES_SHOWN = 10
_RECIPE_TITLE = "`distinctive`"
_CIDER_ALONE = "rl.rewards={cider=1}"

CaptionsBySeed = list[list[str]]
"""One list of captions for each seed, with one caption for each image of the split."""

Metric = Callable[[list[str]], MetricMeasurement]
"""A function that measures one model's captions."""


class Variant(NamedTuple):
    """One way to train from the XE model, which is one row of the tables."""

    run_name: str
    seeds: Sequence[int]
    settings: Sequence[str]
    """The settings in which the variant differs from the recipe."""


VARIANTS = {
    _RECIPE_TITLE: Variant("hinge", SEEDS, settings=[]),
    "CIDEr-D alone, otherwise as `distinctive`": Variant("cider", SEEDS[:1], settings=[_CIDER_ALONE]),
    "CIDEr-D alone, as in the default recipe": Variant("default", SEEDS, settings=[_CIDER_ALONE, "rl.balance=false"]),
    "`soft_match` in place of `hinge`": Variant(
        "soft", SEEDS[:1], settings=["rl.rewards={cider=1, soft_match=1}", "soft_match.precision=int8"]
    ),
}


def train_variants(data: Path, folder: Path) -> dict[str, list[TrainedModel]]:
    """Trains every variant, and returns the models of each row of the tables.

    The first run is the whole recipe as a user would run it, over Ray. The other runs start from its XE model.
    """
    xe_model = TrainedModel(folder / "hinge-0", "xe")
    if not xe_model.is_finished:
        capcritic.train(data, out=xe_model.run, recipe=RECIPE)

    study = Study(data=data, folder=folder, recipe=RECIPE, overrides=["report.judge=false", "rl.patience=none"])
    models = {"XE": [xe_model]}
    for title, variant in VARIANTS.items():
        models[title] = [
            study.train_rl(f"{variant.run_name}-{seed}", xe_model, *variant.settings, f"seed={seed}")
            for seed in variant.seeds
        ]
    return models


def load_references(data: Path, split: Split) -> CaptionSet:
    """Returns a split's references and photos."""
    recipe = Recipe()
    return load_training_data(data, recipe).caption_set(split, recipe.model, whole=True)


def read_captions(model: TrainedModel, split: Split) -> list[str]:
    """Returns the captions that a model wrote for a split."""
    predictions = json.loads(model.predictions_file(split).read_bytes())
    return [prediction["caption"] for prediction in predictions]


def build_metrics(references: CaptionSet) -> dict[str, Metric]:
    """Returns the metrics by their headings: CIDEr, retrieval of the photo, and repetition."""
    judge = RetrievalJudge({"precision": "int8"}, "cpu", default_cache())
    cider = prepare_set(references, find_rewards(["cider"], {}), NO_MODELS).rewards
    return {
        "CIDEr": lambda captions: measure(make_metric_batch(captions, references), cider)["cider"],
        RETRIEVAL_TITLE: lambda captions: mean_measurement(judge.retrieval_hits(captions, references.photos)),
        REPETITION_TITLE: lambda captions: measure_repetition(captions, references.tokenizer),
    }


def estimate_scores(captions: Mapping[str, CaptionsBySeed], metrics: Mapping[str, Metric]) -> dict[str, list[Estimate]]:
    """Returns each row's estimate of each metric, times 100."""
    generator = np.random.default_rng(1)
    estimates: dict[str, list[Estimate]] = {title: [] for title in captions}
    for title, captions_by_seed in captions.items():
        for metric in metrics.values():
            scores_by_seed = [100 * score_with_resamples(metric(texts)) for texts in captions_by_seed]
            estimates[title].append(Estimate.over_seeds(scores_by_seed, generator))
    return estimates


def score_rows(estimates: Mapping[str, list[Estimate]], captions: Mapping[str, CaptionsBySeed]) -> list[list[str]]:
    """Returns table rows with each metric's mean, each seed's score in brackets, and the captions' mean length."""
    rows = []
    for title, row_estimates in estimates.items():
        cells = [f"{estimate.value:.1f} [{format_seed_scores(estimate)}]" for estimate in row_estimates]
        mean_length = np.mean([caption_stats(texts)["length"] for texts in captions[title]])
        rows.append([title, *cells, f"{mean_length:.1f}"])
    return rows


def gain_rows(estimates: Mapping[str, list[Estimate]]) -> list[list[str]]:
    """Returns table rows with the recipe's gain in each metric over each of the other rows."""
    rows = []
    for title, row_estimates in estimates.items():
        if title == _RECIPE_TITLE:
            continue
        pairs = zip(estimates[_RECIPE_TITLE], row_estimates, strict=True)
        cells = [format_estimate(recipe - baseline, signed=True) for recipe, baseline in pairs]
        rows.append([title, *cells])
    return rows


def print_examples(references: CaptionSet, captions: Mapping[str, CaptionsBySeed]) -> None:
    """Prints a few random images' first reference, and the caption of each row's first seed."""
    for image in random.Random(0).sample(range(len(references.ids)), EXAMPLES_SHOWN):
        print(f"\n{references.ids[image]}: {references.references[image][0]}")
        for title, captions_by_seed in captions.items():
            print(f"  {title}: {captions_by_seed[0][image]}")


def print_results(data: Path, models: Mapping[str, list[TrainedModel]], split: Split) -> None:
    """Scores the models on a split, and prints the two tables and some example captions."""
    references = load_references(data, split)
    metrics = build_metrics(references)

    captions = {}
    for title, models_by_seed in models.items():
        captions[title] = [read_captions(model, split) for model in models_by_seed]
    estimates = estimate_scores(captions, metrics)

    print(markdown_table([f"{split}, times 100 [by seed]", *metrics, "words"], score_rows(estimates, captions)))
    print()
    print(markdown_table([f"gain of {_RECIPE_TITLE} over", *metrics], gain_rows(estimates)))
    print_examples(references, captions)


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.distinctive")
    parser.add_argument("data", type=Path, help="photos and captions")
    parser.add_argument("folder", type=Path, help="the folder that the runs are written to")
    parser.add_argument("--split", choices=("val", "test"), default="val", help="the split that is scored")
    options = parser.parse_args()

    models = train_variants(options.data, options.folder)
    print_results(options.data, models, options.split)


if __name__ == "__main__":
    main()
