"""SmolVLM on 300 photos with one caption each, and on the same photos with none.

Usage: python -m benchmarks.fine_tuning FLICKR8K OUT [RUN...]. It goes on from where it was stopped.
"""

import csv
import json
import random
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import capcritic
from capcritic.common.dataset import Example
from capcritic.common.readers.examples import read_examples
from capcritic.learner.saved_model import find_model
from capcritic.services.train.pipeline import predictions_path
from capcritic.services.train.run_folder import RunFolder

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# By folder: the official split that its photos are drawn from, how many, and with how many captions each.
PARTS = {"photos": ("train", 300, 1), "tuning": ("val", 100, 5), "others": ("test", 200, 5)}
BARE_STEPS = 40


def write_data(flickr8k: Path, out: Path) -> None:
    examples = read_examples(flickr8k)
    for name, (split, count, captions) in PARTS.items():
        drawn = random.Random(0).sample([each for each in examples if each.split == split], count)
        write_folder(out / name, drawn, captions)
        write_folder(out / f"bare-{name}", drawn, 0)


def write_folder(folder: Path, examples: Sequence[Example], captions: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for example in examples:
        shutil.copy(example.path, folder)
    if captions:
        with (folder / "captions.csv").open("w", newline="") as file:
            rows = ((each.path.name, text) for each in examples for text in each.captions[:captions])
            csv.writer(file).writerows([("image", "caption"), *rows])


def arguments_of(name: str) -> list[str]:
    if name == "bare":
        return ["bare-photos/", "--test", "bare-others/", "--model", MODEL, f"--set=rl.steps={BARE_STEPS}"]
    more = {"smolvlm": ["--model", MODEL], "scratch": []}.get(name)
    if more is None:  # The control has RL's steps, batch, learning rate and validations, with the XE term alone.
        more = ["--from", "runs/smolvlm/models/xe", "--set=rl.rl_weight=0", "--set=rl.xe_weight=1"]
    return ["photos/", "--test", "others/", *more]


def table(systems: Mapping[str, Path], references: Path, metrics: str) -> None:
    """The last system against each of the others."""
    *others, last = systems
    for name in others:
        for key, each in capcritic.compare(systems[name], systems[last], references, metrics=metrics).scores.items():
            low, high = each.interval
            print(
                f"{key:20} {name} {each.a:.3f}, {last} {each.b:.3f}: {each.difference:+.3f} ({low:+.3f}, {high:+.3f})"
            )
    captions = [[row["caption"] for row in json.loads(path.read_bytes())] for path in systems.values()]
    for row in random.Random(0).sample(range(len(captions[0])), 10):
        print("|", " | ".join(own[row] for own in captions), "|")


def main() -> None:
    flickr8k, out = map(Path, sys.argv[1:3])
    write_data(flickr8k, out)
    for name in sys.argv[3:] or ("smolvlm", "control", "scratch", "bare"):
        command = [sys.executable, "-m", "capcritic", "train", *arguments_of(name), "--out", f"runs/{name}"]
        subprocess.run(command, cwd=out, check=True)

    def finished(*names: str) -> bool:
        return all(RunFolder(out / "runs" / name).is_finished for name in names)

    def written(name: str, stage: str) -> Path:
        return predictions_path(out / "runs" / name, "test", stage)

    if finished("smolvlm", "control", "scratch"):
        systems = {"from scratch": written("scratch", find_model(out / "runs" / "scratch").name)}
        systems |= {"as it came": written("smolvlm", "start"), "XE": written("smolvlm", "xe")}
        systems |= {"more XE": written("control", "rl"), "RL": written("smolvlm", "rl")}
        table(systems, out / "others", "cider,bleu_4,soft_match")
    if finished("bare"):
        table({"as it came": written("bare", "start"), "RL": written("bare", "rl")}, out / "others", "cider,critic")


if __name__ == "__main__":
    main()
