"""Calling Ray actors so that any failure is one `RewardError`, within a deadline."""

from collections.abc import Iterable
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from capcritic.common.deadline import seconds_left
from capcritic.common.errors import CapcriticError, DeadlineError, RewardError

# A dead actor is restarted and its call repeated. That is safe, since an actor holds nothing that it cannot rebuild.
# Calls that were given up on stay in a frozen actor's queue, so that queue has a limit.
RESTARTING = {"max_restarts": -1, "max_task_retries": 3, "max_pending_calls": 1024}


def answers_of(calls: Iterable[Any], actor: str, deadline_seconds: float) -> list[Any]:
    """Give `calls` lazily, so that a full queue is reported here too."""
    seconds = min(deadline_seconds, seconds_left())
    try:
        return ray.get(list(calls), timeout=seconds)
    except RayTaskError as error:
        cause = error.cause
        if isinstance(cause, RewardError):
            raise cause from None
        message = str(cause) if isinstance(cause, CapcriticError) else f"One of the {actor}s failed: {cause!r}"
        raise RewardError(message) from error
    except GetTimeoutError as error:
        raise DeadlineError(f"The {actor}s gave no answer in {round(seconds, 1):g} seconds.") from error
    except RayError as error:
        raise RewardError(f"The pool of {actor}s failed: {error}") from error
