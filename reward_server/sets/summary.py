"""What a user should know of a reference set before training on it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import AwareDatetime, BaseModel

from capcritic.common.dataset import FEW_IMAGES, MIN_SCORED_IMAGES
from capcritic.common.errors import DataError, StorageError, listed
from capcritic.common.files import parse_record
from capcritic.common.tokenizer import unsplit_warning
from capcritic.reward_server.rewards.default import LONG_REFERENCE_WORDS
from capcritic.reward_server.rewards.registry import SetTables
from capcritic.reward_server.sets.caption_set import CaptionSet


class Spread(BaseModel):
    min: int
    median: float
    mean: float
    max: int


class SetSummary(SetTables):
    format_version: int = 2
    reference_set: str
    """Its name, which is the hash of its content."""
    label: str | None = None
    created: AwareDatetime | None = None
    """When it was first stored, if that is known."""
    tokenizer: str
    images: int
    references: int
    references_per_image: Spread
    words_per_reference: Spread
    photos: int = 0
    image_vector_size: int | None
    ranked_as: str | None
    stored_bytes: int
    example_ids: list[str]
    warnings: list[str]


class DamagedSet(BaseModel):
    reference_set: str
    detail: str


def parse_summary(name: str, stored: bytes) -> SetSummary | DamagedSet:
    """A damaged one is an answer too, so that it holds up no other set."""
    try:
        summary = parse_record(SetSummary, stored, Path(f"The summary of reference set {name}"))
    except StorageError as error:
        return DamagedSet(reference_set=name, detail=f"{error!s:.300}")
    if summary.reference_set != name:
        return DamagedSet(reference_set=name, detail=f"Reference set {name} has another set's summary.")
    return summary


def summarize(data: CaptionSet, stored_bytes: int = 0) -> SetSummary:
    """Raises if the set could only give scores that mean nothing."""
    counts, words, warnings = _about_references(data) if data.references else ([0], [0], [])
    vectors = data.image_vectors
    return SetSummary(
        reference_set=data.name,
        tokenizer=data.tokenizer,
        images=len(data.ids),
        references=sum(counts),
        references_per_image=_spread(counts),
        words_per_reference=_spread(words),
        photos=len(data.photos),
        image_vector_size=None if vectors is None else vectors.shape[1],
        ranked_as=data.ranked_as,
        stored_bytes=stored_bytes,
        example_ids=list(data.ids[:3]),
        warnings=warnings,
        **dict[str, Any](data.settings),
    )


def _about_references(data: CaptionSet) -> tuple[list[int], list[int], list[str]]:
    """How many each image has, how many words each of them has, and warnings."""
    starts = data.image_starts
    counts, words = np.diff(starts).tolist(), data.ngrams.lengths - 1
    captions = [text for texts in data.references for text in texts]
    unsplit = unsplit_warning(captions, data.tokenizer, '--tokenizer unicode, or "tokenizer": "unicode"')
    if wordless := [data.ids[at] for at in np.flatnonzero(np.add.reduceat(words, starts[:-1]) == 0).tolist()]:
        raise DataError(f"Image(s) {listed(wordless)} have no reference with a word in it. {unsplit or ''}".strip())
    if len(data.ids) < MIN_SCORED_IMAGES:
        raise DataError("With one image in a set, CIDEr-D is always 0. Give all the images that you train on.")
    return counts, words.tolist(), [*filter(None, [unsplit]), *_weaknesses(counts, float(np.median(words)))]


def _spread(values: Sequence[int]) -> Spread:
    return Spread(min=min(values), median=float(np.median(values)), mean=float(np.mean(values)), max=max(values))


def _weaknesses(counts: list[int], median_words: float) -> list[str]:
    found = []
    if len(counts) < FEW_IMAGES:
        found.append(f"CIDEr-D's document frequencies are unreliable on {len(counts)} images.")
    if counts.count(1) > len(counts) / 2:
        found.append(
            f"{counts.count(1) / len(counts):.0%} of the images have one reference, so CIDEr-D will often be exactly "
            "0, which teaches nothing. chrf and soft_match give partial credit."
        )
    if median_words > LONG_REFERENCE_WORDS:
        found.append(
            f"The median reference has {median_words:g} words. CIDEr-D is near 0 for any caption that is 15 words "
            "longer or shorter than its references. critic, soft_match and chrf are not."
        )
    return found
