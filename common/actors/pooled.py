"""What a pool's keeper, its callers and its actors agree on."""

import uuid
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from ray.exceptions import RayTaskError

from capcritic.common.errors import CapcriticError, RewardError

# An actor answers `version` in this thread of its own, however long its other calls take.
HEALTH = "health"


@dataclass(frozen=True)
class PoolAddress:
    """The pool is every named actor in the namespace, so this is all that another process needs to use it."""

    title: str
    """Of one actor, in messages and in the Ray dashboard."""
    version: int
    """An actor whose `version()` differs is given no work."""
    calls_at_once: int
    start_seconds: float
    namespace: str = field(default_factory=lambda: f"capcritic-{uuid.uuid4().hex}")

    def failure(self, error: BaseException | None) -> RewardError:
        """Whatever Ray raised, as the one error that a user sees."""
        cause = error.cause if isinstance(error, RayTaskError) else error
        if isinstance(cause, RewardError):
            return cause
        if isinstance(cause, CapcriticError):
            return RewardError(str(cause))
        return RewardError(f"One of the {self.title}s failed: {cause if cause is error else repr(cause)}")


def ask_version(actor: Any) -> Future[int]:
    return actor.version.options(concurrency_group=HEALTH).remote().future()
