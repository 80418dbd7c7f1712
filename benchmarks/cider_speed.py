"""Times CIDEr-D in capcritic, pycocoevalcap and sacreeos, and checks that their scores agree.

Each implementation gets batches of 250 new captions as strings, and runs on one thread.

Usage: python -m benchmarks.cider_speed [DATA]. Without DATA, it uses Flickr8k from ../shared/data, or else generated
text.
"""

import random
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

import numpy as np
from pycocoevalcap.cider.cider import Cider
from sacreeos.metric.cider_d import CiderD

from benchmarks.corpus import (
    IMAGES_PER_BATCH,
    SAMPLES_PER_IMAGE,
    Corpus,
    draw_unseen_batch,
    load_corpus,
    prepare_reference_set,
)
from capcritic.common.messages import ScoreItem, ScoreRequest
from capcritic.common.tokenizer import tokenizer_function
from capcritic.embedder.serving.server import NO_MODELS
from capcritic.reward_server.rewards.cider import CiderIndex, build_index, cider_d
from capcritic.reward_server.scoring.answers import score
from capcritic.reward_server.sets.caption_set import CaptionSet

ROUNDS = 8
BATCHES_PER_ROUND = 5
MAX_SCORE_DIFFERENCE = 1e-6
PEERS = ("pycocoevalcap", "sacreeos")

CaptionBatch = tuple[list[int], list[str]]
"""The image of each caption, as its position in the corpus, and the captions."""
BatchScorer = Callable[[list[int], list[str]], Sequence[float]]


def make_scorers(corpus: Corpus) -> dict[str, BatchScorer]:
    """Returns a function that scores a batch for each implementation, by its title in the printed table."""
    reference_set = prepare_reference_set({f"{image:09d}": texts for image, texts in enumerate(corpus)})
    _, cider_index = reference_set.rewards["cider"]
    sacreeos = CiderD(corpus_refss=corpus)

    def score_with_pycocoevalcap(images: list[int], captions: list[str]) -> Sequence[float]:
        references = {row: corpus[image] for row, image in enumerate(images)}
        candidates = {row: [caption] for row, caption in enumerate(captions)}
        _, scores = Cider().compute_score(references, candidates)
        return scores

    def score_with_sacreeos(images: list[int], captions: list[str]) -> Sequence[float]:
        references = [corpus[image] for image in images]
        _, scores = sacreeos.compute(captions, references)
        return scores

    def score_with_our_kernel(images: list[int], captions: list[str]) -> Sequence[float]:
        return run_cider_kernel(cider_index, images, captions)

    def score_with_our_request(images: list[int], captions: list[str]) -> Sequence[float]:
        items = [
            ScoreItem(image_id=f"{images[start]:09d}", captions=captions[start : start + SAMPLES_PER_IMAGE])
            for start in range(0, len(images), SAMPLES_PER_IMAGE)
        ]
        request = ScoreRequest(items=items, reference_set=reference_set.name)
        rewards = []
        for item in score(request, reference_set, NO_MODELS).items:
            rewards.extend(item.rewards)
        return rewards

    return {
        "pycocoevalcap": score_with_pycocoevalcap,
        "sacreeos": score_with_sacreeos,
        "capcritic kernel": score_with_our_kernel,
        "capcritic request": score_with_our_request,
    }


def run_cider_kernel(index: CiderIndex, images: Sequence[int], captions: list[str]) -> list[float]:
    """Tokenizes the captions and scores them with the compiled kernel, without the overhead of a request."""
    tokenized = list(map(tokenizer_function("simple"), captions))
    ended = np.ones(len(captions), np.bool_)
    return cider_d(index, np.array(images), tokenized, ended, end_token=False).tolist()


def score_with_batch_frequencies(corpus: Corpus, batches: list[CaptionBatch]) -> list[float]:
    """Returns our scores when the document frequencies come from each batch alone, as they do in pycocoevalcap."""
    scores = []
    for images, captions in batches:
        batch_references = CaptionSet(references=[corpus[image] for image in images])
        scores.extend(run_cider_kernel(build_index(batch_references), range(len(images)), captions))
    return scores


def time_batches(scorer: BatchScorer, batches: list[CaptionBatch]) -> tuple[list[float], list[float]]:
    """Returns the seconds that each batch took, and the scores of all the captions."""
    seconds = []
    scores: list[float] = []
    for images, captions in batches:
        started = time.perf_counter()
        batch_scores = scorer(images, captions)
        seconds.append(time.perf_counter() - started)
        scores.extend(batch_scores)
    return seconds, scores


def print_speed_table(seconds_by_scorer: dict[str, list[float]]) -> None:
    median_seconds = {title: median(seconds) for title, seconds in seconds_by_scorer.items()}

    speedup_headers = [f"{'x ' + peer:>16}" for peer in PEERS]
    print(f"{'':18} {'ms a batch':>10} {'captions/s':>11}", *speedup_headers)
    for title, seconds in median_seconds.items():
        captions_per_second = IMAGES_PER_BATCH * SAMPLES_PER_IMAGE / seconds
        speedups = [f"{median_seconds[peer] / seconds:16.1f}" for peer in PEERS]
        print(f"{title:18} {1000 * seconds:10.2f} {captions_per_second:11,.0f}", *speedups)


def main() -> int:
    """Runs the benchmark, and returns the exit status, which is 1 if our scores differ from a peer's."""
    rng = random.Random(0)
    data_path = Path(sys.argv[1]) if len(sys.argv) > 1 else None
    corpus_name, corpus = load_corpus(data_path, rng)

    seen_captions: set[str] = set()
    for references in corpus:
        seen_captions.update(references)

    scorers = make_scorers(corpus)
    warm_up_batch = draw_unseen_batch(corpus, seen_captions, rng)
    for scorer in scorers.values():
        scorer(*warm_up_batch)

    seconds_by_scorer: dict[str, list[float]] = {title: [] for title in scorers}
    max_differences = dict.fromkeys(PEERS, 0.0)
    # The scorers take turns, so that a change in the machine's speed affects them all alike.
    for _ in range(ROUNDS):
        batches = [draw_unseen_batch(corpus, seen_captions, rng) for _ in range(BATCHES_PER_ROUND)]
        scores_by_scorer = {}
        for title, scorer in scorers.items():
            seconds, scores = time_batches(scorer, batches)
            seconds_by_scorer[title].extend(seconds)
            scores_by_scorer[title] = scores

        our_scores_by_peer = {
            "pycocoevalcap": score_with_batch_frequencies(corpus, batches),
            "sacreeos": scores_by_scorer["capcritic kernel"],
        }
        for peer, our_scores in our_scores_by_peer.items():
            differences = np.abs(np.subtract(scores_by_scorer[peer], our_scores))
            max_differences[peer] = max(max_differences[peer], differences.max())

    batch_count = ROUNDS * BATCHES_PER_ROUND
    print(
        f"{corpus_name}: "
        f"{len(corpus):,} images; the median of {batch_count} batches of {IMAGES_PER_BATCH * SAMPLES_PER_IMAGE}\n"
    )
    print_speed_table(seconds_by_scorer)
    differences_text = ", ".join(f"{peer} {difference:.1e}" for peer, difference in max_differences.items())
    print(f"\nLargest difference in one caption's score: {differences_text}")
    return 0 if max(max_differences.values()) <= MAX_SCORE_DIFFERENCE else 1


if __name__ == "__main__":
    sys.exit(main())
