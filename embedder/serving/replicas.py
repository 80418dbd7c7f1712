"""Runs the model server as a pool of Ray actors, with one replica of the server in each."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import ray
from ray.util.metrics import Counter

from capcritic.common.actors.dispatcher import Dispatcher
from capcritic.common.actors.placement import Placement
from capcritic.common.actors.pool_address import PoolAddress
from capcritic.common.actors.pool_supervisor import PoolSupervisor
from capcritic.common.errors import CapcriticError
from capcritic.common.photos import Photo
from capcritic.embedder.questions.question import Question
from capcritic.embedder.serving.models import (
    Input,
    Model,
    RemoteModel,
    ServerPlan,
    Vectors,
    concatenate_outputs,
    shard_key,
)
from capcritic.embedder.serving.server import ModelServer
from capcritic.embedder.serving.usage import Usage

# This is long enough for BERT-large to start and embed a validation batch on a small CPU.
DEADLINE_SECONDS = 1800
_MAX_CONCURRENT_REQUESTS = 96
_GPUS_PER_REPLICA = 0.25
# The version of `ModelActor`'s interface. The models themselves are checked by their fingerprints.
_PROTOCOL_VERSION = 3

# This process has one dispatcher for each pool that it has called.
_dispatchers: dict[PoolAddress, Dispatcher] = {}


class ModelActor:
    """A Ray actor that holds one replica of the model server."""

    def __init__(self, plan: ServerPlan, threads: int) -> None:
        import torch  # The reward actors import this module too, and must not load torch.

        if plan.device == "auto":
            plan = replace(plan, device="cuda" if ray.get_gpu_ids() else "cpu")
        self._set_threads = lambda: torch.set_num_threads(threads)
        self._lookups = Counter("capcritic_embedding_lookups", "Texts looked for in the caches.", ("result",))

        self._startup_error: CapcriticError | None = None
        try:
            self._server = ModelServer(plan, self._count_lookups)
        except CapcriticError as error:
            # `version` raises the error later. An error from a constructor would reach the user only as Ray's
            # traceback.
            self._startup_error = error

    def version(self) -> int:
        """Returns the version of this interface, or raises the error that kept the server from starting."""
        if self._startup_error:
            raise self._startup_error
        return _PROTOCOL_VERSION

    def encode(self, key: str, inputs: list[Input], recurring: list[Input]) -> Vectors:
        """Runs the model with this key, and returns its output for each of `inputs` and then each of `recurring`."""
        self._set_threads()  # OpenMP keeps a separate thread count for each calling thread.
        return self._server.encode_by_key(key, inputs, recurring)

    def usage(self, key: str) -> Usage:
        return self._server.usage(key)

    def _count_lookups(self, hits: int, misses: int) -> None:
        if hits:
            self._lookups.inc(hits, {"result": "hit"})
        if misses:
            self._lookups.inc(misses, {"result": "miss"})


@dataclass(frozen=True)
class RayModels:
    """A `Models` that calls the pool of replicas. It can be pickled and sent to the reward actors.

    Inputs are sharded by their hash. An input goes to the same replica for as long as that replica lives, so only one
    replica computes and caches it.
    """

    pool: PoolAddress
    replicas: int
    sends_photos: bool = False
    """Whether photos are sent as bytes, because a replica may be on a machine that lacks their files."""

    @property
    def dispatcher(self) -> Dispatcher:
        """This process's dispatcher for the pool, which is created on first use."""
        if self.pool not in _dispatchers:
            new_dispatcher = Dispatcher(self.pool)
            registered_dispatcher = _dispatchers.setdefault(self.pool, new_dispatcher)
            if registered_dispatcher is not new_dispatcher:  # Another thread registered a dispatcher first.
                new_dispatcher.close()
        return _dispatchers[self.pool]

    def encode(self, model: Model, inputs: Sequence[Input], recurring: Sequence[Input] = ()) -> Vectors:
        all_inputs = [*inputs, *recurring]
        if self.sends_photos:
            all_inputs = [_with_photo_content(model_input) for model_input in all_inputs]
        hashes = [zlib.crc32(shard_key(model_input).encode(errors="replace")) for model_input in all_inputs]
        replica_indices = np.array(hashes, np.int64) % self.replicas

        calls = []
        for replica in range(self.replicas):
            positions = np.flatnonzero(replica_indices == replica)
            shard = [all_inputs[position] for position in positions]
            first_recurring = positions.searchsorted(len(inputs))
            calls.append((model.key, shard[:first_recurring], shard[first_recurring:]))

        may_hedge = not isinstance(model, RemoteModel)
        shard_outputs = self.dispatcher.map("encode", calls, DEADLINE_SECONDS, sticky=True, may_hedge=may_hedge)
        rows_by_replica = concatenate_outputs(shard_outputs)
        # The rows are sorted by replica. The inverse of that permutation restores the order of the inputs.
        inverse_order = replica_indices.argsort(kind="stable").argsort()
        return rows_by_replica[inverse_order]

    def usage(self, model: RemoteModel) -> Usage:
        """Returns what a remote model has cost the replicas that are running now."""
        calls = [(model.key,)] * self.replicas
        return sum(self.dispatcher.map("usage", calls, DEADLINE_SECONDS, sticky=True), Usage())

    def check(self) -> None:
        """Raises an error unless the pool answers."""
        self.dispatcher.check(DEADLINE_SECONDS)


def _with_photo_content(model_input: Input) -> Input:
    if isinstance(model_input, Photo):
        return model_input.with_content()
    if isinstance(model_input, Question) and model_input.photo:
        return replace(model_input, photo=model_input.photo.with_content())
    return model_input


class ModelPool:
    """Starts the replicas, and restarts any that die, until the pool is closed."""

    def __init__(self, plan: ServerPlan, threads: int, placement: Placement | None = None) -> None:
        """Starts the replicas.

        The replicas that have no node of their own share `threads` equally. `placement` is for a cluster. Without one,
        the replicas are on this machine, and no GPU is reserved.
        """
        is_on_a_cluster = placement is not None
        pool = PoolAddress("embedding server", _PROTOCOL_VERSION, _MAX_CONCURRENT_REQUESTS, DEADLINE_SECONDS)
        placement = placement or Placement("embedder", plan.replicas)
        threads_per_replica = max(threads // plan.replicas, 1)

        self._keeper = PoolSupervisor(
            pool, ModelActor, placement, lambda slot: (plan, slot.cpus or threads_per_replica)
        )
        self.models = RayModels(pool, plan.replicas, sends_photos=is_on_a_cluster)

    def wait_for_start(self) -> None:
        """Waits until the replicas have loaded their models, and raises an error if they cannot."""
        self._keeper.wait_for_start()
        self.models.check()

    def close(self) -> None:
        dispatcher = _dispatchers.pop(self.models.pool, None)
        if dispatcher is not None:
            dispatcher.close()
        self._keeper.close()


def replica_placement(plan: ServerPlan) -> Placement:
    """Returns the resources that the replicas reserve on a cluster. With the device `auto`, a GPU is optional."""
    gpus_per_replica = 0 if plan.device == "cpu" else _GPUS_PER_REPLICA
    return Placement("embedder", plan.replicas, gpus=gpus_per_replica, gpu_optional=plan.device == "auto")
