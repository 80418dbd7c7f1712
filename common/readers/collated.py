"""Detects references that torch's default collate function has transposed, so that they are not grouped by image."""

from collections.abc import Sequence
from itertools import chain
from statistics import fmean
from typing import Any

from capcritic.common.errors import DataError
from capcritic.common.readers.prose import word_overlap

_MAX_COMPARED = 6


def require_not_transposed(references: Sequence[Any], image_count: int) -> None:
    """Raises `DataError` if the references seem to have a row for each reference number, and not for each image."""
    if _are_transposed(references, image_count):
        raise DataError(
            "These references look like those of torch's default collate, which has a tuple of every image's "
            "first, then of their second, and so on. Give a list for each image: [*map(list, zip(*references))]. "
            "If each tuple is one image's references already, give it as a list."
        )


def _are_transposed(references: Sequence[Any], image_count: int) -> bool:
    if image_count < 2 or not references:
        return False
    if not all(isinstance(row, list | tuple) and len(row) == image_count for row in references):
        return False
    if len(references) != image_count:
        return True

    # The shape is square, so the words decide: references of one image share more words than references of different
    # images do.
    rows = [tuple(row[:_MAX_COMPARED]) for row in references[:_MAX_COMPARED]]
    if not all(isinstance(text, str) for text in chain.from_iterable(rows)):
        return False
    if len(set(rows)) < len(rows):
        return False  # Equal rows are one image's references, repeated for each of its samples.

    row_overlap = fmean(word_overlap(row) for row in rows)
    column_overlap = fmean(word_overlap(column) for column in zip(*rows, strict=True))
    if all(isinstance(row, tuple) for row in references):
        return 2 * column_overlap >= row_overlap
    # Pinning memory turns the collate's tuples into lists. Lists are the usual form too, so they need clear evidence.
    return image_count > 2 and column_overlap > 2 * row_overlap + 0.1
