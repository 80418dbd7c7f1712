"""Measures the wall time and peak memory of one `capcritic train` command, with Ray's processes included.

It has no baseline. The run gets an empty cache, so the time includes extracting the image features. It needs Linux.

Usage: python benchmarks/training_cost.py ARGUMENTS_OF_TRAIN, or `make bench-train DATA=path/to/flickr8k`.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil

SECONDS_BETWEEN_READINGS = 3


def total_pss_bytes(root: psutil.Process) -> int:
    """Returns the proportional set size (PSS) of a process and its descendants, which counts a shared page once."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
    return total


def main() -> int:
    started = time.monotonic()
    peak_bytes = 0
    with tempfile.TemporaryDirectory() as cache:
        training = subprocess.Popen([sys.executable, "-m", "capcritic", "train", "--cache", cache, *sys.argv[1:]])
        root = psutil.Process(training.pid)
        while training.poll() is None:
            peak_bytes = max(peak_bytes, total_pss_bytes(root))
            time.sleep(SECONDS_BETWEEN_READINGS)

    minutes = (time.monotonic() - started) / 60
    print(f"\n{minutes:.1f} minutes; peak summed PSS {peak_bytes / 2**30:.2f} GiB")
    return training.returncode


if __name__ == "__main__":
    sys.exit(main())
