"""Compares our METEOR with pycocoevalcap's jar, in scores and in speed. Each runs as a whole process, from raw text.

Usage: python -m benchmarks.meteor_speed FOLDER, where FOLDER has references.json and a JSON file for each system.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from capcritic.reward_server.evaluation.evaluator import Evaluator

PYCOCOEVALCAP_SCRIPT = """
import json, sys
from pycocoevalcap.meteor.meteor import Meteor
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

def tokenize(captions_by_id):
    records = {}
    for image_id, captions in captions_by_id.items():
        records[image_id] = [{"caption": caption} for caption in captions]
    return PTBTokenizer().tokenize(records)

predictions = json.load(open(sys.argv[1]))
references = json.load(open(sys.argv[2]))
gts = tokenize(references)
res = tokenize({image_id: [caption] for image_id, caption in predictions.items()})
print(json.dumps(Meteor().compute_score(gts, res)))
"""


@dataclass(frozen=True)
class MeteorRun:
    """The scores that one implementation gave one system, and how long its process took."""

    corpus_score: float
    image_scores: list[float]
    seconds: float


def run_timed(command: list[str], **environment: str) -> tuple[float, str]:
    """Runs a command, and returns its wall time in seconds and its standard output."""
    start = time.perf_counter()
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True)
    return time.perf_counter() - start, process.stdout


def write_inputs(system: Path, references: Path, folder: Path) -> list[str]:
    """Writes a system's predictions and their references as dicts by image id, and returns the two files' paths."""
    (pairs,) = Evaluator.from_metrics("bleu", {}).pair([system], references)
    predictions_file = folder / "predictions.json"
    predictions_file.write_text(json.dumps({pair.image_id: pair.candidate for pair in pairs}))
    references_file = folder / "references.json"
    references_file.write_text(json.dumps({pair.image_id: pair.references.captions for pair in pairs}))
    return [str(predictions_file), str(references_file)]


def run_capcritic(inputs: list[str], folder: Path) -> MeteorRun:
    """Runs `capcritic evaluate` with an empty PATH, which shows that it needs no Java."""
    command = [sys.executable, "-m", "capcritic", "evaluate", *inputs, "--metrics=meteor", "--json"]

    # The first run's time does not count, since it may have to build the paraphrase index.
    per_image_file = folder / "scores.json"
    run_timed([*command, f"--per-image={per_image_file}"], PATH="")
    image_scores = [row["METEOR"] for row in json.loads(per_image_file.read_bytes())]

    seconds, output = run_timed(command, PATH="")
    return MeteorRun(json.loads(output)["scores"]["METEOR"], image_scores, seconds)


def run_pycocoevalcap(inputs: list[str]) -> MeteorRun:
    """Runs pycocoevalcap's tokenizer and its METEOR jar."""
    seconds, output = run_timed([sys.executable, "-c", PYCOCOEVALCAP_SCRIPT, *inputs])
    corpus_score, image_scores = json.loads(output)
    return MeteorRun(corpus_score, image_scores, seconds)


def format_row(system: str, capcritic_run: MeteorRun, jar_run: MeteorRun) -> str:
    """Returns one system's row of the Markdown table."""
    image_gaps = np.abs(np.subtract(capcritic_run.image_scores, jar_run.image_scores))
    cells = [
        system,
        f"{capcritic_run.corpus_score:.4f}",
        f"{abs(capcritic_run.corpus_score - jar_run.corpus_score):.0e}",
        f"{np.mean(image_gaps <= 1e-6):.2%}",
        f"{capcritic_run.seconds:.1f}",
        f"{jar_run.seconds:.1f}",
        f"{jar_run.seconds / capcritic_run.seconds:.1f}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    folder = Path(sys.argv[1])
    references = folder / "references.json"
    systems = sorted(path for path in folder.glob("*.json") if path != references)

    print("| system | METEOR | its gap from the jar's | captions within 1e-6 | seconds | the jar's | ratio |")
    for system in systems:
        with tempfile.TemporaryDirectory() as scratch:
            inputs = write_inputs(system, references, Path(scratch))
            capcritic_run = run_capcritic(inputs, Path(scratch))
            jar_run = run_pycocoevalcap(inputs)
        print(format_row(system.stem, capcritic_run, jar_run), flush=True)


if __name__ == "__main__":
    main()
