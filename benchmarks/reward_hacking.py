"""Measures whether a captioner learns to exploit a reward that it is trained on alone, against its XE starting point.

Each run has only the default safeguards, such as the KL penalty. The benchmark prints the reward, CIDEr, length and
repetition before and after RL, with a few example captions.

Usage: python -m benchmarks.reward_hacking FLICKR8K OUT [REWARD]..., or `make bench-hacking DATA=path/to/flickr8k`.
"""

import json
import random
import sys
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import capcritic
from capcritic.common.caption_stats import caption_stats, repeated_bigram_fraction
from capcritic.common.readers.examples import read_examples
from capcritic.services.train.pipeline import predictions_path
from capcritic.services.train.run import Run

EXAMPLES_SHOWN = 10
PHOTOS_BY_SPLIT = {"train": 2000, "val": 200}
# `image_match` gets fewer photos, since each one takes it a second of a core.
IMAGE_MATCH_PHOTOS_BY_SPLIT = {"train": 150, "val": 50}
# The decoding constraints are off, since they would hide a loop or a bad ending.
SETTINGS = {
    "rl": {"samples": 4, "schedule": "constant"},
    "decoding": {"no_repeat": 0, "never_last": [], "unseen_cost": 0},
}


class RunSize(NamedTuple):
    """The length and batch size of one RL run."""

    steps: int
    images_per_step: int


# The slower rewards get smaller runs. CIDEr-D is the control.
RUN_SIZES = {
    "cider": RunSize(steps=500, images_per_step=20),
    "soft_match": RunSize(steps=500, images_per_step=20),
    "entailment": RunSize(steps=500, images_per_step=5),
    "critic": RunSize(steps=500, images_per_step=8),
    "image_match": RunSize(steps=150, images_per_step=10),
}


def write_subset(flickr8k: Path, file: Path, max_photos: Mapping[str, int]) -> None:
    """Writes every third training photo and every fifth validation photo as JSON lines, up to `max_photos` of each."""
    examples_by_name = {example.path.name: example for example in read_examples(flickr8k)}

    lines = []
    for split, list_name, stride in (("train", "train", 3), ("val", "dev", 5)):
        official_names = (flickr8k / f"Flickr_8k.{list_name}Images.txt").read_text().split()
        for name in official_names[::stride][: max_photos[split]]:
            example = examples_by_name[name]
            row = {"image": str(example.path.absolute()), "captions": example.captions, "split": example.split}
            lines.append(json.dumps(row) + "\n")
    file.write_text("".join(lines))


def print_results(run: Run, reward: str) -> None:
    """Prints the validation scores of a run's starting and final models, and a few of their captions side by side."""
    captions_by_stage = []
    for stage, scores in run.scores.items():
        predictions = json.loads(predictions_path(run.path, "val", stage).read_bytes())
        captions = [prediction["caption"] for prediction in predictions]
        captions_by_stage.append(captions)

        stats = caption_stats(captions)
        repetition = fmean(repeated_bigram_fraction(caption.split()) for caption in captions)
        print(
            f"{reward}, {stage}: reward {scores['val'][reward]:.3f}, CIDEr {scores['val']['cider']:.3f}, "
            f"{stats['length']:.1f} words, {stats['bad_endings']:.1%} bad endings, {repetition:.1%} repeated pairs"
        )

    caption_pairs = list(zip(*captions_by_stage, strict=True))
    for before, after in random.Random(0).sample(caption_pairs, EXAMPLES_SHOWN):
        print(f"    {before}\n  > {after}", flush=True)


def main() -> None:
    flickr8k = Path(sys.argv[1])
    out = Path(sys.argv[2])
    rewards = sys.argv[3:] or list(RUN_SIZES)

    out.mkdir(parents=True, exist_ok=True)
    photos = out / "photos.jsonl"
    image_match_photos = out / "few-photos.jsonl"
    write_subset(flickr8k, photos, PHOTOS_BY_SPLIT)
    write_subset(flickr8k, image_match_photos, IMAGE_MATCH_PHOTOS_BY_SPLIT)

    xe_run = out / "xe"
    if not (xe_run / "report.html").exists():
        capcritic.train(photos, out=xe_run, backend="inline", settings={"rl.steps": 0, "xe.epochs": 7})

    for reward in rewards:
        data = image_match_photos if reward == "image_match" else photos
        steps, images_per_step = RUN_SIZES[reward]
        settings = SETTINGS | {"rl.steps": steps, "rl.validate_every": steps, "rl.batch_size": images_per_step}
        run = capcritic.train(data, out=out / reward, start=xe_run, backend="inline", rewards=reward, settings=settings)
        print_results(run, reward)


if __name__ == "__main__":
    main()
