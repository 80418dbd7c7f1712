"""Measures the time and peak memory of a whole `capcritic evaluate` process, against pycocoevalcap.

It also runs capcritic on 5 and 10 times as many images. It fails if the two programs' corpus scores differ.

Usage: python benchmarks/evaluate_speed.py [COCO_ANNOTATIONS]. Without an argument it reads COCO val2017 from
../shared/data, or generates text if that is absent.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path
from statistics import median
from typing import NamedTuple

from capcritic.common.readers import read_references

COCO = Path(__file__).resolve().parents[2] / "shared" / "data" / "coco" / "captions_val2017.json"
CAPCRITIC_COMMAND = [sys.executable, "-m", "capcritic", "evaluate", "--json"]
PEER_COMMAND = [sys.executable, str(Path(__file__).with_name("peer_evaluate.py"))]
SIZE_FACTORS = (1, 5, 10)
ROUNDS = 5
SCORE_TOLERANCE = 1e-4

# A child's peak memory includes its parent's at the fork. So this small program starts each command and measures it.
MEASURING_PROGRAM = """
import resource, subprocess, sys, time

start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
seconds = time.perf_counter() - start
peak_kib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(seconds, peak_kib, file=sys.stderr)
"""

Corpus = list[list[str]]
"""The references of each image."""


class Measurement(NamedTuple):
    """The cost and the corpus scores of one evaluation process."""

    seconds: float
    peak_mib: float
    scores: dict[str, float]


def load_corpus(path: Path | None, rng: random.Random) -> tuple[str, Corpus]:
    """Returns a corpus's name and references. Without a path it is COCO, or generated text if COCO is absent."""
    if path is None:
        if not COCO.exists():
            return "generated text", generate_corpus(rng)
        path = COCO
    return path.name, [row.captions for row in read_references(path)]


def generate_corpus(rng: random.Random) -> Corpus:
    """Returns five references for each of 5,000 images, in made-up words whose frequencies follow Zipf's law."""
    words = ["".join(rng.choices("abcdefghijklmnop", k=rng.randint(5, 8))) for _ in range(8000)]
    cumulative_weights = list(accumulate(1 / (rank + 1) ** 1.2 for rank in range(len(words))))

    def generate_sentence() -> str:
        length = rng.randint(6, 16)
        return " ".join(rng.choices(words, cum_weights=cumulative_weights, k=length)) + "."

    corpus = []
    for _ in range(5000):
        corpus.append([generate_sentence() for _ in range(5)])
    return corpus


def splice(caption: str, corpus: Corpus, rng: random.Random) -> str:
    """Returns the first half of a caption, joined to the second half of a random reference from the corpus."""
    words = caption.split()
    other_words = rng.choice(rng.choice(corpus)).split()
    return " ".join(words[: len(words) // 2] + other_words[len(other_words) // 2 :])


def write_inputs(corpus: Corpus, size_factor: int, folder: Path, rng: random.Random) -> list[str]:
    """Writes predictions and references in COCO's format for `size_factor` copies of a corpus, and returns their paths.

    An image's prediction is its first reference, spliced with another caption. The references of every copy after the
    first are spliced too, so that a larger corpus has new n-grams.
    """
    references_by_image = list(corpus)
    for references in corpus * (size_factor - 1):
        references_by_image.append([splice(reference, corpus, rng) for reference in references])

    predictions = []
    images = []
    annotations: list[dict[str, object]] = []
    for image_id, references in enumerate(references_by_image):
        predictions.append({"image_id": image_id, "caption": splice(references[0], corpus, rng)})
        images.append({"id": image_id, "file_name": f"{image_id:012d}.jpg"})
        for reference in references:
            annotations.append({"image_id": image_id, "id": len(annotations), "caption": reference})

    predictions_file = folder / f"predictions-{size_factor}.json"
    references_file = folder / f"references-{size_factor}.json"
    predictions_file.write_text(json.dumps(predictions))
    references_file.write_text(json.dumps({"images": images, "annotations": annotations}))
    return [str(predictions_file), str(references_file)]


def measure_process(command: list[str], environment: Mapping[str, str]) -> Measurement:
    """Runs a command that prints its scores as JSON, and measures it. Exits if the command fails."""
    wrapped_command = [sys.executable, "-c", MEASURING_PROGRAM, *command]
    process = subprocess.run(wrapped_command, env=environment, capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)

    seconds, peak_kib = process.stderr.split()[-2:]
    scores = json.loads(process.stdout)["scores"]
    return Measurement(seconds=float(seconds), peak_mib=float(peak_kib) / 1024, scores=scores)


def measure_all(corpus: Corpus, folder: Path, rng: random.Random) -> dict[str, list[Measurement]]:
    """Returns the measurements for each row of the table. The input files and compiled kernels go into `folder`."""
    inputs = {size_factor: write_inputs(corpus, size_factor, folder, rng) for size_factor in SIZE_FACTORS}
    commands = {"pycocoevalcap": PEER_COMMAND + inputs[1]}
    for size_factor, files in inputs.items():
        commands[f"capcritic, size x{size_factor}"] = CAPCRITIC_COMMAND + files

    # The kernel cache starts empty, so the first run includes compiling the kernels.
    environment = os.environ | {"NUMBA_CACHE_DIR": str(folder)}
    measurements = {"capcritic, first run": [measure_process(CAPCRITIC_COMMAND + inputs[1], environment)]}

    # The commands take turns, so that a change in the machine's speed affects them all.
    for _ in range(ROUNDS):
        for title, command in commands.items():
            measurements.setdefault(title, []).append(measure_process(command, environment))
    return measurements


def print_costs(measurements: Mapping[str, list[Measurement]]) -> None:
    """Prints each row's median time and peak memory, and capcritic's speed-up over the peer."""
    print(f"{'':22}{'seconds':>8}{'peak MiB':>10}")
    seconds = {}
    for title, runs in measurements.items():
        seconds[title] = median(run.seconds for run in runs)
        peak_mib = median(run.peak_mib for run in runs)
        print(f"{title:22}{seconds[title]:8.2f}{peak_mib:10.0f}")

    speed_up = seconds["pycocoevalcap"] / seconds["capcritic, size x1"]
    print(f"\ncapcritic is {speed_up:.1f} times as fast.")


def main() -> int:
    rng = random.Random(0)
    path = Path(sys.argv[1]) if len(sys.argv) > 1 else None
    corpus_name, corpus = load_corpus(path, rng)
    with tempfile.TemporaryDirectory() as folder:
        measurements = measure_all(corpus, Path(folder), rng)

    print(f"{corpus_name}: {len(corpus):,} images at size x1; whole processes, the median of {ROUNDS}\n")
    print_costs(measurements)

    capcritic_scores = measurements["capcritic, size x1"][0].scores
    peer_scores = measurements["pycocoevalcap"][0].scores
    largest_difference = max(abs(capcritic_scores[metric] - peer_scores[metric]) for metric in peer_scores)
    print(f"Largest difference in a corpus score: {largest_difference:.1e}")
    return 0 if largest_difference <= SCORE_TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
