"""Defers Ctrl-C and SIGTERM, so that training can finish its step and save it."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# Wrappers such as `timeout` deliver one signal twice: to the process, and to its group.
_DUPLICATE_SIGNAL_SECONDS = 0.5


@contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """Yields an event that the first SIGINT or SIGTERM sets, and raises `KeyboardInterrupt` when the block then ends.

    A second signal raises `KeyboardInterrupt` at once.
    """
    interrupted = threading.Event()
    interrupted_at = 0.0

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        nonlocal interrupted_at
        if not interrupted.is_set():
            interrupted_at = time.monotonic()
            interrupted.set()
        elif time.monotonic() - interrupted_at > _DUPLICATE_SIGNAL_SECONDS:
            raise KeyboardInterrupt

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # Python lets no other thread set a handler.
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[signal_number] = signal.signal(signal_number, handle_signal)
    try:
        yield interrupted
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
    if interrupted.is_set():
        raise KeyboardInterrupt
