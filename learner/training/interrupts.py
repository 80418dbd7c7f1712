"""Holding back Ctrl-C and SIGTERM until a step is whole."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# Wrappers such as `timeout` deliver one signal twice: to the process, and to its group.
_ECHO_SECONDS = 0.5


@contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """The first signal sets the event, and becomes a KeyboardInterrupt when the block ends. A second is immediate."""
    requested, requested_at = threading.Event(), 0.0

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal requested_at
        if not requested.is_set():
            requested_at = time.monotonic()
            requested.set()
        elif time.monotonic() - requested_at > _ECHO_SECONDS:
            raise KeyboardInterrupt

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if requested.is_set():
        raise KeyboardInterrupt
