"""Starts the pools of reward actors, on a local Ray or on a cluster.

This module imports Ray, so import it only inside `local_ray` or `cluster_ray`, which set Ray's guards.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from capcritic.common.actors.placement import Placement
from capcritic.common.actors.pool_address import PoolAddress
from capcritic.embedder.serving.models import Models, RemoteModel, ServerPlan
from capcritic.embedder.serving.replicas import ModelPool, RayModels, replica_placement
from capcritic.embedder.serving.server import NO_MODELS
from capcritic.embedder.serving.usage import Usage
from capcritic.reward_server.backends.pool import RayRewards, ScorerPool
from capcritic.services.cluster.guarded_ray import Cluster


@dataclass(frozen=True)
class Pools:
    """The handles with which any process of the job can use the scorer pool and the model servers."""

    scorers: PoolAddress
    models: Models = NO_MODELS
    check_models: Callable[[], None] = lambda: None
    """A function that raises `RewardError` unless a model server answers. It does nothing if there are no models."""

    def usage(self, model: RemoteModel) -> Usage:
        """Returns what a remote model has cost so far."""
        assert isinstance(self.models, RayModels)
        return self.models.usage(model)


@contextmanager
def run_actor_pools(
    cluster: Cluster | None, actors: int | None, server: ServerPlan, calls_at_once: int = 1
) -> Iterator[Pools]:
    """Runs a pool of `actors` scorers for the length of the block, and model servers if any reward needs them.

    A pool that cannot start raises here, and not later when the first reward is needed.
    """
    with ExitStack() as cleanup:
        scorer_placement = Placement("scorer", actors)
        if cluster:
            scorer_placement.require_resources(cluster.resource_wait_seconds)

        models = None
        if server.rewards:
            model_pool = cleanup.enter_context(closing(_create_model_pool(cluster, server)))
            model_pool.wait_for_start()
            models = model_pool.models
            if cluster:  # The model servers may have taken the resources that were free before.
                scorer_placement.require_resources()

        scorer_pool = cleanup.enter_context(closing(ScorerPool(scorer_placement, calls_at_once)))
        with closing(RayRewards(scorer_pool.address, NO_MODELS)) as backend:
            backend.check()

        if models:
            yield Pools(scorer_pool.address, models, check_models=models.check)
        else:
            yield Pools(scorer_pool.address)


def _create_model_pool(cluster: Cluster | None, server: ServerPlan) -> ModelPool:
    import torch

    placement = None
    if cluster:
        placement = replica_placement(server)
        placement.require_resources(cluster.resource_wait_seconds)
    return ModelPool(server, torch.get_num_threads(), placement)
