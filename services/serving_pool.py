"""What scores a server's requests: its own threads, or Ray actors, and the embedding server for `hinge`."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from capcritic.common.console import say
from capcritic.common.errors import SettingError, needs_extra
from capcritic.embedder.sentences import ServerPlan
from capcritic.embedder.sliced import SlicedEmbedder
from capcritic.reward_server.hinge.settings import HINGE, HingeSettings
from capcritic.reward_server.inline import InlineRewards
from capcritic.reward_server.rewards import find_reward
from capcritic.reward_server.service.catalog import Pool

_SHARED_BYTES = 512 * 2**20
# More than all of a server's lanes can send, so that calls which wait for the embedder never fill an actor.
_CALLS_PER_ACTOR = 96
_START_SECONDS = 120
_GPU_SHARE = 0.25


@dataclass(frozen=True)
class PoolOptions:
    ray: str | None
    reward_actors: int
    device: str
    embedding_replicas: int
    embedding_cache_mib: int

    @property
    def on_a_cluster(self) -> bool:
        return self.ray not in (None, "local")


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

    device = options.device.lower() if options.on_a_cluster else str(choose_device(options.device))
    if options.on_a_cluster and device not in ("auto", "cpu", "cuda"):
        raise SettingError("On a cluster, Ray chooses the GPU, so --device is auto, cpu or cuda.")
    replicas, fingerprint = options.embedding_replicas if options.ray else 1, load_sentence_encoder(hinge).fingerprint()
    return ServerPlan(hinge, fingerprint, device, replicas, options.embedding_cache_mib, shared)


@contextmanager
def serving_pool(options: PoolOptions, plan: ServerPlan | None) -> Iterator[tuple[Pool, Callable[[], None]]]:
    """Yields the pool, and a check of its embedder."""
    if options.ray is None:
        yield _in_this_process(plan), lambda: None
        return
    cpus = options.reward_actors + (plan.replicas if plan else 0)
    with ExitStack() as started:
        with needs_extra("train"):
            from capcritic.services.cluster_ray import cluster_ray
            from capcritic.services.local_ray import local_ray

            say(f"Starting {cpus} Ray actor(s).")
            started.enter_context(
                cluster_ray(options.ray, cpus) if options.on_a_cluster else local_ray(cpus, _SHARED_BYTES)
            )
        import ray

        from capcritic.embedder.replicas import RayEmbedder
        from capcritic.reward_server.pool import RayRewards

        embedder = None
        if plan:
            import torch

            if plan.device == "auto":
                plan = replace(plan, device="cuda" if ray.cluster_resources().get("GPU") else "cpu")
            gpus = _GPU_SHARE if options.on_a_cluster and plan.device == "cuda" else 0
            embedder = started.enter_context(closing(RayEmbedder(plan, torch.get_num_threads(), gpus)))
            embedder.check()
        sliced = embedder and SlicedEmbedder(embedder)
        with closing(RayRewards([], options.reward_actors, _START_SECONDS, sliced, _CALLS_PER_ACTOR)) as pool:
            pool.check()
            yield pool, embedder.check if embedder else lambda: None


def _in_this_process(plan: ServerPlan | None) -> Pool:
    if plan is None:
        return InlineRewards([])
    from capcritic.embedder.server import EmbeddingServer

    return InlineRewards([], SlicedEmbedder(EmbeddingServer.start(plan)))
