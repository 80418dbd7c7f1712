"""The collective operations of a run's learners, and their trivial form for a single learner."""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor, nn

Result = TypeVar("Result")


class LearnerGroup:
    """The learners that train one model together. This class is a single learner, and `DataParallel` is several.

    Every learner runs the same code, and must make these calls in the same order.
    """

    rank = 0
    size = 1

    def shard(self, count: int) -> slice:
        """Returns this learner's part of a batch of `count` rows."""
        start = count * self.rank // self.size
        stop = count * (self.rank + 1) // self.size
        return slice(start, stop)

    def all_gather(self, work: Callable[[], Result]) -> list[Result]:
        """Runs `work` on every learner, and all-gathers the results by rank. If one fails, all raise its error."""
        return [work()]

    def run_on_rank_zero(self, work: Callable[[], Result]) -> Result:
        """Runs `work` on rank 0 only, and broadcasts its result or its error to every learner."""
        return work()

    def register(self, modules: nn.Module) -> None:
        """Names the modules whose gradients `backward_and_sync` sums over the learners."""

    def backward(self, loss: Tensor) -> None:
        """Accumulates the gradient of one of this learner's loss terms, without communicating."""
        loss.backward()

    def backward_and_sync(self, loss: Tensor) -> None:
        """Accumulates the gradient of this learner's last loss term, and then sums the gradients of all learners."""
        loss.backward()

    def reseed_by_rank(self) -> None:
        """Gives this learner other random numbers than the rest, such as dropout masks, until the next step."""

    def stop_requested(self) -> bool:
        """Returns whether the command that started the learners has asked them to stop."""
        return False


SINGLE_LEARNER = LearnerGroup()
