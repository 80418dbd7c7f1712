"""What a run needs of Ray: a local one or a cluster, the reward pools on it, and room for its learners."""

import json
import sys
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING

import torch

from capcritic.common.console import say
from capcritic.common.errors import SettingError
from capcritic.learner.user_captioner import UserCaptioner
from capcritic.services.cluster.guarded_ray import cluster_ray, local_ray
from capcritic.services.recipes import Recipe
from capcritic.services.train.backends import BackendPlan
from capcritic.services.train.data import TrainingData

if TYPE_CHECKING:
    from capcritic.common.actors.placement import Placement

_BYTES_FOR_VECTORS = 128 * 2**20
# For each byte of text, a set takes about 20 bytes in English, and 25 in a script whose every character is a token.
_SET_BYTES_PER_TEXT_BYTE = 25


@dataclass(frozen=True)
class Learners:
    """The data-parallel learners that `--learners` asks for."""

    count: int
    device: str
    """The kind of device: `auto`, `cpu` or `cuda`."""

    def require_large_enough_batches(self, recipe: Recipe, left_open: Collection[str]) -> None:
        """Raises if a batch is too small to share. A setting in `left_open` will be fitted, so it is not checked."""
        if self.device not in ("auto", "cpu", "cuda"):
            raise SettingError("With --learners, Ray gives each its GPU, so --device is auto, cpu or cuda.")
        stages = {"xe": recipe.xe, "rl": recipe.rl}
        for name, stage in stages.items():
            needed = self.count * stage.micro_batches
            if stage.batch_size < needed and f"{name}.batch_size" not in left_open:
                raise SettingError(
                    f"{self.count} learners share each batch, so {name}.batch_size must be {needed} or more."
                )

    @property
    def placement(self) -> "Placement":
        from capcritic.common.actors.placement import Placement

        gpus_per_learner = 0 if self.device == "cpu" else 1
        can_do_without_gpus = self.device == "auto"
        return Placement("learner", self.count, gpus_per_learner, can_do_without_gpus)


@contextmanager
def start_ray_for_run(
    plan: BackendPlan,
    actors: int | None,
    learners: Learners | None,
    shared_bytes: int,
    user_captioner: UserCaptioner | None,
) -> Iterator[BackendPlan]:
    """Starts or joins Ray, and yields the plan with its actor pools. A run that needs no Ray gets none."""
    cluster = plan.cluster
    needs_pools = plan.name == "ray"
    if not (cluster or needs_pools or learners):
        yield plan
        return

    with ExitStack() as started:
        if cluster:
            started.enter_context(cluster_ray(cluster))
        else:
            started.enter_context(_start_local_ray(plan, actors, learners, shared_bytes))
        started.enter_context(_pickling_user_code_by_value(plan, user_captioner))
        if learners:
            learners.placement.require_resources(cluster.resource_wait_seconds if cluster else 0)
        if needs_pools:
            from capcritic.services.cluster.pools import run_actor_pools

            pools = started.enter_context(run_actor_pools(cluster, actors, plan.server))
            plan = replace(plan, pools=pools)
            if learners:
                # The pools may have taken the room that the learners had.
                learners.placement.require_resources()
        yield plan


def _start_local_ray(
    plan: BackendPlan, actors: int | None, learners: Learners | None, shared_bytes: int
) -> AbstractContextManager[object]:
    """Returns a private Ray with one CPU for each actor and learner."""
    scorer_count = 0
    model_server_count = 0
    if plan.name == "ray":
        scorer_count = actors or 1
        model_server_count = plan.server.replicas if plan.server.rewards else 0
    servers = f" and {model_server_count} embedding server(s) on {plan.server.device}" if model_server_count else ""
    say(f"Starting a local Ray with {scorer_count} reward actor(s){servers}.")

    learner_count = learners.count if learners else 0
    gpu_count = torch.cuda.device_count() if learners else 0
    return local_ray(scorer_count + model_server_count + learner_count, shared_bytes, gpu_count)


@contextmanager
def _pickling_user_code_by_value(plan: BackendPlan, user_captioner: UserCaptioner | None) -> Iterator[None]:
    """Sends the code of a reward or captioner that was passed as an object, since actors may not have its file."""
    from ray import cloudpickle

    module_names = [origin.module for origin in plan.user_code]
    if user_captioner:
        module_names.append(user_captioner.object_module)

    modules = {sys.modules.get(name) for name in module_names if name}
    with ExitStack() as registered:
        for module in modules:
            file = getattr(module, "__file__", None)
            # An installed package is on every node, and code without a file is pickled by value anyway.
            if file and "-packages" not in file:
                cloudpickle.register_pickle_by_value(module)
                registered.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def object_store_bytes(data: TrainingData, plan: BackendPlan, image_vector_size: int) -> int:
    """Returns how large Ray's object store must be to hold the run's sets."""
    examples = [photo.example for photo in chain.from_iterable(data.photos.values())]
    text_bytes = sum(len(" ".join(example.captions).encode(errors="replace")) for example in examples)
    set_bytes = _SET_BYTES_PER_TEXT_BYTE * text_bytes
    if any("image_vectors" in reward.needs for reward in plan.rewards.values()):
        # The sets are stored a second time, with the images' float32 vectors.
        set_bytes = 2 * set_bytes + 4 * image_vector_size * len(examples)

    column_bytes = sum(len(json.dumps(dict(example.columns))) for example in examples if example.columns)
    vector_bytes = _BYTES_FOR_VECTORS if plan.server.rewards else 0
    return set_bytes + column_bytes + vector_bytes
