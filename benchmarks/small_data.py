"""Measures the defaults that `train` fits to a small data set, against three fixed alternatives.

It trains on small random subsets of Flickr8k, and prints one line of scores for each run. A run that was stopped
resumes.

Usage: python -m benchmarks.small_data FLICKR8K OUT, or `make bench-small-data DATA=path/to/flickr8k`.
"""

import json
import random
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from capcritic.common.dataset import Example, hold_out_missing_splits
from capcritic.common.readers.examples import read_examples
from capcritic.learner.saved_model import find_model
from capcritic.services.cli.main import app
from capcritic.services.report.history import RunHistory


class SubsetSize(NamedTuple):
    """The size of a small data set."""

    photos: int
    captions_per_photo: int


SUBSET_SIZES = (SubsetSize(photos=150, captions_per_photo=5), SubsetSize(photos=300, captions_per_photo=1))
SUBSET_SEEDS = (1, 2, 3)
# The rules that fit the defaults were tuned on the training photos before this one, so those are left out.
FIRST_PHOTO = 2500
# A run's own validation split can be as small as 15 photos, which is too few to compare settings. So every run gets
# this many other photos as its test split.
TEST_PHOTOS = 500
NO_DECODING_CONSTRAINTS = ("decoding.no_repeat=0", "decoding.never_last=[]", "decoding.unseen_cost=0")
SETTINGS = {
    "default": (),
    "longer": ("xe.epochs=45", "decoding.unseen_cost=0", "model.dropout=0.3", "model.min_word_count=3", "rl.steps=0"),
    "larger-batches": ("xe.batch_size=32", "xe.lr=2e-3", "xe.epochs=25", "rl.steps=300", "rl.lr=1e-4"),
    "unguarded": (*NO_DECODING_CONSTRAINTS, "xe.epochs=25", "model.dropout=0.2", "rl.steps=0"),
}


def write_subset(path: Path, photos: Sequence[Example], size: SubsetSize, seed: int) -> None:
    """Writes a data set as JSON. Its test split is the first `TEST_PHOTOS` photos, and the rest is drawn at random."""
    drawn = random.Random(seed).sample(photos[TEST_PHOTOS:], size.photos)
    unsplit = [replace(photo, captions=photo.captions[: size.captions_per_photo], split=None) for photo in drawn]

    examples = [example for example in hold_out_missing_splits(unsplit, seed=0) if example.split != "test"]
    examples += [replace(photo, split="test") for photo in photos[:TEST_PHOTOS]]

    rows = [
        {"image": str(example.path.absolute()), "captions": example.captions, "split": example.split}
        for example in examples
    ]
    path.write_text(json.dumps(rows))


def train(data: Path, run: Path, settings: Sequence[str]) -> None:
    """Runs `capcritic train` in this process. Its output goes to standard error, to keep it out of the table."""
    arguments = ["train", str(data), f"--out={run}", "--rewards=inline"]
    arguments += [f"--set={setting}" for setting in settings]
    with redirect_stdout(sys.stderr):
        app(arguments, standalone_mode=False)


def format_result(run: Path) -> str:
    """Returns the table's line for a finished run, with the scores of its best stage."""
    history = RunHistory(run, "")
    best_stage = find_model(run).name
    assert history.record.results and history.findings

    scores = history.record.results[best_stage]
    style = history.findings.splits["test"].style[best_stage]
    minutes = sum(history.seconds.values()) / 60
    return (
        f"{run.name:24} {best_stage} {scores['val']['cider']:10.3f} {scores['test']['cider']:6.3f}"
        f"{style['bad_endings']:12.1%}{style['repetition']:11.1%}{minutes:8.1f}"
    )


def main() -> None:
    flickr8k = Path(sys.argv[1])
    out = Path(sys.argv[2])

    training_photos = [example for example in read_examples(flickr8k) if example.split == "train"]
    photos = training_photos[FIRST_PHOTO:]
    out.mkdir(parents=True, exist_ok=True)

    print(f"{'':27} validation   test bad endings repetition minutes")
    for seed in SUBSET_SEEDS:
        for size in SUBSET_SIZES:
            data = out / f"{size.photos}x{size.captions_per_photo}-{seed}.json"
            write_subset(data, photos, size, seed)
            for name, settings in SETTINGS.items():
                run = out / f"{data.stem}-{name}"
                train(data, run, settings)
                print(format_result(run), flush=True)


if __name__ == "__main__":
    main()
