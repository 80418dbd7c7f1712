"""CIDEr-D on batches of 250 unseen captions, strings in, on one thread: capcritic against two peers.

Usage: python -m benchmarks.cider_speed [DATA]. Without DATA: Flickr8k from ../shared/data, or else generated text.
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

from benchmarks.corpus import IMAGES, SAMPLES, load_corpus, prepared_set, unseen_batch
from capcritic.common.messages import ScoreItem, ScoreRequest
from capcritic.common.tokenizer import tokenizer_function
from capcritic.embedder.serving.server import NO_MODELS
from capcritic.reward_server.rewards.cider import CiderIndex, build_index, cider_d
from capcritic.reward_server.scoring.answers import score
from capcritic.reward_server.sets.caption_set import CaptionSet

ROUNDS, BATCHES_PER_ROUND = 8, 5
TOLERANCE = 1e-6
PEERS = ("pycocoevalcap", "sacreeos")


def make_scorers(corpus: list[list[str]]) -> dict[str, Callable[[list[int], list[str]], Sequence[float]]]:
    references = prepared_set({f"{image:09d}": texts for image, texts in enumerate(corpus)})
    sacreeos = CiderD(corpus_refss=corpus)

    def whole_request(images: list[int], captions: list[str]) -> list[float]:
        items = [
            ScoreItem(image_id=f"{images[start]:09d}", captions=captions[start : start + SAMPLES])
            for start in range(0, len(images), SAMPLES)
        ]
        answer = score(ScoreRequest(items=items, reference_set=references.name), references, NO_MODELS)
        return [reward for item in answer.items for reward in item.rewards]

    return {
        "pycocoevalcap": lambda images, captions: Cider().compute_score(
            {n: corpus[image] for n, image in enumerate(images)}, {n: [text] for n, text in enumerate(captions)}
        )[1],
        "sacreeos": lambda images, captions: sacreeos.compute(captions, [corpus[image] for image in images])[1],
        "capcritic kernel": lambda images, captions: plain_cider(references.rewards["cider"][1], images, captions),
        "capcritic request": whole_request,
    }


def plain_cider(index: CiderIndex, images: Sequence[int], captions: list[str]) -> list[float]:
    tokenized = [*map(tokenizer_function("simple"), captions)]
    return cider_d(index, np.array(images), tokenized, np.ones(len(captions), np.bool_), end_token=False).tolist()


def main() -> int:
    rng = random.Random(0)
    name, corpus = load_corpus(Path(sys.argv[1]) if len(sys.argv) > 1 else None, rng)
    seen = {text for texts in corpus for text in texts}
    scorers = make_scorers(corpus)
    warm_up = unseen_batch(corpus, seen, rng)
    for scorer in scorers.values():
        scorer(*warm_up)

    seconds: dict[str, list[float]] = {title: [] for title in scorers}
    errors = dict.fromkeys(PEERS, 0.0)
    for _ in range(ROUNDS):  # The scorers take turns, so that a change in the machine's speed reaches them all.
        batches = [unseen_batch(corpus, seen, rng) for _ in range(BATCHES_PER_ROUND)]
        scores: dict[str, list[float]] = {title: [] for title in scorers}
        for title, scorer in scorers.items():
            for batch in batches:
                started = time.perf_counter()
                result = scorer(*batch)
                seconds[title].append(time.perf_counter() - started)
                scores[title] += list(result)
        # pycocoevalcap takes its document frequencies from the batch, so ours is given the same to compare.
        like_for_like = [
            value
            for images, captions in batches
            for value in plain_cider(
                build_index(CaptionSet((), [corpus[image] for image in images])), range(len(images)), captions
            )
        ]
        for peer, ours in zip(PEERS, (like_for_like, scores["capcritic kernel"]), strict=True):
            errors[peer] = max(errors[peer], np.abs(np.subtract(scores[peer], ours)).max())

    medians = {title: median(times) for title, times in seconds.items()}
    print(f"{name}: {len(corpus):,} images; the median of {ROUNDS * BATCHES_PER_ROUND} batches of {IMAGES * SAMPLES}\n")
    print(f"{'':18} {'ms a batch':>10} {'captions/s':>11}", *(f"{'x ' + peer:>16}" for peer in PEERS))
    for title, taken in medians.items():
        ratios = (f"{medians[peer] / taken:16.1f}" for peer in PEERS)
        print(f"{title:18} {1000 * taken:10.2f} {IMAGES * SAMPLES / taken:11,.0f}", *ratios)
    print(
        "\nLargest difference in one caption's score:", ", ".join(f"{peer} {gap:.1e}" for peer, gap in errors.items())
    )
    return 0 if max(errors.values()) <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
