"""Starting the pools of reward actors, on a local Ray or on a cluster. Import it only once Ray's guards are set."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from capcritic.embedder.actors.placement import Placement
from capcritic.embedder.actors.pooled import PoolAddress
from capcritic.embedder.replicas import EmbeddingPool, RayEmbedder, placement_on_a_cluster
from capcritic.embedder.sentences import ServerPlan
from capcritic.reward_server.pool import RayRewards, ScorerPool
from capcritic.services.cluster.joining import Cluster


@dataclass(frozen=True)
class Pools:
    """All that another process of the job needs to use them."""

    scorers: PoolAddress
    embedder: RayEmbedder | None


@contextmanager
def started_pools(
    cluster: Cluster | None, actors: int | None, embedding: ServerPlan | None, calls_at_once: int = 1
) -> Iterator[Pools]:
    """Whatever cannot start fails now, and not when the first reward is needed."""
    with ExitStack() as started:
        embedder, scorers = None, Placement("scorer", actors)
        if cluster:
            scorers.require_room(cluster.patience_seconds)
        if embedding:
            import torch

            placement = None
            if cluster:
                placement = placement_on_a_cluster(embedding)
                placement.require_room(cluster.patience_seconds)
            replicas = started.enter_context(closing(EmbeddingPool(embedding, torch.get_num_threads(), placement)))
            replicas.wait_for_start()
            embedder = replicas.embedder
            if cluster:  # The replicas may have taken the room.
                scorers.require_room()
        pool = started.enter_context(closing(ScorerPool(scorers, calls_at_once)))
        with closing(RayRewards(pool.address)) as rewards:
            rewards.check()
        yield Pools(pool.address, embedder)
