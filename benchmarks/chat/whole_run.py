"""Measures the peak memory of `capcritic train` on SmolVLM, with RL steps of 16 captions of up to 200 tokens.

Usage: python -m benchmarks.chat.whole_run FLICKR8K
"""

import resource
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.chat.smolvlm import MODEL, PROMPT
from benchmarks.fine_tuning import write_photo_folder
from capcritic.common.readers.examples import read_examples
from capcritic.learner.training.run_log import RunLog

PHOTOS = 4
VALIDATION_PHOTOS = 2
SETTINGS = [
    f"model.prompt={PROMPT}",
    "decoding.max_length=200",
    "rl.steps=2",
    f"rl.batch_size={PHOTOS}",
    "rl.log_every=1",
]


def main() -> None:
    examples = read_examples(Path(sys.argv[1]))
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_photo_folder(folder / "train", examples[:PHOTOS], captions_per_photo=5)
        write_photo_folder(folder / "val", examples[PHOTOS : PHOTOS + VALIDATION_PHOTOS], captions_per_photo=5)

        command = [sys.executable, "-m", "capcritic", "train", "train", "--val=val", "--out=run", "--cache=cache"]
        command += [f"--model={MODEL}", "--skip-xe", "--rewards=inline", *(f"--set={setting}" for setting in SETTINGS)]
        subprocess.run(command, cwd=folder, check=True)
        steps = [record for record in RunLog(folder / "run").records("rl") if "step_seconds" in record]

    for step in steps:
        print(f"A step took {step['step_seconds']:.0f} s, and its captions have {step['length']:.0f} words on average.")
    peak_kib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(f"The run's peak resident memory was {peak_kib / 2**20:.2f} GiB.")


if __name__ == "__main__":
    main()
