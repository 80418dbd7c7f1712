"""Refuses to merge rows of one image that are in different languages, or from different systems."""

import re
import shlex
from collections.abc import Sequence

from capcritic.common.errors import DataError, bulleted
from capcritic.common.readers.names import last_part, names_a_language_or_system, names_ids
from capcritic.common.readers.options import option
from capcritic.common.readers.prose import is_short
from capcritic.common.readers.selection import label_of
from capcritic.common.readers.source import Source

_is_a_system = re.compile(r"(?i)gpt|blip|llava|claude|gemini|qwen|llama|intern.?vl|synthetic|machine").search
# A column that says who wrote a reference, or which one it is, is no reason to keep references apart.
_TELLS_REFERENCES_APART = frozenset(
    "annotator annotators worker rater author user writer labeler labeller participant speaker by gender sex age "
    "split ref reference slot number num".split()
)
_MOST_LABELS = 300
_is_a_flag = re.compile(r"(?i)true|false|yes|no|[a-z]").fullmatch

_CaptionsByLabel = dict[str, list[str]]


def require_one_kind_of_row(source: Source, owners: Sequence[int | None], other_side: Source | None = None) -> None:
    """`owners` has each record's image. `other_side` is the file that this one is scored with, if any."""
    if source.reading.version < 2 or len(set(owners)) == len(owners):
        return
    keys = source.keys
    conditions = [condition for condition in source.reading.where if condition.applies_to(source.purpose)]
    settled = {source.table.find(condition.field) for condition in conditions if not condition.excludes}
    settled |= {*source.columns, keys.photo_column, keys.image_id.name if keys.image_id else None}
    for name in source.table.columns:
        labels = set() if name in settled else _labels_in(source, name)
        if len(labels) < 2:
            continue
        is_certain = names_a_language_or_system(name) or (not names_ids(name) and any(map(_is_a_system, labels)))
        if not (is_certain or _may_set_captions_apart(name, labels)):
            continue
        images = _captions_by_image(source, name, owners)
        mixed = [image for image in images if len({tuple(captions) for captions in image.values()}) > 1]
        if mixed and (is_certain or _most_have_every_label(mixed, len(images))):
            side = _side_to_name(source, name, next(iter(mixed[0])), other_side)
            raise _choice(source, name, mixed[0], side)


def _labels_in(source: Source, name: str) -> set[str]:
    """The column's values, if they are a few short words or whole numbers."""
    sample = source.table.sample(name)
    if not all(isinstance(cell, int) or (isinstance(cell, str) and is_short(cell)) for cell in sample):
        return set()
    cells = {cell for cell in source.table.columns[name] if isinstance(cell, str | int)}
    return {*map(label_of, cells)} if len(cells) <= _MOST_LABELS else set()


def _may_set_captions_apart(name: str, labels: set[str]) -> bool:
    """Whether a column of another name holds words such as "short" and "long", and no numbers, letters or flags."""
    if names_ids(name) or not _TELLS_REFERENCES_APART.isdisjoint(last_part(name).split("_")):
        return False
    words = {re.sub(r"[\W\d]+", "", label) for label in labels} - {""}
    return len(words) > 1 and not all(map(_is_a_flag, words))


def _captions_by_image(source: Source, name: str, owners: Sequence[int | None]) -> list[_CaptionsByLabel]:
    images: dict[int, _CaptionsByLabel] = {}
    for owner, cell, captions in zip(owners, source.table.columns[name], source.captions, strict=True):
        if owner is not None and captions:
            images.setdefault(owner, {}).setdefault(label_of(cell), []).extend(captions)
    return list(images.values())


def _most_have_every_label(mixed: Sequence[_CaptionsByLabel], image_count: int) -> bool:
    """A system or a language covers the images, whereas a remark on a caption is scattered over them."""
    labels = set().union(*mixed)
    complete = sum(len(image) == len(labels) for image in mixed)
    return complete > 1 and complete > image_count / 2


def _side_to_name(source: Source, name: str, label: str, other_side: Source | None) -> str:
    """A condition applies to both files, unless it names its side. It must if it would leave the other no row."""
    other_name = other_side.table.find(name) if other_side else None
    if other_side is None or other_name is None:
        return ""
    is_in_both = label in map(label_of, other_side.table.columns[other_name])
    return "" if is_in_both and other_side.name != source.name else f"{source.purpose}:"


def _choice(source: Source, name: str, image: _CaptionsByLabel, side: str) -> DataError:
    def where(value: str) -> str:
        return shlex.quote(f"{side}{name}={value}")

    readings = [f"{label!r:.60}, such as {captions[0]!r:.80}" for label, captions in image.items()]
    if source.purpose == "predictions":
        otherwise = f"To compare them all, use compare with {option('system-column', shlex.quote(name))}."
    else:
        otherwise = f"To take them all as references, give --where {where('*')}."
    return DataError(
        f"{source.name} has captions of one image that differ in {name!r}:{bulleted(readings)}\n"
        f"Choose the rows to read, as with {option('where', where(next(iter(image))))}. {otherwise}"
    )
