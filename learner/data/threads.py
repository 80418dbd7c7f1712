"""Encodes photos on a CPU with one photo on each thread, in place of one batch on all the threads.

That is faster, because one photo's pass fits in its core's cache, and no thread waits for another after each operation.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Input = TypeVar("Input")
Output = TypeVar("Output")


def should_thread_by_photo(device: torch.device, photo_count: int) -> bool:
    """Returns whether the device is a CPU, and there are enough photos to keep all its threads busy."""
    return device.type == "cpu" and photo_count >= torch.get_num_threads()


def map_on_threads(function: Callable[[Input], Output], inputs: Iterable[Input]) -> list[Output]:
    """Maps `function` over `inputs` on as many threads as torch uses, with torch single-threaded inside each."""
    thread_count = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            return list(pool.map(function, inputs))
    finally:
        torch.set_num_threads(thread_count)  # The workers also changed it for every thread that starts later.
