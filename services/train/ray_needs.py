"""What a run needs of Ray: a local one or a cluster, the reward pools on it, and room for its learners."""

import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from capcritic.common.console import say
from capcritic.common.errors import SettingError
from capcritic.services.cluster.guarded_ray import cluster_ray, local_ray
from capcritic.services.recipes import Recipe
from capcritic.services.train.backends import BackendPlan
from capcritic.services.train.data import TrainingData

if TYPE_CHECKING:
    from capcritic.common.actors.placement import Placement

_BYTES_FOR_VECTORS = 128 * 2**20
# A set takes about 20 for English, and 25 for a script whose every character is a token.
_SET_BYTES_PER_TEXT_BYTE = 25


@dataclass(frozen=True)
class Learners:
    count: int
    device: str
    """auto, cpu or cuda."""

    def require_fitting(self, recipe: Recipe, left_open: Collection[str]) -> None:
        if self.device not in ("auto", "cpu", "cuda"):
            raise SettingError("With --learners, Ray gives each its GPU, so --device is auto, cpu or cuda.")
        stages = {"xe": recipe.xe, "rl": recipe.rl}
        for name, stage in stages.items():
            if (
                stage.batch_size < (needed := self.count * stage.micro_batches)
                and f"{name}.batch_size" not in left_open
            ):
                raise SettingError(
                    f"{self.count} learners share each batch, so {name}.batch_size must be {needed} or more."
                )

    @property
    def placement(self) -> "Placement":
        from capcritic.common.actors.placement import Placement

        return Placement("learner", self.count, 0 if self.device == "cpu" else 1, self.device == "auto")


@contextmanager
def ray_for(
    plan: BackendPlan, actors: int | None, learners: Learners | None, shared_bytes: int
) -> Iterator[BackendPlan]:
    """Gives the plan with its pools. A run that needs no Ray gets none."""
    with ExitStack() as started:
        cluster, with_pools = plan.cluster, plan.name == "ray"
        has_models = with_pools and bool(plan.server.rewards)
        if cluster:
            started.enter_context(cluster_ray(cluster))
        elif with_pools or learners:
            scorers, replicas = (actors or 1) * with_pools, plan.server.replicas * has_models
            servers = f" and {replicas} embedding server(s) on {plan.server.device}" if has_models else ""
            say(f"Starting a local Ray with {scorers} reward actor(s){servers}.")
            cpus = scorers + replicas + (learners.count if learners else 0)
            started.enter_context(local_ray(cpus, shared_bytes, torch.cuda.device_count() if learners else 0))
        if cluster or with_pools or learners:
            started.enter_context(_sent_whole(plan))
        if learners:
            learners.placement.require_room(cluster.patience_seconds if cluster else 0)
        if with_pools:
            from capcritic.services.cluster.pools import started_pools

            plan = replace(plan, pools=started.enter_context(started_pools(cluster, actors, plan.server)))
            if learners:  # The pools may have taken the room.
                learners.placement.require_room()
        yield plan


@contextmanager
def _sent_whole(plan: BackendPlan) -> Iterator[None]:
    """An actor may be unable to import a reward that was given as an object, so the object's code is sent with it."""
    from ray import cloudpickle

    given = {sys.modules.get(origin.module or "") for origin in plan.user_code}
    with ExitStack() as registered:
        for module in (each for each in given if each and "-packages" not in getattr(each, "__file__", "-packages")):
            cloudpickle.register_pickle_by_value(module)
            registered.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def shared_bytes_for(data: TrainingData, plan: BackendPlan, image_vector_size: int) -> int:
    photos = [photo for members in data.photos.values() for photo in members]
    sets = _SET_BYTES_PER_TEXT_BYTE * sum(
        len(" ".join(each.example.captions).encode(errors="replace")) for each in photos
    )
    if any("image_vectors" in reward.needs for reward in plan.rewards.values()):  # The sets go in again, with those.
        sets += sets + 4 * image_vector_size * len(photos)
    return sets + _BYTES_FOR_VECTORS * bool(plan.server.rewards)
