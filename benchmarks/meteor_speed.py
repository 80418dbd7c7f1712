"""METEOR against pycocoevalcap's jar, as whole processes from raw text. Ours has no java on its path.

Usage: python -m benchmarks.meteor_speed FOLDER, which has references.json and a file for each system.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from capcritic.reward_server.evaluation.evaluator import Evaluator

PEER = """
import json, sys
from pycocoevalcap.meteor.meteor import Meteor
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer
res, gts = (json.load(open(path)) for path in sys.argv[1:3])
res = {key: [text] for key, text in res.items()}
gts, res = (PTBTokenizer().tokenize({k: [{"caption": t} for t in v] for k, v in each.items()}) for each in (gts, res))
print(json.dumps(Meteor().compute_score(gts, res)))
"""


def timed(command: list[str], **environment: str) -> tuple[float, str]:
    started = time.perf_counter()
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True)
    return time.perf_counter() - started, done.stdout


def main() -> None:
    folder = Path(sys.argv[1])
    print("| system | METEOR | its gap from the jar's | captions within 1e-6 | seconds | the jar's | ratio |")
    for system in sorted(set(folder.glob("*.json")) - {folder / "references.json"}):
        (pairs,) = Evaluator.of("bleu", {}).pair([system], folder / "references.json")
        with tempfile.TemporaryDirectory() as scratch:
            files = [Path(scratch, name) for name in ("predictions.json", "references.json", "scores.json")]
            files[0].write_text(json.dumps({pair.image_id: pair.candidate for pair in pairs}))
            files[1].write_text(json.dumps({pair.image_id: pair.references.captions for pair in pairs}))
            inputs = [*map(str, files[:2])]
            ours = [sys.executable, "-m", "capcritic", "evaluate", *inputs, "--metrics=meteor", "--json"]
            timed([*ours, f"--per-image={files[2]}"], PATH="")  # This one may have to build the index.
            (seconds, printed), (theirs, answer) = timed(ours, PATH=""), timed([sys.executable, "-c", PEER, *inputs])
            by_image = [row["METEOR"] for row in json.loads(files[2].read_bytes())]
        score, (expected, expected_by_image) = json.loads(printed)["scores"]["METEOR"], json.loads(answer)
        close = np.mean(np.abs(np.subtract(by_image, expected_by_image)) <= 1e-6)
        cells = (f"{score:.4f}", f"{abs(score - expected):.0e}", f"{close:.2%}", f"{seconds:.1f}", f"{theirs:.1f}")
        print(f"| {system.stem} | {' | '.join(cells)} | {theirs / seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
