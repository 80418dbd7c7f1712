"""What the learners of a run do together. This is the team of one."""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor, nn

Result = TypeVar("Result")


class Team:
    """Every learner runs the same code, and makes these calls in the same order."""

    rank, size = 0, 1

    def share(self, count: int) -> slice:
        """This learner's part of a batch."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def each(self, work: Callable[[], Result]) -> list[Result]:
        """Every learner's result. If one of them fails, all raise its error."""
        return [work()]

    def once(self, work: Callable[[], Result]) -> Result:
        """The first learner alone does the work. All get its result or its error."""
        return work()

    def train(self, modules: nn.Module) -> None:
        """Name the modules whose gradients `finish` sums."""

    def accumulate(self, loss: Tensor) -> None:
        """Add the gradient of one of this learner's terms of the loss."""
        loss.backward()

    def finish(self, loss: Tensor) -> None:
        """Add the gradient of this learner's last term. Each learner then has the gradient of all learners' terms."""
        loss.backward()

    def diverge(self) -> None:
        """Until the next step, draw other random numbers than the other learners."""

    def asked_to_stop(self) -> bool:
        return False


ALONE = Team()
