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
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.reward_server.sets.stored_form import named
from capcritic.services.cluster.guarded_ray import local_ray

STEPS = {"cider": 500, "hinge": 20}


def main() -> None:
    rng, rewards, seen = random.Random(0), find_rewards(STEPS, {}), set[str]()
    title, corpus = load_corpus(Path(sys.argv[1]) if sys.argv[1:] else None, rng)
    references = {str(image): captions for image, captions in enumerate(corpus)}
    plan = ServerPlan([rewards["hinge"]], cache_mib=2048)
    with local_ray(cpus=2, shared_bytes=2**28):
        from capcritic.embedder.serving.replicas import RayModels
        from capcritic.reward_server.backends.pool import RayRewards
        from capcritic.services.cluster.pools import started_pools

        with started_pools(None, 1, plan) as pools, closing(RayRewards(pools.scorers, pools.models)) as pool:
            assert isinstance(pools.models, RayModels)
            name = pool.add(pool.store(named(CaptionSet.of(references)).prepared(rewards, pools.models)))
            actors = (pool.dispatcher, pools.models.dispatcher)
            ids = [each.map("__ray_call__", [(lambda _: os.getpid(),)], 60)[0] for each in actors]
            processes = [psutil.Process(each) for each in (os.getpid(), *ids)]

            print(f"{title}: a step of {IMAGES_IN_A_STEP} images, with 5 new captions each. References are cached.")
            print(f"{'reward':8} {'round trip, ms':>15} {'learner':>9} {'scorer':>9} {'embedder':>9}  (ms of a core)")
            for reward, steps in STEPS.items():
                first, *requests = (step_request(corpus, seen, rng, reward, name) for _ in range(steps + 1))
                pool.submit(first).result()
                for request in requests if reward == "hinge" else ():
                    texts = [text for item in request.items for text in references[item.image_id]]
                    pools.models.encode(rewards["hinge"].models[0], (), texts)
                before, trips = [sum(each.cpu_times()[:2]) for each in processes], []
                for request in requests:
                    started = time.perf_counter()
                    pool.submit(request).result()
                    trips.append(time.perf_counter() - started)
                costs = [
                    (sum(each.cpu_times()[:2]) - then) / steps for each, then in zip(processes, before, strict=True)
                ]
                print(f"{reward:8} {1000 * median(trips):15.1f}" + "".join(f" {1000 * each:9.1f}" for each in costs))
            sizes = (f"{each.memory_full_info().uss / 2**20:.0f} MiB" for each in processes[1:])
            print("Memory (USS) of a scorer and of an embedder:", *sizes)


if __name__ == "__main__":
    main()
