"""Measures a reference set of COCO's size: its cost for each caption, its memory, and the time that it takes to build.

Usage: python -m benchmarks.large_set [DATA]. It runs only on Linux.

The large set's references are spliced together from those in DATA, so that they have new n-grams.
"""

import os
import random
import sys
import time
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

import psutil
from pycocoevalcap.cider.cider_scorer import CiderScorer

from benchmarks.corpus import (
    IMAGES_PER_STEP,
    SAMPLES_PER_IMAGE,
    Corpus,
    build_step_request,
    load_corpus,
    prepare_reference_set,
    splice_caption,
)
from capcritic.common.messages import ScoreItem, ScoreRequest
from capcritic.embedder.serving.models import ServerPlan
from capcritic.embedder.serving.server import NO_MODELS
from capcritic.reward_server.scoring.answers import score
from capcritic.reward_server.scoring.prepared_set import PreparedSet
from capcritic.services.cluster.guarded_ray import local_ray

if TYPE_CHECKING:
    from capcritic.reward_server.backends.pool import RayRewards

LARGE_SET_IMAGES = 123_000
REFERENCES_PER_IMAGE = 5
ACTORS = 4
STEPS = 300
# The two sets take long turns, so that the small one has the processor's caches to itself.
STEPS_PER_TURN = 50
WARM_UP_STEPS = 40
# With this many calls for each actor, every actor gets at least one.
PROCESS_ID_CALLS_PER_ACTOR = 8
ACTOR_TIMEOUT_SECONDS = 60
MIB = 2**20


def grow_corpus(corpus: Corpus, rng: random.Random) -> Corpus:
    """Returns a corpus of COCO's size, whose references are spliced from those of a smaller one."""
    large_corpus = []
    for image in range(LARGE_SET_IMAGES):
        # An image with too few references repeats them.
        repeated_references = corpus[image % len(corpus)] * REFERENCES_PER_IMAGE
        large_corpus.append([splice_caption(text, corpus, rng) for text in repeated_references[:REFERENCES_PER_IMAGE]])
    return large_corpus


def build_set(corpus: Corpus) -> PreparedSet:
    return prepare_reference_set({str(image): texts for image, texts in enumerate(corpus)})


def time_pycocoevalcap_build(corpus: Corpus) -> float:
    """Returns the CPU seconds that pycocoevalcap takes to build the document frequencies and the references' vectors.

    It builds the vectors only while it scores, so it is given empty captions, which cost nothing to score.
    """
    started = time.process_time()
    scorer = CiderScorer()
    for references in corpus:
        scorer += ("", references)
    scorer.compute_doc_freq()
    scorer.compute_cider()
    return time.process_time() - started


def make_requests(corpus: Corpus, reference_set: PreparedSet, rng: random.Random) -> list[ScoreRequest]:
    return [build_step_request(corpus, set(), rng, "cider", reference_set.name) for _ in range(STEPS)]


def time_requests(reference_set: PreparedSet, requests: list[ScoreRequest]) -> list[float]:
    """Returns the seconds that each request takes to score in this process."""
    seconds = []
    for request in requests:
        started = time.perf_counter()
        score(request, reference_set, NO_MODELS)
        seconds.append(time.perf_counter() - started)
    return seconds


def report_caption_cost(
    small_set: PreparedSet,
    small_requests: list[ScoreRequest],
    large_set: PreparedSet,
    large_requests: list[ScoreRequest],
) -> None:
    """Prints the time that one caption takes against the large set, beside its time against the small one."""
    small_seconds = []
    large_seconds = []
    for start in range(0, STEPS, STEPS_PER_TURN):
        turn = slice(start, start + STEPS_PER_TURN)
        small_seconds += time_requests(small_set, small_requests[turn])
        large_seconds += time_requests(large_set, large_requests[turn])

    captions_per_step = IMAGES_PER_STEP * SAMPLES_PER_IMAGE
    small_cost = 1e6 * median(small_seconds) / captions_per_step
    large_cost = 1e6 * median(large_seconds) / captions_per_step
    ratio = large_cost / small_cost
    print(f"a caption: {large_cost:.1f} microseconds, against {small_cost:.1f}: {ratio:.2f} times as long")


def find_actor_processes(backend: "RayRewards") -> list[psutil.Process]:
    """Waits until all the reward actors are ready, and returns their processes."""
    while len(backend.dispatcher.membership.ready()) < ACTORS:
        time.sleep(0.5)

    calls = [(lambda _: os.getpid(),)] * (PROCESS_ID_CALLS_PER_ACTOR * ACTORS)
    process_ids = set(backend.dispatcher.map("__ray_call__", calls, ACTOR_TIMEOUT_SECONDS))
    assert len(process_ids) == ACTORS
    return [psutil.Process(process_id) for process_id in process_ids]


def score_on_every_actor(backend: "RayRewards", reference_set: PreparedSet, requests: list[ScoreRequest]) -> None:
    """Scores the requests against a set. They are merged into larger ones, so that each actor gets a part."""
    set_name = backend.add(backend.store(reference_set))
    for start in range(0, len(requests), ACTORS):
        items: list[ScoreItem] = []
        for request in requests[start : start + ACTORS]:
            items.extend(request.items)
        merged_request = requests[0].model_copy(update={"items": items, "reference_set": set_name})
        backend.submit(merged_request).result()


def mean_private_mib(processes: list[psutil.Process]) -> float:
    """Returns the mean resident memory that the processes do not share."""
    private_bytes = 0
    for process in processes:
        memory = process.memory_info()
        private_bytes += memory.rss - memory.shared
    return private_bytes / len(processes) / MIB


def report_memory(small_set: PreparedSet, large_set: PreparedSet, large_requests: list[ScoreRequest]) -> None:
    """Prints the large set's size in Ray's object store, and each actor's own memory before and after it uses it."""
    # The actors first score against the small set, so that what any scoring allocates is not blamed on the large one.
    warm_up_items = [item.model_copy(update={"image_id": "0"}) for item in large_requests[0].items]
    warm_up_request = large_requests[0].model_copy(update={"items": warm_up_items})

    with local_ray(cpus=ACTORS, shared_bytes=large_set.nbytes):
        # Ray must not be imported until `local_ray` has set its guards.
        import ray

        from capcritic.reward_server.backends.pool import RayRewards
        from capcritic.services.cluster.pools import run_actor_pools

        with (
            run_actor_pools(None, ACTORS, ServerPlan(())) as pools,
            closing(RayRewards(pools.scorers, NO_MODELS)) as backend,
        ):
            processes = find_actor_processes(backend)
            score_on_every_actor(backend, small_set, [warm_up_request] * WARM_UP_STEPS)
            mib_before = mean_private_mib(processes)
            score_on_every_actor(backend, large_set, large_requests)
            mib_after = mean_private_mib(processes)

            object_ref = backend.store(large_set).reference
            locations = ray.experimental.get_object_locations([object_ref])
            shared_mib = locations[object_ref]["object_size"] / MIB

    print(
        f"memory: {shared_mib:.0f} MiB a node, shared. Each of {ACTORS} actors has {mib_before:.1f} MiB of its own "
        f"before it\nuses the set, and {mib_after:.1f} after"
    )


def main() -> None:
    rng = random.Random(0)
    data_path = Path(sys.argv[1]) if len(sys.argv) > 1 else None
    corpus_name, small_corpus = load_corpus(data_path, rng)
    large_corpus = grow_corpus(small_corpus, rng)

    small_set = build_set(small_corpus)
    started = time.process_time()
    large_set = build_set(large_corpus)
    build_seconds = time.process_time() - started

    large_requests = make_requests(large_corpus, large_set, rng)
    small_requests = make_requests(small_corpus, small_set, rng)

    print(
        f"{LARGE_SET_IMAGES:,} images with {REFERENCES_PER_IMAGE} references each, "
        f"from {corpus_name}'s {len(small_corpus):,}"
    )
    report_caption_cost(small_set, small_requests, large_set, large_requests)
    report_memory(small_set, large_set, large_requests)

    peer_seconds = time_pycocoevalcap_build(large_corpus)
    print(
        f"building: {build_seconds:.1f} s of a core, against pycocoevalcap's {peer_seconds:.0f}: "
        f"{build_seconds / peer_seconds:.3f} of its time"
    )


if __name__ == "__main__":
    main()
