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
from capcritic.common.tokenizer import TRAINING_TOKENIZER
from capcritic.embedder.sentences import ServerPlan
from capcritic.embedder.server import load_sentence_encoder
from capcritic.reward_server.hinge.ranking import Ranker, Ranking
from capcritic.reward_server.hinge.settings import HINGE, HingeSettings
from capcritic.reward_server.reference_set import ReferenceSet
from capcritic.services.local_ray import local_ray

STEPS = {"cider": 500, HINGE: 20}


def main() -> None:
    rng, hinge, seen = random.Random(0), HingeSettings(), set[str]()
    title, corpus = load_corpus(Path(sys.argv[1]) if sys.argv[1:] else None, rng)
    references = {str(image): captions for image, captions in enumerate(corpus)}
    plan = ServerPlan(hinge, load_sentence_encoder(hinge).fingerprint(), "cpu", 1, cache_mib=2048)
    with local_ray(cpus=2, shared_bytes=2**28):
        from capcritic.reward_server.pool import RayRewards
        from capcritic.services.cluster.pools import started_pools

        with started_pools(None, 1, plan) as pools, closing(RayRewards(pools.scorers, pools.embedder)) as pool:
            assert pools.embedder is not None
            ranker = Ranker.fit(references, None, TRAINING_TOKENIZER, hinge, pools.embedder)
            ranking = Ranking.build(ranker, references, None, TRAINING_TOKENIZER)
            name = pool.add(pool.store(ReferenceSet.build(references).with_ranking(ranking)))
            actors = (pool.dispatcher, pools.embedder.dispatcher)
            ids = [each.map("__ray_call__", [(lambda _: os.getpid(),)], 60)[0] for each in actors]
            processes = [psutil.Process(each) for each in (os.getpid(), *ids)]

            print(f"{title}: a step of {IMAGES_IN_A_STEP} images, with 5 new captions each. References are cached.")
            print(f"{'reward':8} {'round trip, ms':>15} {'learner':>9} {'scorer':>9} {'embedder':>9}  (ms of a core)")
            for reward, steps in STEPS.items():
                first, *requests = (step_request(corpus, seen, rng, reward, name) for _ in range(steps + 1))
                pool.submit(first).result()
                for request in requests if reward == HINGE else ():
                    texts = [text for item in request.items for text in references[item.image_id]]
                    pools.embedder.embed((), texts)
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
