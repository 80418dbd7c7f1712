"""Compares credit by clause with credit by caption, on drawn scenes whose objects are known exactly.

One XE model is trained, and then RL on `chair` from it, with each credit and several seeds. A stopped run resumes.

Usage: python -m benchmarks.long_scenes OUT [--tuning] [--credit CREDIT] [--set KEY=VALUE], or `make bench-scenes`.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, harmonic_mean

import capcritic
from capcritic.reward_server.rewards.chair.objects import ObjectNames
from capcritic.services.train.long_scenes import CAPTIONS_FILE, SYNONYMS_FILE, write_long_scenes

RECIPE = "scenes"
SCENES = 3000
# A run's own splits are too small to tell the credits apart, so further scenes are drawn for that.
TUNING_SCENES = slice(SCENES, SCENES + 2000)
TEST_SCENES = slice(SCENES + 2000, SCENES + 4000)
SEEDS = (0, 1, 2)
CREDITS = ("caption", "clause")


def count_objects(scenes: Path, model: Path, held_out: slice) -> dict[str, float]:
    """Captions some scenes, and returns the invented objects, the precision, the recall and the length."""
    names = ObjectNames(scenes / SYNONYMS_FILE)
    rows = [json.loads(line) for line in (scenes / CAPTIONS_FILE).read_text().splitlines()[held_out]]
    captions = capcritic.load_captioner(model).caption([scenes / row["image"] for row in rows])

    mention_count = 0
    invented_count = 0
    recalled_count = 0
    for row, caption in zip(rows, captions, strict=True):
        mentioned = [mention.object_class for mention in names.find_mentions(caption)]
        mention_count += len(mentioned)
        invented_count += sum(name not in row["objects"] for name in mentioned)
        recalled_count += len(set(mentioned).intersection(row["objects"]))
    object_count = sum(len(row["objects"]) for row in rows)

    precision = 100 * (1 - invented_count / mention_count)
    recall = 100 * recalled_count / object_count
    return {
        "invented in 100 captions": 100 * invented_count / len(captions),
        "precision": precision,
        "recall": recall,
        "harmonic mean": harmonic_mean([precision, recall]),
        "words": fmean(len(caption.split()) for caption in captions),
    }


def train_rl(out: Path, credit: str, seed: int, overrides: Sequence[str]) -> Path:
    settings = [f"rl.credit={credit}", f"seed={seed}", *overrides]
    run = out / "-".join(settings)
    capcritic.train(
        out / "scenes" / CAPTIONS_FILE,
        out=run,
        recipe=RECIPE,
        start=out / "xe",
        backend="inline",
        overrides=[f"chair.synonyms={out / 'scenes' / SYNONYMS_FILE}", *settings],
    )
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--tuning", action="store_true", help="Train one seed, and measure on the tuning scenes.")
    parser.add_argument("--credit", choices=CREDITS, help="Train with only this credit.")
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    arguments = parser.parse_args()
    out = arguments.out
    held_out = TUNING_SCENES if arguments.tuning else TEST_SCENES

    scenes = out / "scenes"
    if not scenes.exists():
        write_long_scenes(scenes, SCENES)
        write_long_scenes(out / "more-scenes", TEST_SCENES.stop)
    xe_only = ["rl.steps=0", "rl.rewards={cider=1}"]
    capcritic.train(scenes / CAPTIONS_FILE, out=out / "xe", recipe=RECIPE, backend="inline", overrides=xe_only)

    models = {"XE": out / "xe" / "models" / "xe"}
    for credit in [arguments.credit] if arguments.credit else CREDITS:
        for seed in SEEDS[:1] if arguments.tuning else SEEDS:
            run = train_rl(out, credit, seed, arguments.overrides)
            models[f"{credit}, seed {seed}"] = run / "models" / "rl"

    for title, model in models.items():
        counts = count_objects(out / "more-scenes", model, held_out)
        figures = ", ".join(f"{name} {value:.1f}" for name, value in counts.items())
        print(f"{title:16} {figures}")


if __name__ == "__main__":
    main()
