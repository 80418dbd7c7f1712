"""Calling Ray actors so that any failure is one `RewardError`, within a deadline."""

from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from capcritic.common.errors import CapcriticError, RewardError

# A dead actor is restarted and its call repeated. That is safe, since an actor holds nothing that it cannot rebuild.
RESTARTING = {"max_restarts": -1, "max_task_retries": 3}


def answers_of(calls: list[Any], actor: str, deadline_seconds: float) -> list[Any]:
    try:
        return ray.get(calls, timeout=deadline_seconds)
    except GetTimeoutError as error:
        raise RewardError(f"The {actor}s gave no answer in {deadline_seconds:g} seconds.") from error
    except RayTaskError as error:
        cause = error.cause
        message = str(cause) if isinstance(cause, CapcriticError) else f"One of the {actor}s failed: {cause!r}"
        raise RewardError(message) from error
    except RayError as error:
        raise RewardError(f"The pool of {actor}s failed: {error}") from error
