"""Spoils 50 of the captions of 500 Flickr8k test photos, and counts how many of those `audit` puts among its worst 60.

Usage: python -m benchmarks.captioning.audit FLICKR8K OUT
"""

import csv
import json
import random
import subprocess
import sys
from collections import Counter
from itertools import cycle
from pathlib import Path

from capcritic.common.readers.examples import read_examples

PHOTO_COUNT = 500
SPOILED_COUNT = 50
WORST_COUNT = 60
# These are model-written. Each is false of nearly any of Flickr8k's photos.
INVENTED_CLAUSES = (
    "while a cat sleeps on a chair",
    "while a red bus drives past",
    "while a woman holds an umbrella",
    "while two horses graze nearby",
    "while a boy flies a kite",
    "while an old man reads a newspaper",
    "while a plane flies overhead",
    "while a girl eats an apple",
)


def spoil(kind: str, caption: str, other_caption: str, rng: random.Random) -> str:
    words = caption.removesuffix(".").split()
    if kind == "another photo's":
        return other_caption
    if kind == "an invented clause":
        return f"{' '.join(words)} , {rng.choice(INVENTED_CLAUSES)} ."
    if kind == "cut off":
        return " ".join(words[: rng.randrange(min(3, len(words) - 1), len(words))])
    return " ".join(words + words[-rng.randrange(2, 5) :] * rng.randrange(3, 7))


def main() -> None:
    flickr8k = Path(sys.argv[1]).absolute()
    out = Path(sys.argv[2])
    rng = random.Random(0)
    examples = [example for example in read_examples(flickr8k) if example.split == "test"]
    rng.shuffle(examples)
    audited = examples[:PHOTO_COUNT]
    captions = {example.path: rng.choice(example.captions) for example in audited}

    kinds = cycle(["another photo's", "an invented clause", "cut off", "looping"])
    kind_by_name = {}
    for example, other, kind in zip(audited[:SPOILED_COUNT], examples[PHOTO_COUNT:], kinds, strict=False):
        captions[example.path] = spoil(kind, captions[example.path], other.captions[0], rng)
        kind_by_name[example.path.name] = kind

    out.mkdir(parents=True, exist_ok=True)
    lines = [json.dumps({"image": str(path), "caption": caption}) for path, caption in sorted(captions.items())]
    (out / "spoiled.jsonl").write_text("\n".join(lines))
    command = [sys.executable, "-m", "capcritic", "audit", "spoiled.jsonl", "--set=fact_check.precision=int8"]
    subprocess.run(command, cwd=out, check=True)

    with (out / "audit" / "captions.csv").open(newline="") as file:
        worst_names = [Path(row["image"]).name for row in csv.DictReader(file)][:WORST_COUNT]
    found = Counter(kind_by_name[name] for name in worst_names if name in kind_by_name)
    for kind, count in Counter(kind_by_name.values()).items():
        print(f"{kind:20}{found[kind]:3} of {count}")
    print(f"The worst {WORST_COUNT} hold {found.total()} of the {SPOILED_COUNT}.")


if __name__ == "__main__":
    main()
