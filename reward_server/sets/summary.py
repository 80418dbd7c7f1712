"""Summarises a reference set, with the warnings that a user should see before training on it."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import AwareDatetime, BaseModel

from capcritic.common.dataset import MIN_RELIABLE_IMAGES, MIN_SCORED_IMAGES
from capcritic.common.errors import DataError, StorageError, format_name_list
from capcritic.common.files import parse_record
from capcritic.common.tokenizer import unsuitable_tokenizer_warning
from capcritic.reward_server.rewards.default import LONG_REFERENCE_WORDS
from capcritic.reward_server.rewards.registry import SetTables
from capcritic.reward_server.sets.caption_set import CaptionSet

_EXAMPLE_ID_COUNT = 3


class Spread(BaseModel):
    """Summary statistics of a list of counts."""

    min: int
    median: float
    mean: float
    max: int


class SetSummary(SetTables):
    """A description of a reference set: its name, its size, its settings and any warnings about it."""

    format_version: int = 2
    reference_set: str
    """The set's name, which is the hash of its content."""
    label: str | None = None
    """The text that the set's creator gave to describe it."""
    created: AwareDatetime | None = None
    """When the set was first stored, if that is known."""
    tokenizer: str
    images: int
    """The number of images."""
    references: int
    """The number of reference captions, over all images."""
    references_per_image: Spread
    words_per_reference: Spread
    photos: int = 0
    """The number of photos."""
    image_vector_size: int | None
    """The length of each image's vector, or None if the set has no image vectors."""
    ranked_as: str | None
    """The name of another set, whose embedding space and bank the `hinge` reward uses for this set too.

    For example, a validation set names its training set here.
    """
    stored_bytes: int
    example_ids: list[str]
    """The ids of the first few images."""
    warnings: list[str]


class DamagedSet(BaseModel):
    """A stored set whose summary cannot be read."""

    reference_set: str
    """The set's name."""
    detail: str
    """What is wrong with the summary."""


def parse_summary(name: str, stored: bytes) -> SetSummary | DamagedSet:
    """Parses a stored summary. Damage is returned and not raised, so that the other sets can still be listed."""
    try:
        summary = parse_record(SetSummary, stored, Path(f"The summary of reference set {name}"))
    except StorageError as error:
        return DamagedSet(reference_set=name, detail=f"{error!s:.300}")
    if summary.reference_set != name:
        return DamagedSet(reference_set=name, detail=f"Reference set {name} has another set's summary.")
    return summary


def summarize(data: CaptionSet, stored_bytes: int = 0) -> SetSummary:
    """Returns the set's summary. Raises `DataError` if the set could only give scores that mean nothing."""
    reference_counts = [0]
    word_counts = [0]
    warnings = []
    if data.references:
        reference_counts = np.diff(data.image_starts).tolist()
        word_counts = (data.ngrams.lengths - 1).tolist()  # The lengths include the end token.
        warnings = _check_references(data, reference_counts, word_counts)

    reward_settings: dict[str, Any] = dict(data.settings)
    return SetSummary(
        reference_set=data.name,
        tokenizer=data.tokenizer,
        images=len(data.ids),
        references=sum(reference_counts),
        references_per_image=_spread(reference_counts),
        words_per_reference=_spread(word_counts),
        photos=len(data.photos),
        image_vector_size=None if data.image_vectors is None else data.image_vectors.shape[1],
        ranked_as=data.ranked_as,
        stored_bytes=stored_bytes,
        example_ids=list(data.ids[:_EXAMPLE_ID_COUNT]),
        warnings=warnings,
        **reward_settings,
    )


def _spread(values: Sequence[int]) -> Spread:
    return Spread(min=min(values), median=float(np.median(values)), mean=float(np.mean(values)), max=max(values))


def _check_references(data: CaptionSet, reference_counts: list[int], word_counts: list[int]) -> list[str]:
    """Returns warnings about the references, or raises `DataError` if they cannot be used.

    `reference_counts` has a number for each image, and `word_counts` has a number for each reference.
    """
    references = list(chain.from_iterable(data.references))
    tokenizer_warning = unsuitable_tokenizer_warning(
        references, data.tokenizer, '--tokenizer unicode, or "tokenizer": "unicode"'
    )

    words_per_image = np.add.reduceat(word_counts, data.image_starts[:-1])
    wordless_ids = [data.ids[image] for image in np.flatnonzero(words_per_image == 0).tolist()]
    if wordless_ids:
        message = (
            f"Image(s) {format_name_list(wordless_ids)} have no reference with a word in it. {tokenizer_warning or ''}"
        )
        raise DataError(message.strip())
    if len(data.ids) < MIN_SCORED_IMAGES:
        raise DataError("With one image in a set, CIDEr-D is always 0. Give all the images that you train on.")

    warnings = [tokenizer_warning] if tokenizer_warning else []
    return warnings + _cider_warnings(reference_counts, median_words=float(np.median(word_counts)))


def _cider_warnings(reference_counts: list[int], median_words: float) -> list[str]:
    """Returns the reasons why CIDEr-D would be a poor reward on such a set."""
    warnings = []
    image_count = len(reference_counts)
    if image_count < MIN_RELIABLE_IMAGES:
        warnings.append(f"CIDEr-D's document frequencies are unreliable on {image_count} images.")

    single_reference_images = reference_counts.count(1)
    if single_reference_images > image_count / 2:
        warnings.append(
            f"{single_reference_images / image_count:.0%} of the images have one reference, so CIDEr-D will often be "
            "exactly 0, which teaches nothing. chrf and soft_match give partial credit."
        )

    if median_words > LONG_REFERENCE_WORDS:
        warnings.append(
            f"The median reference has {median_words:g} words. CIDEr-D is near 0 for any caption that is 15 words "
            "longer or shorter than its references. critic, soft_match and chrf are not."
        )
    return warnings
