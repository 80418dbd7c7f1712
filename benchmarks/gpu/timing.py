"""Times work on a device, including the kernels that a GPU is still running when the Python call returns."""

import time
from collections.abc import Callable, Mapping
from statistics import median

import torch

WARM_UP_ROUNDS = 1
TIMED_ROUNDS_ON_GPU = 20
TIMED_ROUNDS_ON_CPU = 1


def print_times(title: str, variants: Mapping[str, Callable[[], object]], device: torch.device) -> None:
    """Prints each variant's median time, and its speed-up over the first variant. The variants run in turn."""
    timed_rounds = TIMED_ROUNDS_ON_GPU if device.type == "cuda" else TIMED_ROUNDS_ON_CPU
    timings: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(WARM_UP_ROUNDS + timed_rounds):
        for name, run in variants.items():
            started = time.perf_counter()
            run()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            timings[name].append(time.perf_counter() - started)

    medians = {name: median(seconds[WARM_UP_ROUNDS:]) for name, seconds in timings.items()}
    baseline = next(iter(medians.values()))
    cells = [f"{name} {1000 * seconds:.1f} ms ({baseline / seconds:.2f}x)" for name, seconds in medians.items()]
    print(f"{'time':6} {title}: {', '.join(cells)}", flush=True)
