"""Refuses references that are grouped by their number, as torch's default collate leaves them, and not by image."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from capcritic.common.errors import DataError
from capcritic.common.readers.prose import overlap

_MOST_COMPARED = 6


def require_by_image(references: Sequence[Any], image_count: int) -> None:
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

    # The shape fits both readings, so the words decide: references of one image share more than those of several.
    rows = [tuple(row[:_MOST_COMPARED]) for row in references[:_MOST_COMPARED]]
    if not all(isinstance(text, str) for text in sum(rows, ())) or len(set(rows)) < len(rows):
        return False  # Equal rows are one image's references, repeated for each of its samples.
    within_rows = fmean(map(overlap, rows))
    within_columns = fmean(map(overlap, zip(*rows, strict=True)))
    if all(isinstance(row, tuple) for row in references):
        return 2 * within_columns >= within_rows
    # Pinning memory turns the collate's tuples into lists. Lists are the usual form too, so they need clear evidence.
    return image_count > 2 and within_columns > 2 * within_rows + 0.1
