"""Times of work on a device, which runs behind the host."""

import time
from collections.abc import Callable, Mapping
from statistics import median

import torch


def print_times(title: str, ways: Mapping[str, Callable[[], object]], device: torch.device) -> None:
    """The ways take turns, after one round that is not counted. The first is the peer."""
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(21 if device.type == "cuda" else 2):
        for name, work in ways.items():
            started = time.perf_counter()
            work()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            seconds[name].append(time.perf_counter() - started)
    medians = {name: median(each[1:]) for name, each in seconds.items()}
    peer = next(iter(medians.values()))
    cells = (f"{name} {1000 * taken:.1f} ms ({peer / taken:.2f}x)" for name, taken in medians.items())
    print(f"{'time':6} {title}: {', '.join(cells)}", flush=True)
