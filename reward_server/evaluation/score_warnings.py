"""Warnings about captions and corpora that can be scored, but whose scores may mislead."""

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from capcritic.common.errors import format_name_list
from capcritic.common.readers.rows import Row
from capcritic.common.sentences import MAX_SENTENCES, has_too_many_sentences
from capcritic.common.tokenizer import unsuitable_tokenizer_warning
from capcritic.reward_server.evaluation.pairing import Pair
from capcritic.reward_server.rewards import calls
from capcritic.reward_server.rewards.base import Batch, Reward
from capcritic.reward_server.rewards.traits import get_traits, reward_title
from capcritic.reward_server.scoring.prepared_set import PreparedSet
from capcritic.reward_server.sets.caption_set import CaptionSet


def add_new_notes(notes: list[str], new_notes: Iterable[str]) -> None:
    """Appends to `notes` each of `new_notes` that it does not hold yet."""
    for note in new_notes:
        if note not in notes:
            notes.append(note)


def explain_corpus_need(reward: Reward) -> str:
    """Returns why a metric needs a corpus of many images, and how to give it one."""
    return (
        f"{get_traits(reward).corpus_reason}. "
        "Give a larger corpus, such as the training set, as --idf FILE, or as idf= to capcritic.evaluate."
    )


def few_images_warning(key: str, reward: Reward, image_count: int) -> str:
    """Returns the warning that the corpus is too small for the metric with this key."""
    images = "1 image" if image_count == 1 else f"{image_count} images"
    return f"{key} is unreliable on {images}: {explain_corpus_need(reward)}"


def wrong_tokenizer_warning(captions: Sequence[str], tokenizer: str) -> str | None:
    """Returns a warning if the tokenizer cannot split these captions into words."""
    return unsuitable_tokenizer_warning(captions, tokenizer, '--tokenizer unicode, or tokenizer="unicode"')


def tokenizer_warnings(batch: Batch, rewards: Iterable[Reward], tokenizer: str) -> list[str]:
    """Returns a warning if a metric reads tokens, and the tokenizer does not suit the predictions or references."""
    if not any(get_traits(reward).reads_tokens for reward in rewards):
        return []

    captions = [*batch.captions, *chain.from_iterable(batch.data.references)]
    warning = wrong_tokenizer_warning(captions, tokenizer)
    return [warning] if warning else []


def count_references_with_words(data: CaptionSet) -> NDArray[np.int64]:
    """Returns, for each image, the number of its references in which the tokenizer finds a word."""
    has_words = data.ngrams.lengths > 1  # A length includes the end token.
    return np.add.reduceat(has_words, data.image_starts[:-1], dtype=np.int64)


def wordless_reference_warnings(data: CaptionSet, rows: Sequence[Row]) -> list[str]:
    """Returns a warning if some references have no word in them. `data` is made of `rows`."""
    reference_counts = np.diff(data.image_starts)
    images = np.flatnonzero(count_references_with_words(data) < reference_counts).tolist()
    if not images:
        return []

    labels = format_name_list([rows[image].label for image in images])
    return [
        f"{len(images):,} image(s) have a reference with no word in it, which counts as it does in pycocoevalcap: "
        f"{labels}."
    ]


def prediction_warnings(batch: Batch, prepared: PreparedSet, pairs: Sequence[Pair]) -> list[str]:
    """Returns the warnings about one system: its empty predictions, the metrics' own warnings, and its long ones."""
    metric_warnings: list[str] = []
    for reward, state in prepared.rewards.values():
        metric_warnings.extend(calls.warnings(reward, batch, state))
    return [*_empty_prediction_warnings(batch, pairs), *metric_warnings, *_long_prediction_warnings(prepared, pairs)]


def _empty_prediction_warnings(batch: Batch, pairs: Sequence[Pair]) -> list[str]:
    image_ids = [pair.image_id for pair, tokens in zip(pairs, batch.tokenized, strict=True) if not tokens]
    if not image_ids:
        return []
    return [
        f"{len(image_ids):,} prediction(s) have no word, and score as saying nothing: {format_name_list(image_ids)}."
    ]


def _long_prediction_warnings(prepared: PreparedSet, pairs: Sequence[Pair]) -> list[str]:
    sentence_metrics = []
    for name, (reward, _) in prepared.rewards.items():
        if get_traits(reward).reads_sentences:
            sentence_metrics.append(reward_title(reward, name))
    if not sentence_metrics:
        return []

    image_ids = [pair.image_id for pair in pairs if has_too_many_sentences(pair.candidate)]
    if not image_ids:
        return []
    return [
        f"{len(image_ids):,} prediction(s) have over {MAX_SENTENCES} sentences, and are empty for "
        f"{', '.join(sentence_metrics)}: {format_name_list(image_ids)}."
    ]
