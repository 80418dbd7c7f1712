"""A reference set of COCO's size: its build against pycocoevalcap's, its memory, and its cost per caption. Linux only.

Usage: python -m benchmarks.large_set [DATA]. Its references are DATA's, spliced, so that they have new n-grams.
"""

import os
import random
import sys
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import psutil
from pycocoevalcap.cider.cider_scorer import CiderScorer

from benchmarks.corpus import IMAGES_IN_A_STEP, SAMPLES, load_corpus, prepared_set, spliced, step_request
from capcritic.common.messages import ScoreRequest
from capcritic.embedder.serving.models import ServerPlan
from capcritic.embedder.serving.server import NO_MODELS
from capcritic.reward_server.scoring.answers import score
from capcritic.reward_server.scoring.prepared_set import PreparedSet
from capcritic.services.cluster.guarded_ray import local_ray

IMAGES, ACTORS, STEPS = 123_000, 4, 300
MIB = 2**20

Corpus = list[list[str]]


def build(corpus: Corpus) -> PreparedSet:
    return prepared_set({str(image): texts for image, texts in enumerate(corpus)})


def peer_seconds(corpus: Corpus) -> float:
    """It makes the references' vectors only while it scores, so it is given empty captions, which cost nothing."""
    started, scorer = time.process_time(), CiderScorer()
    for references in corpus:
        scorer += ("", references)
    scorer.compute_doc_freq()
    scorer.compute_cider()
    return time.process_time() - started


def requests_for(corpus: Corpus, built: PreparedSet, rng: random.Random) -> list[ScoreRequest]:
    return [step_request(corpus, set(), rng, "cider", built.name) for _ in range(STEPS)]


def microseconds_a_caption(sets: list[tuple[PreparedSet, list[ScoreRequest]]]) -> list[float]:
    seconds: list[list[float]] = [[] for _ in sets]
    for first in range(0, STEPS, 50):  # In long turns, so that the small set has the processor's caches to itself.
        for taken, (built, requests) in zip(seconds, sets, strict=True):
            for request in requests[first : first + 50]:
                started = time.perf_counter()
                score(request, built, NO_MODELS)
                taken.append(time.perf_counter() - started)
    return [1e6 * median(taken) / (IMAGES_IN_A_STEP * SAMPLES) for taken in seconds]


def report_memory(small: PreparedSet, large: PreparedSet, requests: list[ScoreRequest]) -> None:
    with local_ray(cpus=ACTORS, shared_bytes=large.nbytes):
        import ray

        from capcritic.reward_server.backends.pool import RayRewards
        from capcritic.services.cluster.pools import started_pools

        with (
            started_pools(None, ACTORS, ServerPlan(())) as pools,
            closing(RayRewards(pools.scorers, NO_MODELS)) as pool,
        ):
            while len(pool.dispatcher.roster.ready()) < ACTORS:
                time.sleep(0.5)
            ids = set(pool.dispatcher.map("__ray_call__", [(lambda _: os.getpid(),)] * 8 * ACTORS, 60))
            assert len(ids) == ACTORS

            def private_after(built: PreparedSet, items: list[ScoreRequest]) -> float:
                name = pool.add(pool.store(built))
                for start in range(0, len(items), ACTORS):  # Each actor gets a share.
                    joined = [item for request in items[start : start + ACTORS] for item in request.items]
                    pool.submit(items[0].model_copy(update={"items": joined, "reference_set": name})).result()
                memory = [psutil.Process(each).memory_info() for each in ids]
                return sum(each.rss - each.shared for each in memory) / ACTORS / MIB

            known = [item.model_copy(update={"image_id": "0"}) for item in requests[0].items]
            before = private_after(small, [requests[0].model_copy(update={"items": known})] * 40)
            after = private_after(large, requests)
            stored = pool.store(large).reference
            shared = ray.experimental.get_object_locations([stored])[stored]["object_size"] / MIB
    print(f"memory: {shared:.0f} MiB a node, shared. Each of {ACTORS} actors has {before:.1f} MiB of its own before it")
    print(f"uses the set, and {after:.1f} after")


def main() -> None:
    rng = random.Random(0)
    title, corpus = load_corpus(Path(sys.argv[1]) if sys.argv[1:] else None, rng)
    grown = [[spliced(text, corpus, rng) for text in (corpus[n % len(corpus)] * 5)[:5]] for n in range(IMAGES)]
    small, started = build(corpus), time.process_time()
    large, ours = build(grown), time.process_time() - started
    requests = requests_for(grown, large, rng)
    costs = microseconds_a_caption([(small, requests_for(corpus, small, rng)), (large, requests)])
    print(f"{IMAGES:,} images with 5 references each, from {title}'s {len(corpus):,}")
    print(f"a caption: {costs[1]:.1f} microseconds, against {costs[0]:.1f}: {costs[1] / costs[0]:.2f} times as long")
    report_memory(small, large, requests)
    theirs = peer_seconds(grown)
    print(f"building: {ours:.1f} s of a core, against pycocoevalcap's {theirs:.0f}: {ours / theirs:.3f} of its time")


if __name__ == "__main__":
    main()
