"""Cooperative timeouts. A thread cannot be stopped from outside, so long-running work calls `check_deadline`."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from capcritic.common.errors import DeadlineError


class Deadline:
    """The time by which some work must be done, given as a number of seconds from now."""

    def __init__(self, seconds: float) -> None:
        self._allowed_seconds = seconds
        self._expires_at = time.monotonic() + seconds

    @property
    def seconds_left(self) -> float:
        """The time until the deadline, or 0 if the deadline has passed."""
        return max(self._expires_at - time.monotonic(), 0)

    def expire(self) -> None:
        """Makes the deadline pass now, which cancels the work at its next check."""
        self._expires_at = 0

    def error(self) -> DeadlineError:
        """Returns the error to raise when the deadline has passed."""
        return DeadlineError(f"The deadline of {self._allowed_seconds:.3g} seconds passed before the work was done.")

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Makes this the current deadline during the block. Raises `DeadlineError` if it has passed already."""
        token = _current_deadline.set(self)
        try:
            check_deadline()
            yield
        finally:
            _current_deadline.reset(token)


_current_deadline: ContextVar[Deadline | None] = ContextVar("deadline", default=None)


def current_deadline() -> Deadline:
    """Returns the deadline of this thread or task, or a deadline that never passes if none is set."""
    return _current_deadline.get() or Deadline(math.inf)


def seconds_left() -> float:
    """Returns the time until the current deadline, which is infinite if none is set."""
    return current_deadline().seconds_left


def check_deadline() -> None:
    """Raises `DeadlineError` if the current deadline has passed."""
    deadline = _current_deadline.get()
    if deadline is not None and not deadline.seconds_left:
        raise deadline.error()
