"""Measures what fine-tuning SmolVLM on 300 photos gains, against the zero-shot model and a captioner from scratch.

There are four runs:

- `smolvlm` trains with XE and then RL, on one caption for each photo.
- `control` starts from that run's XE model, and takes more XE steps in place of the RL steps.
- `scratch` trains our own captioner on the same data.
- `bare` trains with RL on photos without captions, on the default reward for those.

Usage: python -m benchmarks.fine_tuning FLICKR8K OUT [RUN...], or `make bench-fine-tuning DATA=path/to/flickr8k`. A run
that was stopped resumes.
"""

import csv
import json
import random
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import capcritic
from capcritic.common.dataset import Example
from capcritic.common.readers.examples import read_examples
from capcritic.learner.saved_model import find_model
from capcritic.services.train.pipeline import predictions_path
from capcritic.services.train.run_folder import RunFolder

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
RUNS = ("smolvlm", "control", "scratch", "bare")
BARE_RUN_STEPS = 30
EXAMPLES_SHOWN = 10


class Subset(NamedTuple):
    """A random sample of one of Flickr8k's official splits."""

    split: str
    photos: int
    captions_per_photo: int


# The keys are folder names. No run reads `tuning`, which is for choosing settings without looking at the test photos.
SUBSETS = {
    "photos": Subset("train", photos=300, captions_per_photo=1),
    "tuning": Subset("val", photos=100, captions_per_photo=5),
    "others": Subset("test", photos=200, captions_per_photo=5),
    # fact_check is slow on a CPU, so the run without captions has fewer photos.
    "few": Subset("train", photos=130, captions_per_photo=1),
    "few-others": Subset("test", photos=100, captions_per_photo=5),
}


def write_subsets(flickr8k: Path, out: Path) -> None:
    """Writes each subset into one folder with captions, and into a `bare-` folder without them."""
    examples = read_examples(flickr8k)
    for name, subset in SUBSETS.items():
        in_split = [example for example in examples if example.split == subset.split]
        drawn = random.Random(0).sample(in_split, subset.photos)
        write_photo_folder(out / name, drawn, captions_per_photo=subset.captions_per_photo)
        write_photo_folder(out / f"bare-{name}", drawn, captions_per_photo=0)


def write_photo_folder(folder: Path, examples: Sequence[Example], captions_per_photo: int) -> None:
    """Copies the examples' photos into a folder, and adds a captions.csv unless `captions_per_photo` is 0."""
    folder.mkdir(parents=True, exist_ok=True)
    for example in examples:
        shutil.copy(example.path, folder)
    if captions_per_photo == 0:
        return

    with (folder / "captions.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(("image", "caption"))
        for example in examples:
            for caption in example.captions[:captions_per_photo]:
                writer.writerow((example.path.name, caption))


def train_arguments(run_name: str) -> list[str]:
    """Returns the arguments of `capcritic train` for one of `RUNS`, with paths relative to the output folder."""
    if run_name == "bare":
        settings = [f"--set=rl.steps={BARE_RUN_STEPS}", "--set=decoding.beam=1"]
        return ["bare-few/", "--test", "bare-few-others/", "--model", MODEL, *settings]

    data = ["photos/", "--test", "others/"]
    if run_name == "smolvlm":
        return [*data, "--model", MODEL]
    if run_name == "scratch":
        return data
    # The control has the RL stage's steps, batch size, learning rate and validations, but only the XE term in its loss.
    return [*data, "--from", "runs/smolvlm/models/xe", "--set=rl.rl_weight=0", "--set=rl.xe_weight=1"]


def print_gains(systems: Mapping[str, Path], references: Path, metrics: str) -> None:
    """Prints the last system's gain over each of the others. `systems` maps a name to a file of predictions."""
    *baselines, last = systems
    for baseline in baselines:
        comparison = capcritic.compare(systems[baseline], systems[last], references, metrics=metrics)
        for metric, gain in comparison.scores.items():
            low, high = gain.interval
            scores = f"{baseline} {gain.a:.3f}, {last} {gain.b:.3f}"
            print(f"{metric:20} {scores}: {gain.difference:+.3f} ({low:+.3f}, {high:+.3f})")


def print_examples(systems: Mapping[str, Path]) -> None:
    """Prints every system's caption for a few random photos, as rows of a Markdown table."""
    captions_by_system = []
    for path in systems.values():
        predictions = json.loads(path.read_bytes())
        captions_by_system.append([prediction["caption"] for prediction in predictions])

    photo_count = len(captions_by_system[0])
    for photo in random.Random(0).sample(range(photo_count), EXAMPLES_SHOWN):
        cells = [captions[photo] for captions in captions_by_system]
        print("|", " | ".join(cells), "|")


def print_results(out: Path) -> None:
    """Prints each comparison whose runs have all finished."""
    runs = out / "runs"
    references = out / "others"

    if all(RunFolder(runs / name).is_finished for name in ("smolvlm", "control", "scratch")):
        best_scratch_stage = find_model(runs / "scratch").name
        systems = {
            "from scratch": predictions_path(runs / "scratch", "test", best_scratch_stage),
            "zero-shot": predictions_path(runs / "smolvlm", "test", "start"),
            "XE": predictions_path(runs / "smolvlm", "test", "xe"),
            "more XE": predictions_path(runs / "control", "test", "rl"),
            "RL": predictions_path(runs / "smolvlm", "test", "rl"),
        }
        print_gains(systems, references, metrics="cider,bleu_4,soft_match")
        print_examples(systems)

    if RunFolder(runs / "bare").is_finished:
        systems = {
            "zero-shot": predictions_path(runs / "bare", "test", "start"),
            "RL": predictions_path(runs / "bare", "test", "rl"),
        }
        print_gains(systems, out / "few-others", metrics="cider,critic")
        print_examples(systems)


def main() -> None:
    flickr8k = Path(sys.argv[1])
    out = Path(sys.argv[2])
    run_names = sys.argv[3:] or RUNS

    write_subsets(flickr8k, out)
    for name in run_names:
        command = [sys.executable, "-m", "capcritic", "train", *train_arguments(name), "--out", f"runs/{name}"]
        subprocess.run(command, cwd=out, check=True)
    print_results(out)


if __name__ == "__main__":
    main()
