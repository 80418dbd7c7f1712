"""Data-parallel training: several learners that sum their gradients.

This module imports Ray, so only a process that already runs in Ray may import it.
"""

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
from capcritic.learner.training.learner_group import LearnerGroup, Result

# A learner may wait for as long as another extracts features. A learner that dies breaks the connection at once.
_COLLECTIVE_TIMEOUT = timedelta(days=7)


class _LossPassThrough(nn.Module):
    """A module for DDP to wrap, which returns the loss that it is given.

    DDP syncs the gradients of whatever its module returns. Decoding is many calls and not one `forward`, so the loss is
    computed outside DDP and then passed through it.
    """

    def __init__(self, trained: nn.Module) -> None:
        super().__init__()
        self.trained = trained

    def forward(self, loss: Tensor) -> Tensor:
        return loss


class DataParallel(LearnerGroup):
    """One of several learners, joined by torch's default process group, which must be set up already."""

    def __init__(self, stop: Event) -> None:
        self.rank = distributed.get_rank()
        self.size = distributed.get_world_size()
        self._stop = stop
        self._object_group = distributed.new_group(backend="gloo", timeout=_COLLECTIVE_TIMEOUT)

    def all_gather(self, work: Callable[[], Result]) -> list[Result]:
        try:
            local_outcome: Any = work()
        except (CapcriticError, torch.OutOfMemoryError) as error:
            local_outcome = error

        # Ray's pickler is needed, since a result may refer to Ray's object store.
        pickles: list[Any] = [None] * self.size
        distributed.all_gather_object(pickles, cloudpickle.dumps(local_outcome), self._object_group)
        outcomes = [local_outcome if rank == self.rank else pickle.loads(data) for rank, data in enumerate(pickles)]

        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def run_on_rank_zero(self, work: Callable[[], Result]) -> Result:
        results = self.all_gather(lambda: work() if self.rank == 0 else None)
        return cast(Result, results[0])

    def register(self, modules: nn.Module) -> None:
        # Some parameters get no gradient, such as those of an image encoder's pooler.
        self._ddp = DistributedDataParallel(_LossPassThrough(modules), find_unused_parameters=True)

    def backward(self, loss: Tensor) -> None:
        (loss * self.size).backward()  # DDP takes the mean over the learners, and we need the sum.

    def backward_and_sync(self, loss: Tensor) -> None:
        self.backward(self._ddp(loss))

    def reseed_by_rank(self) -> None:
        if self.rank != 0:
            torch.manual_seed(derive_seed(torch.initial_seed(), self.rank))

    def stop_requested(self) -> bool:
        return self._stop.is_set()
