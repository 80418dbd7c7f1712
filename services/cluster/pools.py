"""Starting the pools of reward actors, on a local Ray or on a cluster. Import it only once Ray's guards are set."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from capcritic.common.actors.placement import Placement
from capcritic.common.actors.roster import PoolAddress
from capcritic.embedder.serving.models import Models, ServerPlan
from capcritic.embedder.serving.replicas import ModelPool, placement_on_a_cluster
from capcritic.embedder.serving.server import NO_MODELS
from capcritic.reward_server.backends.pool import RayRewards, ScorerPool
from capcritic.services.cluster.guarded_ray import Cluster


@dataclass(frozen=True)
class Pools:
    """All that another process of the job needs to use them."""

    scorers: PoolAddress
    models: Models = NO_MODELS
    check_models: Callable[[], None] = lambda: None


@contextmanager
def started_pools(
    cluster: Cluster | None, actors: int | None, server: ServerPlan, calls_at_once: int = 1
) -> Iterator[Pools]:
    """Whatever cannot start fails now, and not when the first reward is needed."""
    with ExitStack() as started:
        models, scorers = None, Placement("scorer", actors)
        if cluster:
            scorers.require_room(cluster.patience_seconds)
        if server.rewards:
            import torch

            placement = None
            if cluster:
                placement = placement_on_a_cluster(server)
                placement.require_room(cluster.patience_seconds)
            replicas = started.enter_context(closing(ModelPool(server, torch.get_num_threads(), placement)))
            replicas.wait_for_start()
            models = replicas.models
            if cluster:  # The replicas may have taken the room.
                scorers.require_room()
        pool = started.enter_context(closing(ScorerPool(scorers, calls_at_once)))
        with closing(RayRewards(pool.address, NO_MODELS)) as rewards:
            rewards.check()
        yield Pools(pool.address, models, models.check) if models else Pools(pool.address)
