"""Connects a run to what computes its rewards: this process, Ray's actors or a service."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING

from capcritic.common.console import say
from capcritic.common.errors import SettingError, needs_extra
from capcritic.common.messages import RewardBackend
from capcritic.embedder.serving.models import ServerPlan
from capcritic.embedder.serving.server import ModelServer
from capcritic.learner.training.learner_group import LearnerGroup
from capcritic.learner.training.run_log import Observer
from capcritic.reward_server.backends.inline import InlineRewards
from capcritic.reward_server.backends.remote import RemoteRewards, is_service_url
from capcritic.reward_server.http.bodies import ServiceInfo
from capcritic.reward_server.http.client import RewardClient
from capcritic.reward_server.rewards.base import Reward, UserCode, get_user_code, needed_columns, remote_models
from capcritic.reward_server.rewards.settings import server_settings
from capcritic.reward_server.rewards.traits import shares_state
from capcritic.reward_server.rewards.user_rewards import is_user_reward
from capcritic.reward_server.scoring.answers import SCORER_VERSION
from capcritic.reward_server.scoring.prepared_set import PreparedReward, PreparedSet, prepare_set
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.services.cluster.guarded_ray import Cluster

if TYPE_CHECKING:
    from capcritic.services.cluster.pools import Pools

# This leaves a service the time to restart, or to prepare a reward.
_WAIT_SECONDS = 600
Publisher = Callable[[CaptionSet, Mapping[str, Reward], str], str]
"""A function that makes a set available for scoring, and returns the set's name.

It takes the set, the rewards to prepare the set for, and a label for people to read.
"""


@dataclass(frozen=True)
class BackendPlan:
    """Where a run's rewards and their models run."""

    name: str
    """The back end: `ray`, `inline` or a service's URL."""
    rewards: Mapping[str, Reward]
    """The rewards that RL trains on."""
    server: ServerPlan
    """The plan for starting the model server."""
    service: ServiceInfo | None = None
    """The service's description of itself, if the back end is a URL."""
    cluster: Cluster | None = None
    pools: "Pools | None" = None
    """The pools of Ray actors, once they have started."""

    @property
    def models_share_learner_cpu(self) -> bool:
        """Whether the rewards' models run on the CPU of the learner's own machine."""
        has_local_models = any(len(reward.models) > len(remote_models(reward)) for reward in self.server.rewards)
        return has_local_models and self.server.device == "cpu" and self.cluster is None

    @property
    def user_code(self) -> list[UserCode]:
        """Where each of the user's own rewards came from."""
        origins = [get_user_code(reward) for reward in self.rewards.values()]
        return [origin for origin in origins if origin is not None]

    @property
    def needs_whole_sets(self) -> bool:
        """Whether the sets must also have the photos, the columns and the references as they were written."""
        if needed_columns(self.rewards.values()):
            return True
        return any(is_user_reward(name) or "photo" in reward.needs for name, reward in self.rewards.items())

    def log_judge_usage(self) -> None:
        """Prints what each remote judge has cost. Its client does so too, but an actor's output is not shown."""
        if self.pools is None:
            return
        for name, reward in self.rewards.items():
            for model in remote_models(reward):
                say(f"The judge of {name} so far: {self.pools.usage(model).describe()}.")

    def observers(self, run: str) -> list[Observer]:
        """Returns the callback that exports the learner's metrics to Prometheus, if there is a cluster."""
        if self.cluster is None:
            return []
        from capcritic.services.cluster.learner_metrics import LearnerMetrics

        return [LearnerMetrics(run)]


def parse_backend_name(name: str) -> str:
    """Returns the checked value of `--rewards`. It must not import Ray, whose guards are not set yet."""
    if is_service_url(name):
        return name
    if name.lower() not in ("ray", "inline"):
        raise SettingError(f"--rewards (backend=) is ray, inline or a service's URL, not '{name}'. See --reward.")
    with needs_extra("train"):
        if name.lower() == "ray" and find_spec("ray") is None:
            raise ModuleNotFoundError(name="ray")
    return name.lower()


def require_service(url: str, rewards: Mapping[str, Reward]) -> ServiceInfo:
    """Returns the service's description. Raises unless it answers and serves these rewards with these settings."""
    for name in rewards:
        if is_user_reward(name):
            raise SettingError(
                f"A reward service runs no code of its clients, so {name} needs --rewards ray or inline."
            )

    with RewardClient(url, deadline=15) as client:
        info = client.info()
    for name, reward in rewards.items():
        if name not in info.rewards:
            raise SettingError(f"{url} does not serve {name}. Start it with --rewards cider,{name}.")
        for key, recipe_value in server_settings(reward).items():
            served_value = info.settings.get(name, {}).get(key)
            if served_value != recipe_value:
                raise SettingError(f"{url} has {name}.{key} = {served_value!r}, but the recipe has {recipe_value!r}.")
    return info.model_copy(update={"scorer_version": SCORER_VERSION})


@contextmanager
def reward_backend(plan: BackendPlan, team: LearnerGroup) -> Iterator[tuple[RewardBackend, Publisher]]:
    """Yields the back end that scores requests, and the function that publishes a reference set to that back end."""
    if plan.service:
        say(f"Sending the reference sets to {plan.name}.")
        with closing(RemoteRewards(plan.name, _WAIT_SECONDS, plan.service)) as service:
            yield service, lambda data, rewards, label: service.upload(data, label)
        return

    models = plan.pools.models if plan.pools else ModelServer(plan.server)
    shared_by_set: dict[str | None, dict[str, PreparedReward]] = {}

    def prepare(data: CaptionSet, rewards: Mapping[str, Reward]) -> PreparedSet:
        prepared = prepare_set(data, rewards, models, shared_by_set.get(data.ranked_as))
        # Only the states that another split may use are kept, so that the rest can be freed once the set is sent.
        shared = {name: entry for name, entry in prepared.rewards.items() if shares_state(entry.reward)}
        shared_by_set[data.name] = shared
        return prepared

    if plan.pools is None:
        inline = InlineRewards(models)
        yield inline, lambda data, rewards, label: inline.add(prepare(data, rewards))
        return

    from capcritic.reward_server.backends.pool import RayRewards

    with closing(RayRewards(plan.pools.scorers, models, sends_photos=plan.cluster is not None)) as pool:

        def publish(data: CaptionSet, rewards: Mapping[str, Reward], label: str) -> str:
            # One learner prepares each set, so that a node holds one copy however many learners there are.
            stored = team.run_on_rank_zero(lambda: pool.store(prepare(data, rewards)))
            return pool.add(stored)

        yield pool, publish
