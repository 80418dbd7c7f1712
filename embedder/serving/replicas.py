"""The model server as a pool of Ray actors."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import ray
from ray.util.metrics import Counter

from capcritic.common.actors.dispatcher import Dispatcher
from capcritic.common.actors.keeper import Keeper
from capcritic.common.actors.placement import Placement
from capcritic.common.actors.roster import PoolAddress
from capcritic.common.errors import CapcriticError
from capcritic.embedder.serving.models import Input, Model, ServerPlan, Vectors, cache_key, joined
from capcritic.embedder.serving.server import ModelServer

# Long enough for BERT-large to start, and embed a validation batch, on a small CPU.
DEADLINE_SECONDS = 1800
_CONCURRENT_REQUESTS = 96
_GPU_SHARE = 0.25
# Of the calls below. The models themselves are checked by their fingerprints.
_VERSION = 2

# This process's way into each pool that it has used.
_dispatchers: dict[PoolAddress, Dispatcher] = {}


class ModelActor:
    def __init__(self, plan: ServerPlan, threads: int) -> None:
        import torch  # Only here: the reward actors, which call this one, do without it.

        if plan.device == "auto":
            plan = replace(plan, device="cuda" if ray.get_gpu_ids() else "cpu")
        self._set_threads = lambda: torch.set_num_threads(threads)
        self._lookups = Counter("capcritic_embedding_lookups", "Texts looked for in the caches.", ("result",))
        self._failure: CapcriticError | None = None
        try:
            self._server = ModelServer(plan, self._count_lookups)
        except CapcriticError as error:  # Raised here, it would reach the user only as Ray's traceback.
            self._failure = error

    def version(self) -> int:
        if self._failure:
            raise self._failure
        return _VERSION

    def encode(self, key: str, inputs: list[Input], recurring: list[Input]) -> Vectors:
        self._set_threads()  # OpenMP keeps the number for each calling thread.
        return self._server.encode_by_key(key, inputs, recurring)

    def _count_lookups(self, hits: int, misses: int) -> None:
        for result, count in (("hit", hits), ("miss", misses)):
            if count:
                self._lookups.inc(count, {"result": result})


@dataclass(frozen=True)
class RayModels:
    """An input goes to the same replica while that lives, so only one computes and caches it. Actors get a copy."""

    pool: PoolAddress
    replicas: int

    @property
    def dispatcher(self) -> Dispatcher:
        if self.pool not in _dispatchers:
            made = Dispatcher(self.pool)
            if _dispatchers.setdefault(self.pool, made) is not made:  # Another thread was quicker.
                made.close()
        return _dispatchers[self.pool]

    def encode(self, model: Model, inputs: Sequence[Input], recurring: Sequence[Input] = ()) -> Vectors:
        asked = [*inputs, *recurring]
        hashes = [zlib.crc32(cache_key(each).encode(errors="replace")) for each in asked]
        owners = np.array(hashes, np.int64) % self.replicas

        def share_of(number: int) -> tuple[str, list[Input], list[Input]]:
            rows = np.flatnonzero(owners == number)
            share, first_recurring = [asked[row] for row in rows], rows.searchsorted(len(inputs))
            return model.key, share[:first_recurring], share[first_recurring:]

        shares = [*map(share_of, range(self.replicas))]
        by_replica = joined(self.dispatcher.map("encode", shares, DEADLINE_SECONDS, sticky=True))
        return by_replica[owners.argsort(kind="stable").argsort()]

    def check(self) -> None:
        self.dispatcher.check(DEADLINE_SECONDS)


class ModelPool:
    """Keeps the replicas running, until it is closed."""

    def __init__(self, plan: ServerPlan, threads: int, placement: Placement | None = None) -> None:
        """Replicas that are not on a node of their own share `threads`. Without `placement`, they reserve no GPU."""
        pool = PoolAddress("embedding server", _VERSION, _CONCURRENT_REQUESTS, DEADLINE_SECONDS)
        placement, each = placement or Placement("embedder", plan.replicas), max(threads // plan.replicas, 1)
        self._keeper = Keeper(pool, ModelActor, placement, lambda slot: (plan, slot.cpus or each))
        self.models = RayModels(pool, plan.replicas)

    def wait_for_start(self) -> None:
        self._keeper.wait_for_start()
        self.models.check()

    def close(self) -> None:
        if dispatcher := _dispatchers.pop(self.models.pool, None):
            dispatcher.close()
        self._keeper.close()


def placement_on_a_cluster(plan: ServerPlan) -> Placement:
    return Placement("embedder", plan.replicas, 0 if plan.device == "cpu" else _GPU_SHARE, plan.device == "auto")
