"""What scores a server's requests: its own threads or Ray actors, and the model server."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from capcritic.common.console import say
from capcritic.common.errors import SettingError, needs_extra
from capcritic.common.settings import overridden
from capcritic.embedder.serving.models import ServerPlan, SlicedModels
from capcritic.embedder.serving.server import ModelServer, device_named, with_fingerprints
from capcritic.reward_server.backends.inline import InlineRewards
from capcritic.reward_server.http.catalog import Pool
from capcritic.reward_server.rewards import calls
from capcritic.reward_server.rewards.base import Reward
from capcritic.reward_server.rewards.protocols import NeedsInstalling
from capcritic.reward_server.rewards.registry import BUILT_IN, find_rewards, names_in
from capcritic.services.cluster.guarded_ray import cluster_ray, local_ray
from capcritic.services.options import ServeOptions

_SHARED_BYTES = 512 * 2**20
# More than all of a server's lanes can send, so that calls which wait for a model never fill an actor.
_CALLS_PER_ACTOR = 96


def served_rewards(names: Sequence[str], overrides: Sequence[str]) -> dict[str, Reward]:
    """Those that are named, and all that cost nothing to offer."""
    free = [name for name, reward in BUILT_IN.items() if not reward.models and not isinstance(reward, NeedsInstalling)]
    rewards = find_rewards([*free, *names_in(names)], overridden({}, overrides))
    for reward in rewards.values():
        calls.require_installed(reward)
    if name := next((name for name, reward in rewards.items() if "image_vectors" in reward.needs), None):
        raise SettingError(f"With these settings, {name} needs image vectors. A set that is created with them gets it.")
    return rewards


def plan_server(rewards: Mapping[str, Reward], options: ServeOptions, shared: Path | str) -> ServerPlan:
    with_models, device = [reward for reward in rewards.values() if reward.models], options.device.lower()
    if options.cluster and device not in ("auto", "cpu", "cuda"):
        raise SettingError("On a cluster, Ray chooses the GPU, so --device is auto, cpu or cuda.")
    if with_models and not options.cluster:
        device = device_named(device)
    replicas = options.embedding_replicas if options.ray else options.workers
    return with_fingerprints(ServerPlan(with_models, device, options.embedding_cache_mib, replicas, shared))


@contextmanager
def serving_pool(options: ServeOptions, plan: ServerPlan) -> Iterator[tuple[Pool, Callable[[], None]]]:
    """Yields the pool, and a check of its model server."""
    if not options.ray:
        yield InlineRewards(SlicedModels(ModelServer(plan))), lambda: None
        return
    with ExitStack() as started:
        say("Starting the Ray actors.")
        cpus = (options.reward_actors or 1) + plan.replicas * bool(plan.rewards)
        with needs_extra("train"):
            started.enter_context(cluster_ray(options.cluster) if options.cluster else local_ray(cpus, _SHARED_BYTES))
        from capcritic.reward_server.backends.pool import RayRewards
        from capcritic.services.cluster.pools import started_pools

        pools = started.enter_context(started_pools(options.cluster, options.reward_actors, plan, _CALLS_PER_ACTOR))
        with closing(RayRewards(pools.scorers, SlicedModels(pools.models))) as pool:
            yield pool, pools.check_models
