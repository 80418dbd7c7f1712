"""What one RL step's rewards cost each part of a cluster, in seconds of one core. Usage: cluster_costs.py [DATA]"""

import os
import random
import sys
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import psutil

from benchmarks.corpus import IMAGES_IN_A_STEP, load_corpus, step_request
from capcritic.embedder.serving.models import ServerPlan
from capcritic.reward_server.rewards.registry import find_rewards
from capcritic.reward_server.scoring.prepared_set import prepare_set
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.reward_server.sets.stored_form import named
from capcritic.services.cluster.guarded_ray import local_ray

# A reward, its settings, and the steps that are timed.
ROWS: list[tuple[str, dict[str, str], int]] = [
    ("cider", {}, 500),
    *((name, {"precision": each}, 12) for name in ("hinge", "soft_match") for each in ("float32", "int8")),
]


def costs_of(name: str, settings: dict[str, str], steps: int, corpus: list[list[str]]) -> str:
    from capcritic.embedder.serving.replicas import RayModels
    from capcritic.reward_server.backends.pool import RayRewards
    from capcritic.services.cluster.pools import started_pools

    rng, rewards, seen = random.Random(0), find_rewards([name], {name: settings}), set[str]()
    references = {str(image): captions for image, captions in enumerate(corpus)}
    plan = ServerPlan([*rewards.values()], cache_mib=2048)
    with started_pools(None, 1, plan) as pools, closing(RayRewards(pools.scorers, pools.models)) as pool:
        stored = pool.add(pool.store(prepare_set(named(CaptionSet.of(references)), rewards, pools.models)))
        actors = [pool.dispatcher, *([pools.models.dispatcher] if isinstance(pools.models, RayModels) else [])]
        ids = [each.map("__ray_call__", [(lambda _: os.getpid(),)], 60)[0] for each in actors]
        processes = [psutil.Process(each) for each in (os.getpid(), *ids)]

        requests, trips = [step_request(corpus, seen, rng, name, stored) for _ in range(steps)], []
        for request in requests:  # So that the references are cached, and the captions are not.
            items = [item.model_copy(update={"captions": ["a", "a"], "ended": None}) for item in request.items]
            pool.submit(request.model_copy(update={"items": items})).result()
        before = [sum(each.cpu_times()[:2]) for each in processes]
        for request in requests:
            started = time.perf_counter()
            pool.submit(request).result()
            trips.append(time.perf_counter() - started)
        costs = [(sum(each.cpu_times()[:2]) - then) / steps for each, then in zip(processes, before, strict=True)]
        times = "".join(f"{1000 * each:12.1f}" for each in (median(trips), *costs))
        return f"{times:48}   " + ", ".join(f"{each.memory_full_info().uss / 2**20:.0f}" for each in processes[1:])


def main() -> None:
    title, corpus = load_corpus(Path(sys.argv[1]) if sys.argv[1:] else None, random.Random(0))
    print(f"{title}: a step of {IMAGES_IN_A_STEP} images, with 5 new captions each. References are cached.")
    columns = "".join(f"{each:>12}" for each in ("round trip", "learner", "scorer", "embedder"))
    print(f"{'ms of a core':20}{columns}   the actors' MiB (USS)")
    with local_ray(cpus=2, shared_bytes=2**28):
        for name, settings, steps in ROWS:
            print(f"{' '.join([name, *settings.values()]):20}{costs_of(name, settings, steps, corpus)}", flush=True)


if __name__ == "__main__":
    main()
