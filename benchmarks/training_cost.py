"""The wall time and peak memory of `capcritic train`, Ray's processes included. Linux only.

Usage: training_cost.py ARGUMENTS_OF_TRAIN. Features go to an empty cache, so that extracting them is counted.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil

SECONDS_BETWEEN_READINGS = 3


def summed_pss(root: psutil.Process) -> int:
    """Proportional set size counts a page that processes share only once."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
    return total


def main() -> int:
    started, peak = time.monotonic(), 0
    with tempfile.TemporaryDirectory() as cache:
        training = subprocess.Popen([sys.executable, "-m", "capcritic", "train", "--cache", cache, *sys.argv[1:]])
        root = psutil.Process(training.pid)
        while training.poll() is None:
            peak = max(peak, summed_pss(root))
            time.sleep(SECONDS_BETWEEN_READINGS)
    print(f"\n{(time.monotonic() - started) / 60:.1f} minutes; peak summed PSS {peak / 2**30:.2f} GiB")
    return training.returncode


if __name__ == "__main__":
    sys.exit(main())
