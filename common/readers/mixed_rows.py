"""Refuses to merge an image's rows if they are in different languages, or come from different systems."""

import re
import shlex
from collections.abc import Sequence

from capcritic.common.errors import DataError, format_indented_list
from capcritic.common.readers.names import innermost_key, is_id_name, is_language_or_system_name
from capcritic.common.readers.options import format_option
from capcritic.common.readers.prose import is_short
from capcritic.common.readers.selection import cell_to_label
from capcritic.common.readers.source import CaptionSource

_mentions_system = re.compile(r"(?i)gpt|blip|llava|claude|gemini|qwen|llama|intern.?vl|synthetic|machine").search
# A column that says who wrote a reference, or which one it is, is no reason to keep references apart.
_ANNOTATION_WORDS = frozenset(
    "annotator annotators worker rater author user writer labeler labeller participant speaker by gender sex age "
    "split ref reference slot number num".split()
)
_MAX_LABELS = 300
_is_flag_or_letter = re.compile(r"(?i)true|false|yes|no|[a-z]").fullmatch

_CaptionsByLabel = dict[str, list[str]]
"""One image's captions, grouped by their records' values in one column."""


def require_no_mixed_rows(
    source: CaptionSource, image_indices: Sequence[int | None], other_side: CaptionSource | None = None
) -> None:
    """Raises `DataError` if a column shows that an image's records mix languages, systems or styles of caption.

    `image_indices` has the index of each record's image. `other_side` is the source that holds the other side of an
    evaluation, if any.
    """
    if source.reading.version < 2 or len(set(image_indices)) == len(image_indices):
        return

    for column in _unexplained_columns(source):
        labels = _distinct_labels(source, column)
        if len(labels) < 2:
            continue
        holds_system_names = not is_id_name(column) and any(_mentions_system(label) for label in labels)
        is_certain = is_language_or_system_name(column) or holds_system_names
        if not is_certain and not _may_be_caption_styles(column, labels):
            continue

        images = _group_captions(source, column, image_indices)
        mixed_images = [image for image in images if _captions_differ_by_label(image)]
        if mixed_images and (is_certain or _most_images_have_every_label(mixed_images, len(images))):
            raise _mixed_rows_error(source, column, mixed_images[0], other_side)


def _unexplained_columns(source: CaptionSource) -> list[str]:
    """Returns the columns that have no role, and whose values the user has not chosen among with `--where`."""
    explained = {*source.columns, source.keys.photo_column}
    if source.keys.image_id:
        explained.add(source.keys.image_id.name)
    for condition in source.reading.where:
        if condition.applies_to(source.purpose) and not condition.excludes:
            explained.add(source.table.find(condition.field))
    return [column for column in source.table.columns if column not in explained]


def _distinct_labels(source: CaptionSource, column: str) -> set[str]:
    """Returns the column's values if they are a few short texts or whole numbers, and otherwise nothing."""
    sample = source.table.sample(column)
    if not all(isinstance(cell, int) or (isinstance(cell, str) and is_short(cell)) for cell in sample):
        return set()
    cells = {cell for cell in source.table.columns[column] if isinstance(cell, str | int)}
    if len(cells) > _MAX_LABELS:
        return set()
    return {cell_to_label(cell) for cell in cells}


def _may_be_caption_styles(column: str, labels: set[str]) -> bool:
    """Returns whether the labels are words such as "short" and "long", and not numbers, letters or flags."""
    if is_id_name(column) or not _ANNOTATION_WORDS.isdisjoint(innermost_key(column).split("_")):
        return False
    words = {re.sub(r"[\W\d]+", "", label) for label in labels} - {""}
    return len(words) > 1 and not all(_is_flag_or_letter(word) for word in words)


def _group_captions(source: CaptionSource, column: str, image_indices: Sequence[int | None]) -> list[_CaptionsByLabel]:
    images: dict[int, _CaptionsByLabel] = {}
    for image_index, cell, captions in zip(image_indices, source.table.columns[column], source.captions, strict=True):
        if image_index is not None and captions:
            captions_by_label = images.setdefault(image_index, {})
            captions_by_label.setdefault(cell_to_label(cell), []).extend(captions)
    return list(images.values())


def _captions_differ_by_label(image: _CaptionsByLabel) -> bool:
    return len({tuple(captions) for captions in image.values()}) > 1


def _most_images_have_every_label(mixed_images: Sequence[_CaptionsByLabel], image_count: int) -> bool:
    """Returns whether most images have a caption with each of the labels.

    A system or a language covers all images, whereas a remark on a caption occurs for only some.
    """
    all_labels = set().union(*mixed_images)
    complete_count = sum(len(image) == len(all_labels) for image in mixed_images)
    return complete_count > 1 and complete_count > image_count / 2


def _side_prefix(source: CaptionSource, column: str, label: str, other_side: CaptionSource | None) -> str:
    """Returns the prefix, such as "references:", that a suggested condition needs, or an empty string.

    A condition without a prefix applies to both files, which is wrong if it would leave the other side without rows.
    """
    other_column = other_side.table.find(column) if other_side else None
    if other_side is None or other_column is None:
        return ""
    other_side_has_label = any(cell_to_label(cell) == label for cell in other_side.table.columns[other_column])
    if other_side_has_label and other_side.name != source.name:
        return ""
    return f"{source.purpose}:"


def _mixed_rows_error(
    source: CaptionSource, column: str, image: _CaptionsByLabel, other_side: CaptionSource | None
) -> DataError:
    first_label = next(iter(image))
    prefix = _side_prefix(source, column, first_label, other_side)

    def condition(value: str) -> str:
        return shlex.quote(f"{prefix}{column}={value}")

    if source.purpose == "predictions":
        alternative = f"To compare them all, use compare with {format_option('system-column', shlex.quote(column))}."
    else:
        alternative = f"To take them all as references, give --where {condition('*')}."
    examples = [f"{label!r:.60}, such as {captions[0]!r:.80}" for label, captions in image.items()]
    return DataError(
        f"{source.name} has captions of one image that differ in {column!r}:{format_indented_list(examples)}\n"
        f"Choose the rows to read, as with {format_option('where', condition(first_label))}. {alternative}"
    )
