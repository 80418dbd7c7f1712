"""The whole `capcritic evaluate` process against pycocoevalcap's, and how its time and memory grow.

Usage: evaluate_speed.py [COCO_ANNOTATIONS]. Without it: val2017 from ../shared/data, or failing that, generated text.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from itertools import accumulate
from pathlib import Path
from statistics import median
from typing import NamedTuple

from capcritic.common.readers import read_references

COCO = Path(__file__).resolve().parents[2] / "shared" / "data" / "coco" / "captions_val2017.json"
OURS = [sys.executable, "-m", "capcritic", "evaluate", "--json"]
PEER = [sys.executable, str(Path(__file__).with_name("peer_evaluate.py"))]
ROUNDS, TOLERANCE = 5, 1e-4


class Run(NamedTuple):
    seconds: float
    peak_mib: float
    scores: dict[str, float]


def load_corpus(rng: random.Random) -> tuple[str, list[list[str]]]:
    path = Path(sys.argv[1]) if len(sys.argv) > 1 else COCO
    if len(sys.argv) > 1 or path.exists():
        return path.name, [row.captions for row in read_references(path)]
    words = ["".join(rng.choices("abcdefghijklmnop", k=rng.randint(5, 8))) for _ in range(8000)]
    zipf = list(accumulate(1 / (rank + 1) ** 1.2 for rank in range(len(words))))
    sentences = (" ".join(rng.choices(words, cum_weights=zipf, k=rng.randint(6, 16))) + "." for _ in range(25_000))
    return "generated text", [list(five) for five in zip(*[sentences] * 5, strict=True)]


def write_files(corpus: list[list[str]], copies: int, folder: Path, rng: random.Random) -> list[str]:
    """Each image keeps its references. Its prediction joins half of one of them to half of another image's caption.

    Further copies of an image have their references joined in that way too, so a larger corpus has new n-grams.
    """

    def spliced(caption: str) -> str:
        head, tail = caption.split(), rng.choice(rng.choice(corpus)).split()
        return " ".join(head[: len(head) // 2] + tail[len(tail) // 2 :])

    images = corpus + [[*map(spliced, captions)] for captions in corpus * (copies - 1)]
    pairs = [(number, caption) for number, captions in enumerate(images) for caption in captions]
    documents = {
        "predictions": [{"image_id": n, "caption": spliced(captions[0])} for n, captions in enumerate(images)],
        "references": {
            "images": [{"id": number, "file_name": f"{number:012d}.jpg"} for number in range(len(images))],
            "annotations": [{"image_id": image, "id": n, "caption": text} for n, (image, text) in enumerate(pairs)],
        },
    }
    for name, document in documents.items():
        (folder / f"{name}-{copies}.json").write_text(json.dumps(document))
    return [str(folder / f"{name}-{copies}.json") for name in documents]


def run(command: list[str], environment: dict[str, str]) -> Run:
    # A child's peak memory counts its parent's at the fork, so a small process in between starts and measures it.
    measure = (
        "import resource, subprocess, sys, time; start = time.perf_counter(); subprocess.run(sys.argv[1:], check=True);"
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)"
    )
    done = subprocess.run([sys.executable, "-c", measure, *command], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    seconds, peak_kib = map(float, done.stderr.split()[-2:])
    return Run(seconds, peak_kib / 1024, json.loads(done.stdout)["scores"])


def main() -> int:
    rng = random.Random(0)
    name, corpus = load_corpus(rng)
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"NUMBA_CACHE_DIR": folder}
        files = {copies: write_files(corpus, copies, Path(folder), rng) for copies in (1, 5, 10)}
        commands = {"pycocoevalcap": (PEER, 1)} | {f"capcritic, size x{copies}": (OURS, copies) for copies in files}
        runs = {"capcritic, first run": [run(OURS + files[1], environment)]}
        for _ in range(ROUNDS):  # They take turns, so that a change in the machine's speed reaches them all.
            for title, (command, copies) in commands.items():
                runs.setdefault(title, []).append(run(command + files[copies], environment))

    seconds = {title: median(each.seconds for each in taken) for title, taken in runs.items()}
    print(f"{name}: {len(corpus):,} images at size x1; whole processes, the median of {ROUNDS}\n")
    print(f"{'':22}{'seconds':>8}{'peak MiB':>10}")
    for title, taken in runs.items():
        print(f"{title:22}{seconds[title]:8.2f}{median(each.peak_mib for each in taken):10.0f}")
    ours, theirs = runs["capcritic, size x1"][0].scores, runs["pycocoevalcap"][0].scores
    gap = max(abs(ours[key] - theirs[key]) for key in theirs)
    print(f"\ncapcritic is {seconds['pycocoevalcap'] / seconds['capcritic, size x1']:.1f} times as fast.")
    print(f"Largest difference in a corpus score: {gap:.1e}")
    return 0 if gap <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
