"""Chooses the rewards that a server offers, and starts what computes them: its own process, or Ray actors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from capcritic.common.console import say
from capcritic.common.errors import SettingError, needs_extra
from capcritic.common.settings import with_overrides_applied
from capcritic.embedder.serving.models import ServerPlan, SlicedModels
from capcritic.embedder.serving.server import ModelServer, resolve_device_name, with_fingerprints
from capcritic.reward_server.backends.inline import InlineRewards
from capcritic.reward_server.http.catalog import ScoringBackend
from capcritic.reward_server.rewards import calls
from capcritic.reward_server.rewards.base import Reward
from capcritic.reward_server.rewards.protocols import NeedsInstalling
from capcritic.reward_server.rewards.registry import BUILT_IN, find_rewards, list_rewards
from capcritic.services.cluster.guarded_ray import cluster_ray, local_ray
from capcritic.services.options import ServeOptions

# The shared memory that a local Ray gets for reference sets.
_OBJECT_STORE_BYTES = 512 * 2**20
# This is more calls than all of a server's work queues can make at once. So calls that are waiting for a model never
# take all of an actor's slots.
_MAX_CALLS_PER_ACTOR = 96


def load_served_rewards(names: Sequence[str], overrides: Sequence[str]) -> dict[str, Reward]:
    """Returns the named rewards, and every built-in reward that needs no model and nothing more installed."""
    always_served = []
    for name, reward in BUILT_IN.items():
        if not reward.models and not isinstance(reward, NeedsInstalling):
            always_served.append(name)
    rewards = find_rewards([*always_served, *list_rewards(names)], with_overrides_applied({}, overrides))

    for reward in rewards.values():
        calls.require_installed(reward)
    for name, reward in rewards.items():
        if "image_vectors" in reward.needs:
            raise SettingError(
                f"With these settings, {name} needs image vectors. A set that is created with them gets it."
            )
    return rewards


def plan_model_server(rewards: Mapping[str, Reward], options: ServeOptions, shared_cache: Path | str) -> ServerPlan:
    """Returns the plan of the model server for these rewards. `shared_cache` is a folder or a Redis URL."""
    rewards_with_models = [reward for reward in rewards.values() if reward.models]

    device = options.device.lower()
    if options.cluster and device not in ("auto", "cpu", "cuda"):
        raise SettingError("On a cluster, Ray chooses the GPU, so --device is auto, cpu or cuda.")
    if rewards_with_models and not options.cluster:
        device = resolve_device_name(device)

    plan = ServerPlan(
        rewards=rewards_with_models,
        device=device,
        cache_mib=options.embedding_cache_mib,
        # Without Ray, each worker process has its own copy of the models.
        replicas=options.embedding_replicas if options.ray else options.workers,
        shared=shared_cache,
    )
    return with_fingerprints(plan)


@contextmanager
def run_scoring_backend(options: ServeOptions, plan: ServerPlan) -> Iterator[tuple[ScoringBackend, Callable[[], None]]]:
    """Runs the scoring back end during the block. Yields it, and a function that checks its model server's health."""
    if not options.ray:
        # A model server in this process needs no health check.
        yield InlineRewards(SlicedModels(ModelServer(plan))), lambda: None
        return

    with ExitStack() as stack:
        say("Starting the Ray actors.")
        with needs_extra("train"):
            if options.cluster:
                stack.enter_context(cluster_ray(options.cluster))
            else:
                stack.enter_context(local_ray(_count_local_actors(options, plan), _OBJECT_STORE_BYTES))

        # These modules import Ray, which is an optional dependency.
        from capcritic.reward_server.backends.pool import RayRewards
        from capcritic.services.cluster.pools import run_actor_pools

        pools = stack.enter_context(run_actor_pools(options.cluster, options.reward_actors, plan, _MAX_CALLS_PER_ACTOR))
        backend = RayRewards(pools.scorers, SlicedModels(pools.models), sends_photos=options.cluster is not None)
        with closing(backend):
            yield backend, pools.check_models


def _count_local_actors(options: ServeOptions, plan: ServerPlan) -> int:
    """Returns the number of actors that a local Ray has to run, which is the number of CPUs that it needs."""
    reward_actors = options.reward_actors or 1
    model_actors = plan.replicas if plan.rewards else 0
    return reward_actors + model_actors
