"""The address of an actor pool, and the health check that all of its actors answer."""

import uuid
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from ray.exceptions import RayTaskError

from capcritic.common.errors import CapcriticError, RewardError

HEALTH_CHECK_GROUP = "health"
"""The Ray concurrency group for health checks. It has its own thread, so a busy actor still answers them."""


@dataclass(frozen=True)
class PoolAddress:
    """Everything that another process needs to use a pool, which consists of all named actors in one Ray namespace."""

    title: str
    """What one actor is called in messages and in the Ray dashboard, such as "reward scorer"."""
    version: int
    """The version that actors must have. An actor whose `version()` differs gets no calls."""
    calls_at_once: int
    """The number of calls that one actor runs concurrently."""
    start_seconds: float
    """The time that a new actor has to start."""
    namespace: str = field(default_factory=lambda: f"capcritic-{uuid.uuid4().hex}")

    def to_reward_error(self, error: BaseException | None) -> RewardError:
        """Converts an exception from a call to an actor into the `RewardError` that the user sees."""
        cause: BaseException | None
        if isinstance(error, RayTaskError):
            cause = error.cause
            description = repr(cause)
        else:
            cause = error
            description = str(error)

        if isinstance(cause, RewardError):
            return cause
        if isinstance(cause, CapcriticError):
            return RewardError(str(cause))
        return RewardError(f"One of the {self.title}s failed: {description}")


def send_health_check(actor: Any) -> Future[int]:
    """Sends a health check to an actor. The future's result is the actor's version."""
    return actor.version.options(concurrency_group=HEALTH_CHECK_GROUP).remote().future()
