"""Provides the speed benchmarks with references, and with made-up captions that resemble a model's samples."""

import random
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from pathlib import Path

from capcritic.common.messages import ScoreItem, ScoreRequest
from capcritic.common.readers.examples import read_examples
from capcritic.common.tokenizer import spaced_tokens
from capcritic.embedder.serving.models import Models
from capcritic.embedder.serving.server import NO_MODELS
from capcritic.reward_server.backends.inline import InlineRewards
from capcritic.reward_server.rewards.registry import find_rewards
from capcritic.reward_server.scoring.prepared_set import PreparedSet, prepare_set
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.reward_server.sets.stored_form import with_content_name

FLICKR8K = Path(__file__).resolve().parents[2] / "shared" / "data" / "flickr8k"
IMAGES_PER_BATCH = 50
"""The number of images in one batch of captions."""
SAMPLES_PER_IMAGE = 5
"""The number of captions for each image of a batch."""
IMAGES_PER_STEP = 32
"""The number of images in one RL step of the default recipe."""

# A generated corpus has about the size of Flickr8k's training split.
_GENERATED_IMAGES = 6000
_GENERATED_REFERENCES_PER_IMAGE = 5
_GENERATED_VOCABULARY_SIZE = 8000

Corpus = list[list[str]]
"""The references of each image. An image's position in the list serves as its id."""


def prepare_reference_set(
    references: Mapping[str, Sequence[str]], tokenizer: str = "simple", rewards: Iterable[str] = ("cider",)
) -> PreparedSet:
    """Returns a named reference set that is prepared for the given rewards, none of which may need a model."""
    reference_set = with_content_name(CaptionSet.from_references(references, tokenizer))
    return prepare_set(reference_set, find_rewards(rewards, {}), NO_MODELS)


def inline_backend(data: PreparedSet, models: Models = NO_MODELS) -> InlineRewards:
    """Returns a back end that scores captions against a reference set in this process."""
    backend = InlineRewards(models)
    backend.add(data)
    return backend


def load_corpus(path: Path | None, rng: random.Random) -> tuple[str, Corpus]:
    """Returns a corpus's name, and the tokenized references of its training images.

    If there is no path, the corpus is Flickr8k. If that is not on this machine either, the references are generated.
    """
    if path is None:
        if not FLICKR8K.exists():
            return "generated text", _generate_corpus(rng)
        path = FLICKR8K

    examples = read_examples(path)
    training_examples = [example for example in examples if example.split == "train"]

    corpus = []
    for example in training_examples or examples:
        corpus.append([spaced_tokens(caption) for caption in example.captions])
    return path.name, corpus


def _generate_corpus(rng: random.Random) -> Corpus:
    """Returns references of made-up words, whose frequencies follow Zipf's law as those of real words do."""
    words = [f"w{rank}" for rank in range(_GENERATED_VOCABULARY_SIZE)]
    cumulative_weights = list(accumulate(1 / (rank + 1) ** 1.2 for rank in range(len(words))))

    def generate_caption() -> str:
        length = rng.randint(6, 16)
        return " ".join(rng.choices(words, cum_weights=cumulative_weights, k=length))

    corpus = []
    for _ in range(_GENERATED_IMAGES):
        corpus.append([generate_caption() for _ in range(_GENERATED_REFERENCES_PER_IMAGE)])
    return corpus


def splice_caption(caption: str, corpus: Corpus, rng: random.Random) -> str:
    """Returns the first half of a caption, joined to the second half of a random reference from the corpus."""
    words = caption.split()
    other_words = rng.choice(rng.choice(corpus)).split()
    return " ".join(words[: len(words) // 2] + other_words[len(other_words) // 2 :])


def draw_unseen_batch(corpus: Corpus, seen: set[str], rng: random.Random) -> tuple[list[int], list[str]]:
    """Returns new captions for a batch of random images, as a list of images and a list of captions.

    The captions are spliced references, so they partly match their image as a model's samples do. None of them is in
    `seen`, and they are all added to it.
    """
    images = []
    captions = []
    for image in rng.sample(range(len(corpus)), IMAGES_PER_BATCH):
        for _ in range(SAMPLES_PER_IMAGE):
            images.append(image)
            captions.append(_unseen_caption(corpus, image, seen, rng))
    return images, captions


def _unseen_caption(corpus: Corpus, image: int, seen: set[str], rng: random.Random) -> str:
    while True:
        caption = splice_caption(rng.choice(corpus[image]), corpus, rng)
        if caption not in seen:
            seen.add(caption)
            return caption


def build_step_request(
    corpus: Corpus, seen: set[str], rng: random.Random, reward: str, reference_set: str
) -> ScoreRequest:
    """Returns the request that one RL step would send to `reference_set`, with new captions."""
    images, captions = draw_unseen_batch(corpus, seen, rng)
    items = [
        ScoreItem(image_id=str(images[start]), captions=captions[start : start + SAMPLES_PER_IMAGE])
        for start in range(0, IMAGES_PER_STEP * SAMPLES_PER_IMAGE, SAMPLES_PER_IMAGE)
    ]
    return ScoreRequest(
        items=items, reference_set=reference_set, rewards={reward: 1}, baseline="leave-one-out", end_token=True
    )
