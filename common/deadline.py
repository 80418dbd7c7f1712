"""A time limit for the work in this thread. A thread cannot be stopped from outside, so long work looks at it."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from capcritic.common.errors import DeadlineError


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._end = seconds, time.monotonic() + seconds

    @property
    def seconds_left(self) -> float:
        return max(self._end - time.monotonic(), 0)

    def expire(self) -> None:
        self._end = 0

    def error(self) -> DeadlineError:
        return DeadlineError(f"The deadline of {self._seconds:.3g} seconds passed before the work was done.")

    @contextmanager
    def applied(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            check_deadline()
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Deadline | None] = ContextVar("deadline", default=None)


def current_deadline() -> Deadline:
    return _current.get() or Deadline(math.inf)


def seconds_left() -> float:
    return current_deadline().seconds_left


def check_deadline() -> None:
    if (deadline := _current.get()) and not deadline.seconds_left:
        raise deadline.error()
