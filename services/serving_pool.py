"""What scores a server's requests: its own threads, or Ray actors, and the embedding server for `hinge`."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from capcritic.common.console import say
from capcritic.common.errors import SettingError, needs_extra
from capcritic.embedder.sentences import ServerPlan
from capcritic.embedder.sliced import SlicedEmbedder
from capcritic.reward_server.hinge.settings import HINGE, HingeSettings
from capcritic.reward_server.inline import InlineRewards
from capcritic.reward_server.rewards import find_reward
from capcritic.reward_server.service.catalog import Pool
from capcritic.services.cluster.joining import Cluster, cluster_ray

_SHARED_BYTES = 512 * 2**20
# More than all of a server's lanes can send, so that calls which wait for the embedder never fill an actor.
_CALLS_PER_ACTOR = 96


@dataclass(frozen=True)
class PoolOptions:
    ray: bool
    cluster: Cluster | None
    reward_actors: int | None
    device: str
    embedding_replicas: int
    embedding_cache_mib: int


def hinge_settings(rewards: Sequence[str], overrides: Sequence[str]) -> HingeSettings | None:
    """None if the server is not to serve `hinge`. The other rewards cost nothing to offer, so it always does."""
    names = re.findall(r"[^,;\s]+", " ".join(rewards).lower())
    for name in names:
        find_reward(name)
    if HINGE not in names:
        if overrides:
            raise SettingError("--set is for the hinge reward. Give --rewards cider,hinge too.")
        return None
    if others := [each for each in overrides if not each.strip().startswith("hinge.")]:
        raise SettingError(f"A server has only the hinge settings, such as hinge.encoder=NAME, and not '{others[0]}'.")
    with needs_extra("train"):
        from capcritic.services.recipes import build_recipe

    hinge = build_recipe({}, "the hinge reward", overrides).hinge
    if hinge.uses_images:
        raise SettingError("A set has the similarity variant if it is created with image_vectors. Drop hinge.variant.")
    return hinge


def plan_server(hinge: HingeSettings, options: PoolOptions, shared: Path | str) -> ServerPlan:
    from capcritic.embedder.server import load_sentence_encoder
    from capcritic.learner.devices import choose_device

    device = options.device.lower() if options.cluster else str(choose_device(options.device))
    if options.cluster and device not in ("auto", "cpu", "cuda"):
        raise SettingError("On a cluster, Ray chooses the GPU, so --device is auto, cpu or cuda.")
    replicas, fingerprint = options.embedding_replicas if options.ray else 1, load_sentence_encoder(hinge).fingerprint()
    return ServerPlan(hinge, fingerprint, device, replicas, options.embedding_cache_mib, shared)


@contextmanager
def serving_pool(options: PoolOptions, plan: ServerPlan | None) -> Iterator[tuple[Pool, Callable[[], None]]]:
    """Yields the pool, and a check of its embedder."""
    if not options.ray:
        yield _in_this_process(plan), lambda: None
        return
    with ExitStack() as started:
        say("Starting the Ray actors.")
        with needs_extra("train"):
            from capcritic.services.local_ray import local_ray

            cpus = (options.reward_actors or 1) + (plan.replicas if plan else 0)
            started.enter_context(cluster_ray(options.cluster) if options.cluster else local_ray(cpus, _SHARED_BYTES))
        from capcritic.reward_server.pool import RayRewards
        from capcritic.services.cluster.pools import started_pools

        pools = started.enter_context(started_pools(options.cluster, options.reward_actors, plan, _CALLS_PER_ACTOR))
        with closing(RayRewards(pools.scorers, pools.embedder and SlicedEmbedder(pools.embedder))) as pool:
            yield pool, pools.embedder.check if pools.embedder else lambda: None


def _in_this_process(plan: ServerPlan | None) -> Pool:
    if plan is None:
        return InlineRewards([])
    from capcritic.embedder.server import EmbeddingServer

    return InlineRewards([], SlicedEmbedder(EmbeddingServer.start(plan)))
