"""Tests whether the best of 8 samples by `fact_check` beats a run's greedy caption, by withheld references.

Usage: python -m benchmarks.captioning.best_of RUN FLICKR8K OUT [COUNT]. It resumes if it is stopped.
"""

import subprocess
import sys
from pathlib import Path

from benchmarks.fine_tuning import print_gains

PHOTO_COUNT = 200


def main() -> None:
    run, flickr8k, out = (Path(argument) for argument in sys.argv[1:4])
    count = int(sys.argv[4]) if len(sys.argv) > 4 else PHOTO_COUNT
    names = (flickr8k / "Flickr_8k.testImages.txt").read_text().split()[:count]
    command = [sys.executable, "-m", "capcritic", "caption", str(run), *(str(flickr8k / "images" / n) for n in names)]

    flags_by_system = {"greedy": ["--beam=1"], "best of 8": ["--best-of=8", "--set=fact_check.precision=int8"]}
    files = {name: out / f"{name}.jsonl" for name in flags_by_system}
    for name, flags in flags_by_system.items():
        subprocess.run([*command, *flags, f"--out={files[name]}"], check=True)
    print_gains(files, flickr8k, metrics="critic,cider")


if __name__ == "__main__":
    main()
