"""Several learners that sum their gradients. It imports Ray, so only a process that is in one may import it."""

import pickle
from collections.abc import Callable
from datetime import timedelta
from threading import Event
from typing import Any, cast

import torch
from ray import cloudpickle
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from capcritic.common.errors import CapcriticError
from capcritic.learner.randomness import derive_seed
from capcritic.learner.training.team import Result, Team

# A learner may wait for as long as another extracts features. One that dies breaks the connection at once.
_LONGEST_WAIT = timedelta(days=7)


class _Loss(nn.Module):
    """DDP sums the gradients of whatever its module returns. Decoding is many calls, so it is handed their loss."""

    def __init__(self, trained: nn.Module) -> None:
        super().__init__()
        self.trained = trained

    def forward(self, loss: Tensor) -> Tensor:
        return loss


class DataParallel(Team):
    def __init__(self, stop: Event) -> None:
        """torch's default process group must be set up."""
        self.rank, self.size, self._stop = distributed.get_rank(), distributed.get_world_size(), stop
        self._messages = distributed.new_group(backend="gloo", timeout=_LONGEST_WAIT)

    def each(self, work: Callable[[], Result]) -> list[Result]:
        try:
            outcome: Any = work()
        except (CapcriticError, torch.OutOfMemoryError) as error:
            outcome = error
        # Ray's pickler, since a result may refer to Ray's object store.
        packed: list[Any] = [None] * self.size
        distributed.all_gather_object(packed, cloudpickle.dumps(outcome), self._messages)
        outcomes = [outcome if rank == self.rank else pickle.loads(each) for rank, each in enumerate(packed)]
        for each in outcomes:
            if isinstance(each, Exception):
                raise each
        return outcomes

    def once(self, work: Callable[[], Result]) -> Result:
        return cast(Result, self.each(lambda: None if self.rank else work())[0])

    def train(self, modules: nn.Module) -> None:
        # An image encoder's pooler, for one, gets no gradient.
        self._ddp = DistributedDataParallel(_Loss(modules), find_unused_parameters=True)

    def accumulate(self, loss: Tensor) -> None:
        (loss * self.size).backward()  # DDP takes the learners' mean.

    def finish(self, loss: Tensor) -> None:
        self.accumulate(self._ddp(loss))

    def diverge(self) -> None:
        if self.rank:
            torch.manual_seed(derive_seed(torch.initial_seed(), self.rank))

    def asked_to_stop(self) -> bool:
        return self._stop.is_set()
