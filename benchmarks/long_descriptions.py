"""Trains SmolVLM on `fact_check` to write long descriptions, with each credit, and counts its invented objects on COCO.

Training sees only some of Flickr8k's training photos, and no captions. Every step resumes if it is stopped.

Usage: python -m benchmarks.long_descriptions DATA OUT [MODEL...], or `make bench-long-descriptions`.

DATA is the folder that has flickr8k and coco-mini. A MODEL is zero-shot, caption or clause, and the default is all.
"""

import json
import random
import shutil
import subprocess
import sys
from itertools import combinations
from pathlib import Path

import numpy as np

from benchmarks.fact_check.against_chair import SPLITS, LabelledPhoto, load_photos
from capcritic.reward_server.evaluation.bootstrap import percentile_interval
from capcritic.reward_server.rewards.chair.objects import ObjectNames

BASE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
RECIPE = Path(__file__).parents[1] / "examples" / "long_descriptions.toml"
MODELS = ("zero-shot", "caption", "clause")
PHOTOS_BY_SPLIT = {"train": 240, "val": 16, "test": 16}
PHOTO_STRIDE = 20
RESAMPLES = 10_000
DESCRIPTIONS_SHOWN = 5

COUNTS = (
    "descriptions",
    "with a false mention",
    "mentions",
    "false mentions",
    "objects",
    "recalled",
    "words",
    "cut off",
)
# Each measure is a ratio of two of the counts, times a scale.
MEASURES = {
    "false mentions in 100 descriptions": ("false mentions", "descriptions", 100),
    "CHAIRi, %": ("false mentions", "mentions", 100),
    "CHAIRs, %": ("with a false mention", "descriptions", 100),
    "object recall, %": ("recalled", "objects", 100),
    "words": ("words", "descriptions", 1),
    "cut off, %": ("cut off", "descriptions", 100),
}


def copy_photos(flickr8k: Path, folder: Path) -> None:
    """Copies evenly spaced photos of Flickr8k's training split into a folder for each split."""
    names = sorted((flickr8k / "Flickr_8k.trainImages.txt").read_text().split())
    spaced_names = iter(names[PHOTO_STRIDE - 1 :: PHOTO_STRIDE])
    for split, count in PHOTOS_BY_SPLIT.items():
        (folder / split).mkdir(parents=True, exist_ok=True)
        for _ in range(count):
            shutil.copy(flickr8k / "images" / next(spaced_names), folder / split)


def run_capcritic(out: Path, *arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "capcritic", *map(str, arguments)], cwd=out, check=True)


def train_and_describe(model: str, coco: Path, out: Path) -> None:
    """Writes the model's description of each COCO photo to MODEL.jsonl, after training it if need be."""
    photos = [coco / split for split in SPLITS]
    if model == "zero-shot":
        asking = ["--prompt", "Describe this photo in detail.", "--max-length", "128"]
        run_capcritic(out, "caption", BASE_MODEL, *photos, *asking, "--out", f"{model}.jsonl")
        return

    settings = ["--recipe", str(RECIPE), "--rewards", "inline", "--set", f"rl.credit={model}"]
    run_capcritic(out, "train", "photos", "--model", BASE_MODEL, *settings, "--out", f"runs/{model}")
    run_capcritic(out, "caption", f"runs/{model}/models/rl", *photos, "--out", f"{model}.jsonl")


def count(row: dict[str, str], photo: LabelledPhoto, names: ObjectNames) -> list[int]:
    """Returns one description's `COUNTS`."""
    mentioned = [mention.object_class for mention in names.find_mentions(row["caption"])]
    false_count = sum(name not in photo.classes for name in mentioned)
    recalled_count = len(photo.classes.intersection(mentioned))
    word_count = len(row["caption"].split())
    object_counts = [len(mentioned), false_count, len(photo.classes), recalled_count]
    return [1, false_count > 0, *object_counts, word_count, bool(row["cut_off"])]


def print_measures(counts_by_model: dict[str, np.ndarray]) -> None:
    """Prints each model's measures, and the paired difference of each pair of models. A count is [photos, COUNTS]."""
    photo_count = len(next(iter(counts_by_model.values())))
    draws = np.random.default_rng(0).multinomial(photo_count, [1 / photo_count] * photo_count, RESAMPLES)
    # The first row takes each photo once, which gives the measure itself.
    weights = np.vstack([np.ones(photo_count), draws])

    for title, (numerator, denominator, scale) in MEASURES.items():
        values = {}
        for model, counts in counts_by_model.items():
            totals = weights @ counts
            values[model] = scale * totals[:, COUNTS.index(numerator)] / totals[:, COUNTS.index(denominator)]
        for first, second in combinations(counts_by_model, 2):
            values[f"{second} - {first}"] = values[second] - values[first]

        print(title)
        for name, (value, *resampled) in values.items():
            low, high = percentile_interval(np.array(resampled))
            print(f"  {name:22}{value:7.1f} ({low:.1f}, {high:.1f})")


def print_results(coco: Path, out: Path) -> None:
    names = ObjectNames(coco / "chair-synonyms.txt")
    photos = load_photos(coco, names)
    rows_by_model = {}
    for model in MODELS:
        lines = (out / f"{model}.jsonl").read_text().splitlines() if (out / f"{model}.jsonl").exists() else []
        row_by_name = {Path(row["image"]).name: row for row in map(json.loads, lines)}
        if len(row_by_name) == len(photos):
            rows_by_model[model] = [row_by_name[photo.path.name] for photo in photos]

    counts_by_model = {}
    for model, rows in rows_by_model.items():
        counts_by_model[model] = np.array([count(row, photo, names) for row, photo in zip(rows, photos, strict=True)])
    print_measures(counts_by_model)

    for index in random.Random(0).sample(range(len(photos)), DESCRIPTIONS_SHOWN):
        print(f"\n{photos[index].path.name}: {', '.join(sorted(photos[index].classes))}")
        for model, rows in rows_by_model.items():
            print(f"  {model}: {' '.join(rows[index]['caption'].split())}")


def main() -> None:
    data = Path(sys.argv[1]).absolute()
    out = Path(sys.argv[2])
    copy_photos(data / "flickr8k", out / "photos")
    for model in sys.argv[3:] or MODELS:
        train_and_describe(model, data / "coco-mini", out)
    print_results(data / "coco-mini", out)


if __name__ == "__main__":
    main()
