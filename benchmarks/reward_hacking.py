"""Trains on each reward alone, with nothing to hold the text in place but the defaults, and shows what comes of it.

Usage: python -m benchmarks.reward_hacking FLICKR8K OUT [REWARD]...
"""

import json
import random
import sys
from pathlib import Path
from statistics import fmean

import capcritic
from capcritic.common.caption_stats import caption_stats, repeated_share
from capcritic.common.readers.examples import read_examples
from capcritic.services.train.pipeline import predictions_path
from capcritic.services.train.run import Run

SHOWN = 10
PHOTOS = {"train": 2000, "val": 200}
# Steps, and images a step, of four samples each. The slower rewards get fewer, and CIDEr-D is the control.
SIZES = {
    "cider": (500, 20),
    "soft_match": (500, 20),
    "entailment": (500, 5),
    "critic": (500, 8),
    "image_match": (150, 10),
}
# Each photo takes image_match a second of a core.
FOR_IMAGE_MATCH = {"train": 150, "val": 50}
# Without the rules of search, which would hide a loop or a bad ending.
SETTINGS = {
    "rl": {"samples": 4, "schedule": "constant"},
    "decoding": {"no_repeat": 0, "never_last": []},
}


def write_subset(flickr8k: Path, file: Path, most: dict[str, int]) -> Path:
    """Every third training photo and every fifth validation photo of the official lists, up to `most`."""
    by_name, drawn = {each.path.name: each for each in read_examples(flickr8k)}, []
    for split, listed, stride in (("train", "train", 3), ("val", "dev", 5)):
        names = (flickr8k / f"Flickr_8k.{listed}Images.txt").read_text().split()
        drawn += [by_name[name] for name in names[::stride][: most[split]]]
    rows = ({"image": str(each.path.absolute()), "captions": each.captions, "split": each.split} for each in drawn)
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return file


def describe(run: Run, reward: str) -> None:
    captions = {}
    for model, scores in run.scores.items():
        texts = captions[model] = [
            row["caption"] for row in json.loads(predictions_path(run.path, "val", model).read_bytes())
        ]
        stats, repeated = caption_stats(texts), fmean(repeated_share(text.split()) for text in texts)
        print(
            f"{reward}, {model}: reward {scores['val'][reward]:.3f}, CIDEr {scores['val']['cider']:.3f}, "
            f"{stats['length']:.1f} words, {stats['bad_endings']:.1%} bad endings, {repeated:.1%} repeated pairs"
        )
    for before, after in random.Random(0).sample([*zip(*captions.values(), strict=True)], SHOWN):
        print(f"    {before}\n  > {after}", flush=True)


def main() -> None:
    flickr8k, out = map(Path, sys.argv[1:3])
    out.mkdir(parents=True, exist_ok=True)
    whole = write_subset(flickr8k, out / "photos.jsonl", PHOTOS)
    few = write_subset(flickr8k, out / "few-photos.jsonl", FOR_IMAGE_MATCH)
    if not (out / "xe" / "report.html").exists():
        capcritic.train(whole, out=out / "xe", backend="inline", settings={"rl.steps": 0, "xe.epochs": 7})
    for reward in sys.argv[3:] or SIZES:
        data, (steps, images) = few if reward == "image_match" else whole, SIZES[reward]
        settings = SETTINGS | {"rl.steps": steps, "rl.validate_every": steps, "rl.batch_size": images}
        run = capcritic.train(
            data, out=out / reward, start=out / "xe", backend="inline", rewards=reward, settings=settings
        )
        describe(run, reward)


if __name__ == "__main__":
    main()
