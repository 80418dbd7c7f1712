"""References, and captions like a model's samples, for the benchmarks of speed."""

import random
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, groupby
from pathlib import Path

from capcritic.common.messages import ScoreItem, ScoreRequest
from capcritic.common.readers.examples import read_examples
from capcritic.common.tokenizer import spaced_tokens
from capcritic.embedder.serving.models import Models
from capcritic.embedder.serving.server import NO_MODELS
from capcritic.reward_server.backends.inline import InlineRewards
from capcritic.reward_server.rewards.registry import find_rewards
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.reward_server.sets.stored_form import named

FLICKR8K = Path(__file__).resolve().parents[2] / "shared" / "data" / "flickr8k"
IMAGES, SAMPLES = 50, 5
IMAGES_IN_A_STEP = 32

Batch = tuple[list[int], list[str]]
"""Each caption's image number, and the captions."""


def prepared_set(
    references: Mapping[str, Sequence[str]], tokenizer: str = "simple", rewards: Iterable[str] = ("cider",)
) -> CaptionSet:
    """For rewards that have no model."""
    return named(CaptionSet.of(references, tokenizer)).prepared(find_rewards(rewards, {}), NO_MODELS)


def inline_backend(data: CaptionSet, models: Models = NO_MODELS) -> InlineRewards:
    backend = InlineRewards(models)
    backend.add(data)
    return backend


def load_corpus(given: Path | None, rng: random.Random) -> tuple[str, list[list[str]]]:
    """Its name, and each image's tokenized references. Without data, they are generated."""
    path = given or FLICKR8K
    if given or path.exists():
        examples = read_examples(path)
        training = [each for each in examples if each.split == "train"] or examples
        return path.name, [[spaced_tokens(text) for text in each.captions] for each in training]
    words = [f"w{rank}" for rank in range(8000)]
    zipf = list(accumulate(1 / (rank + 1) ** 1.2 for rank in range(len(words))))
    corpus = [
        [" ".join(rng.choices(words, cum_weights=zipf, k=rng.randint(6, 16))) for _ in range(5)] for _ in range(6000)
    ]
    return "generated text", corpus


def spliced(caption: str, corpus: list[list[str]], rng: random.Random) -> str:
    """Its first half, joined to the second half of any other caption."""
    head, tail = caption.split(), rng.choice(rng.choice(corpus)).split()
    return " ".join(head[: len(head) // 2] + tail[len(tail) // 2 :])


def unseen_batch(corpus: list[list[str]], seen: set[str], rng: random.Random) -> Batch:
    """Like a model's samples: references, spliced."""
    images = [image for image in rng.sample(range(len(corpus)), IMAGES) for _ in range(SAMPLES)]
    captions = []
    for image in images:
        while True:
            if (caption := spliced(rng.choice(corpus[image]), corpus, rng)) not in seen:
                break
        seen.add(caption)
        captions.append(caption)
    return images, captions


def step_request(corpus: list[list[str]], seen: set[str], rng: random.Random, reward: str, name: str) -> ScoreRequest:
    by_image = groupby(zip(*unseen_batch(corpus, seen, rng), strict=True), lambda pair: pair[0])
    items = [ScoreItem(image_id=str(image), captions=[text for _, text in pairs]) for image, pairs in by_image]
    options = {"rewards": {reward: 1}, "baseline": "leave-one-out", "end_token": True}
    return ScoreRequest.model_validate({"items": items[:IMAGES_IN_A_STEP], "reference_set": name, **options})
