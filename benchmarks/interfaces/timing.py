"""Times one contestant in a process of its own."""

import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from PIL import Image

from benchmarks.interfaces.contestant import Contestant, Setup
from benchmarks.interfaces.features import Feature
from benchmarks.interfaces.inputs import Inputs


class Times(NamedTuple):
    """One contestant's times, in seconds."""

    cold: float
    warm: float


def _time_calls(contestant: Contestant, feature: Feature, inputs: Inputs) -> Times:
    """Starts a contestant in this process, and times its calls."""
    # The peers print their progress, also from Java.
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())
        os.dup2(nowhere.fileno(), sys.stderr.fileno())

    setup = Setup(inputs, feature.metrics, feature.settings)
    with setup.cleanup:
        started = time.perf_counter()
        score = contestant(setup)
        start_seconds = time.perf_counter() - started

        call_seconds = []
        for call in inputs.calls:
            photos = [Image.open(path).convert("RGB") for path in call.photo_files]
            started = time.perf_counter()
            score(call, photos)
            call_seconds.append(time.perf_counter() - started)
    return Times(cold=start_seconds + call_seconds[0], warm=fmean(call_seconds[1:]))


def time_in_new_process(contestant: Contestant, feature: Feature, inputs: Inputs) -> Times:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_time_calls, contestant, feature, inputs).result()
