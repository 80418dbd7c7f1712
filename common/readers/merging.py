"""Merges a table's records into one row for each image, and chooses the id that each image is known by."""

import os
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from capcritic.common.errors import DataError
from capcritic.common.readers.keys import Key, KeyKind
from capcritic.common.readers.lines import MAX_CAPTIONS_PER_IMAGE
from capcritic.common.readers.names import (
    IMAGE_ID_NAMES,
    innermost_key,
    is_nested,
    is_row_number_name,
    normalize_column_name,
)
from capcritic.common.readers.options import format_option
from capcritic.common.readers.roles import format_column_examples
from capcritic.common.readers.rows import EmbeddedPhoto, ImageId, Row
from capcritic.common.readers.source import CaptionSource
from capcritic.common.readers.table import KEY_COLUMN


class MergedImages(NamedTuple):
    """The images of a source, and which record belongs to which."""

    rows: list[Row]
    image_indices: list[int]
    """The index in `rows` of each record's image."""
    id_key: Key
    """The key that the rows' ids come from."""


def has_image_key(source: CaptionSource) -> bool:
    """Returns whether the source has photos or image ids, which say which records belong to one image."""
    return source.keys.photos is not None or source.keys.image_id is not None


def merge_records(
    source: CaptionSource, group_by: Key | None = None, root: str = "", keep_repeats: bool = False
) -> MergedImages:
    """Merges the records that have the same photo, or else the same id.

    `group_by` is the key to group by in a source that is not grouped. Without it, such a source must have one clear
    choice.
    `root` is the folder that photo paths are relative to. Unless `keep_repeats` is set, a list of references that
    each of an image's records repeats is taken only once.
    """
    keys = source.keys
    user_key = keys.candidates[0] if keys.is_named_by_user else None
    grouping_key = user_key or keys.image_id or group_by or _choose_grouping_key(source)

    identities = _image_identities(source, grouping_key, root)
    index_by_identity: dict[Hashable, int] = {}
    image_indices = [index_by_identity.setdefault(identity, len(index_by_identity)) for identity in identities]

    id_key = grouping_key if keys.is_named_by_user or keys.photos is None else _choose_id_key(source, image_indices)
    rows = _build_rows(source, image_indices, id_key, keep_repeats)

    if keys.is_named_by_user and keep_repeats and keys.photos is not None:
        photos = [photo.digest if isinstance(photo, EmbeddedPhoto) else photo for photo in keys.photos]
        _require_one_value_per_image(source, image_indices, photos, "photo")
    return MergedImages(rows, image_indices, id_key)


def assign_image_ids(rows: Sequence[Row], file_names: Sequence[str] | None = None) -> None:
    """Gives an id to each image that has none: its file name, or its path if two images share a file name.

    Raises `DataError` if two images of one split have the same id.
    """
    if not file_names:
        file_names = [(row.image or "").rpartition("/")[2] if row.image_id is None else "" for row in rows]
    name_counts = Counter(file_names)

    row_by_id: dict[tuple[str | None, str], Row] = {}
    for row, file_name in zip(rows, file_names, strict=True):
        if row.image_id is None:
            row.image_id = file_name if name_counts[file_name] == 1 else row.label
        first_row = row_by_id.setdefault((row.split, str(row.image_id)), row)
        if first_row is not row:
            raise DataError(f"{row.place}: id {row.image_id} belongs to another image at {first_row.place}.")


def normalize_path(path: str, root: str) -> str:
    """Returns a photo's path joined to `root`, with `~`, `.` and `..` resolved."""
    # This uses os.path because pathlib takes several times as long, and its expanduser raises on a file named ~x.jpg.
    return os.path.join(root, os.path.expanduser(os.path.normpath(path)))  # noqa: PTH111, PTH118


def _build_rows(source: CaptionSource, image_indices: Sequence[int], id_key: Key, keep_repeats: bool) -> list[Row]:
    table = source.table
    photos = source.keys.photos or [None] * len(table)
    ids = [None] * len(table) if id_key.kind is KeyKind.FILE else id_key.values
    splits = source.splits or [None] * len(table)

    rows: list[Row] = []
    for record, (image_index, captions) in enumerate(zip(image_indices, source.captions, strict=True)):
        split = splits[record]
        if image_index == len(rows):  # This is the image's first record.
            photo = photos[record]
            if isinstance(photo, EmbeddedPhoto):
                rows.append(Row(table.place(record), ids[record], photo.name, captions[:], split, embedded=photo))
            else:
                rows.append(Row(table.place(record), ids[record], photo, captions[:], split))
            continue

        row = rows[image_index]
        if split is not None and split != row.split:
            if row.split is not None:
                raise DataError(f"{table.place(record)}: {row.image or row.label} has another 'split' at {row.place}.")
            row.split = split
        # Some files repeat an image's whole list of references in each of its records.
        if keep_repeats or len(captions) < 2 or captions != row.captions:
            row.captions += captions
        if len(row.captions) > MAX_CAPTIONS_PER_IMAGE:
            raise _too_many_captions_error(table.place(record))

    # An image with a single record was not checked above.
    for row in rows:
        if len(row.captions) > MAX_CAPTIONS_PER_IMAGE:
            raise _too_many_captions_error(row.place)
    return rows


def _image_identities(source: CaptionSource, key: Key, root: str) -> Sequence[Hashable]:
    """Returns a value for each record, such that two records have equal values exactly if they belong to one image."""
    photos = source.keys.photos
    if photos is not None and (key.kind is KeyKind.FILE or not source.keys.is_named_by_user):
        identities = _photo_identities(photos, key, root)
    else:
        identities = _id_identities(key)
    if None in identities:
        raise DataError(f"{source.table.place(identities.index(None))}: the image's id or file name is empty.")

    # Each split may number its own records from 0.
    splits = source.table.splits
    if not splits and (not has_image_key(source) or _has_embedded_photos(source)):
        splits = source.splits
    return list(zip(splits, identities, strict=True)) if splits else identities


def _id_identities(key: Key) -> list[Hashable]:
    return [None if value is None else str(value) for value in key.values]


def _photo_identities(photos: Sequence[str | EmbeddedPhoto | None], key: Key, root: str) -> list[Hashable]:
    """Returns an identity for each record: its photo, or else its id.

    A photo's identity is a tuple, so that it never equals an id.
    """
    identity_by_path: dict[object, tuple[str]] = {}
    for path in set(photos):
        if type(path) is str:
            identity_by_path[path] = (normalize_path(path, root) if root or "/" in path else path,)
    if set(map(type, photos)) == {str}:
        return list(map(identity_by_path.__getitem__, photos))

    identities = _id_identities(key)
    for record, photo in enumerate(photos):
        # Two ids may have copies of one photo, so bytes tell images apart only where there are no image ids.
        if isinstance(photo, EmbeddedPhoto) and key.kind is not KeyKind.IMAGE_ID:
            identities[record] = (photo.digest,)
        elif photo in identity_by_path:
            identities[record] = identity_by_path[photo]
    return identities


def _has_embedded_photos(source: CaptionSource) -> bool:
    first_photos = (source.keys.photos or ())[:100]
    return any(isinstance(photo, EmbeddedPhoto) for photo in first_photos)


def _choose_grouping_key(source: CaptionSource) -> Key:
    """Returns the key that tells images apart in a source without image ids. Raises `DataError` if that is unclear."""
    keys = source.keys.candidates
    if source.keys.photos is not None:
        return keys[0]

    keys = [key for key in keys if not (is_row_number_name(key.name) and key.is_row_counter)] or keys
    likeliest = keys[0]
    all_group_alike = len({_grouping(key.values) for key in keys}) == 1
    has_one_other_column = len(source.table.columns) == len(source.columns) + 1
    if all_group_alike and (likeliest.kind is not KeyKind.UNNAMED or has_one_other_column):
        return likeliest

    # A record may have its own id and the ids of things that it belongs to. Only an `id` that repeats is the image's
    # id.
    is_named_id = normalize_column_name(likeliest.name) == "id" and not likeliest.is_row_counter
    if is_named_id and len(set(likeliest.values)) < len(likeliest.values):
        return likeliest

    choices = format_column_examples(source.table, [key.name for key in keys])
    raise DataError(
        f"{source.name} does not say which column tells its images apart:{choices}"
        f"\nSay which with {format_option('id-column')}."
    )


def _grouping(values: Sequence[Hashable]) -> tuple[int, ...]:
    """Returns the position at which each value first occurs. Columns that group records alike give the same result."""
    first_records: dict[Hashable, int] = {}
    return tuple([first_records.setdefault(value, record) for record, value in enumerate(values)])


def _choose_id_key(source: CaptionSource, image_indices: Sequence[int]) -> Key:
    """Returns the key that names the images of a source with photos: an id column, or else the photos' file names.

    A stored run's digest of its data includes these ids, so the choice must not change.
    """
    image_count = max(image_indices, default=-1) + 1
    has_embedded_photos = _has_embedded_photos(source)
    has_image_path_column = source.table.find("image") and not has_embedded_photos
    id_names = ["image_id", "id"] if has_image_path_column else [*IMAGE_ID_NAMES, "id"]

    for key in source.keys.candidates:
        has_id_name = key.name == KEY_COLUMN or (innermost_key(key.name) in id_names and not is_nested(key.name))
        if key.kind is KeyKind.FILE or not has_id_name:
            continue
        if key.kind is KeyKind.IMAGE_ID:
            _require_one_value_per_image(source, image_indices, key.values, "id")
            return key
        if len(set(zip(image_indices, map(str, key.values), strict=True))) == image_count:
            return key

    if has_embedded_photos:
        return _choose_id_key_for_embedded_photos(source, image_indices, image_count)
    return source.keys.candidates[0]


def _choose_id_key_for_embedded_photos(source: CaptionSource, image_indices: Sequence[int], image_count: int) -> Key:
    """Returns a key with one distinct value for each image, or else the records' positions within their splits.

    File names cannot be relied on here, because embedded photos often have no name, or share a few names.
    """
    splits = source.splits or [None] * len(image_indices)
    for key in source.keys.candidates:
        named_images = set(zip(image_indices, splits, key.values, strict=True))
        distinct_names = {(split, value) for _, split, value in named_images}
        if None not in key.values and len(named_images) == len(distinct_names) == image_count:
            return key

    record_counts: Counter[str | None] = Counter()
    positions: list[ImageId | None] = []
    for split in splits:
        positions.append(record_counts[split])
        record_counts[split] += 1
    return Key("", KeyKind.POSITION, positions)


def _require_one_value_per_image(
    source: CaptionSource, image_indices: Sequence[int], values: Sequence[Hashable], noun: str
) -> None:
    """Raises `DataError` if two records of one image have different values. `noun` says what the values are."""
    image_count = max(image_indices) + 1
    if len(set(zip(image_indices, values, strict=True))) == image_count:
        return

    first_records: dict[int, int] = {}
    for record, image_index in enumerate(image_indices):
        first_record = first_records.setdefault(image_index, record)
        if str(values[first_record]) != str(values[record]):
            raise DataError(
                f"{source.table.place(record)}: the image has another {noun} at {source.table.place(first_record)}. "
                f"To say which column tells images apart, give {format_option('id-column')}."
            )


def _too_many_captions_error(place: str) -> DataError:
    return DataError(f"{place}: the image has more than the limit of {MAX_CAPTIONS_PER_IMAGE:,} captions.")
