"""Measures the CPU time that one RL step's rewards cost the learner, the scorer and the embedder of a cluster.

Usage: python -m benchmarks.cluster_costs [DATA]

The modules that import Ray are imported inside functions, because `local_ray` must set its guards first.
"""

import os
import random
import sys
import time
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, NamedTuple

import psutil

from benchmarks.corpus import IMAGES_PER_STEP, Corpus, build_step_request, load_corpus
from capcritic.common.messages import ScoreRequest
from capcritic.embedder.serving.models import ServerPlan
from capcritic.reward_server.rewards.registry import find_rewards
from capcritic.reward_server.scoring.prepared_set import prepare_set
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.reward_server.sets.stored_form import with_content_name
from capcritic.services.cluster.guarded_ray import local_ray

if TYPE_CHECKING:
    from capcritic.common.actors.dispatcher import Dispatcher
    from capcritic.reward_server.backends.pool import RayRewards

MIB = 2**20
ACTOR_TIMEOUT_SECONDS = 60


class Case(NamedTuple):
    """One row of the printed table."""

    reward: str
    settings: dict[str, str]
    timed_steps: int


class Costs(NamedTuple):
    """The measurements for one row of the printed table."""

    round_trip_seconds: float
    """The median wall-clock time of one step's request."""
    cpu_seconds: list[float]
    """The mean CPU time of one step in the learner, in the scorer, and in the embedder if there is one."""
    actor_bytes: list[int]
    """The unique set size (USS) of the scorer, and of the embedder if there is one."""


CASES = [
    Case("cider", {}, timed_steps=500),
    Case("hinge", {"precision": "float32"}, timed_steps=12),
    Case("hinge", {"precision": "int8"}, timed_steps=12),
    Case("soft_match", {"precision": "float32"}, timed_steps=12),
    Case("soft_match", {"precision": "int8"}, timed_steps=12),
]


def measure_case(case: Case, corpus: Corpus) -> Costs:
    """Starts one scorer, and an embedder if the reward needs one, and measures what the case's steps cost them."""
    from capcritic.embedder.serving.replicas import RayModels
    from capcritic.reward_server.backends.pool import RayRewards
    from capcritic.services.cluster.pools import run_actor_pools

    rewards = find_rewards([case.reward], {case.reward: case.settings})
    references = {str(image): captions for image, captions in enumerate(corpus)}
    plan = ServerPlan(list(rewards.values()), cache_mib=2048)

    with run_actor_pools(None, 1, plan) as pools, closing(RayRewards(pools.scorers, pools.models)) as backend:
        prepared = prepare_set(with_content_name(CaptionSet.from_references(references)), rewards, pools.models)
        set_name = backend.add(backend.store(prepared))

        actor_processes = [find_actor_process(backend.dispatcher)]
        if isinstance(pools.models, RayModels):
            actor_processes.append(find_actor_process(pools.models.dispatcher))

        rng = random.Random(0)
        seen_captions: set[str] = set()
        requests = [
            build_step_request(corpus, seen_captions, rng, case.reward, set_name) for _ in range(case.timed_steps)
        ]
        cache_references(backend, requests)
        return time_requests(backend, requests, actor_processes)


def find_actor_process(dispatcher: "Dispatcher") -> psutil.Process:
    """Returns the process of the only actor in a pool."""
    (process_id,) = dispatcher.map("__ray_call__", [(lambda _: os.getpid(),)], ACTOR_TIMEOUT_SECONDS)
    return psutil.Process(process_id)


def cache_references(backend: "RayRewards", requests: list[ScoreRequest]) -> None:
    """Sends each request with dummy captions, so that its references are cached and its real captions are not."""
    for request in requests:
        items = [item.model_copy(update={"captions": ["a", "a"], "ended": None}) for item in request.items]
        backend.submit(request.model_copy(update={"items": items})).result()


def time_requests(backend: "RayRewards", requests: list[ScoreRequest], actor_processes: list[psutil.Process]) -> Costs:
    """Sends the requests one after another. This process plays the part of the learner."""
    processes = [psutil.Process(), *actor_processes]
    cpu_seconds_before = [total_cpu_seconds(process) for process in processes]

    round_trips = []
    for request in requests:
        started = time.perf_counter()
        backend.submit(request).result()
        round_trips.append(time.perf_counter() - started)

    cpu_seconds_per_step = []
    for process, seconds_before in zip(processes, cpu_seconds_before, strict=True):
        cpu_seconds_per_step.append((total_cpu_seconds(process) - seconds_before) / len(requests))

    actor_bytes = [process.memory_full_info().uss for process in actor_processes]
    return Costs(median(round_trips), cpu_seconds_per_step, actor_bytes)


def total_cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def format_row(case: Case, costs: Costs) -> str:
    title = " ".join([case.reward, *case.settings.values()])
    times = "".join(f"{1000 * seconds:12.1f}" for seconds in (costs.round_trip_seconds, *costs.cpu_seconds))
    memory = ", ".join(f"{size / MIB:.0f}" for size in costs.actor_bytes)
    return f"{title:20}{times:48}   {memory}"


def main() -> None:
    data_path = Path(sys.argv[1]) if len(sys.argv) > 1 else None
    corpus_name, corpus = load_corpus(data_path, random.Random(0))

    print(f"{corpus_name}: a step of {IMAGES_PER_STEP} images, with 5 new captions each. References are cached.")
    headers = "".join(f"{header:>12}" for header in ("round trip", "learner", "scorer", "embedder"))
    print(f"{'ms of a core':20}{headers}   the actors' MiB (USS)")

    with local_ray(cpus=2, shared_bytes=256 * MIB):
        for case in CASES:
            costs = measure_case(case, corpus)
            print(format_row(case, costs), flush=True)


if __name__ == "__main__":
    main()
