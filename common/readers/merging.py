"""From a record for each line to a row for each image, with the id that it is known by."""

import os
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from capcritic.common.errors import DataError
from capcritic.common.readers.keys import Key, Kind
from capcritic.common.readers.lines import MAX_CAPTIONS_PER_IMAGE
from capcritic.common.readers.names import IMAGE_ID_NAMES, is_nested, last_part, names_a_counter, plain
from capcritic.common.readers.options import option
from capcritic.common.readers.roles import shown
from capcritic.common.readers.rows import Embedded, ImageId, Row
from capcritic.common.readers.source import Source
from capcritic.common.readers.table import KEY


class Images(NamedTuple):
    rows: list[Row]
    owners: list[int]
    """For each record, its place in `rows`."""
    named_by: Key
    """Where the rows' ids are from."""


def is_grouped(source: Source) -> bool:
    """Whether the source says by itself which records are of one image."""
    return source.keys.photos is not None or source.keys.image_id is not None


def merge_records(source: Source, by: Key | None = None, root: str = "", keep_repeats: bool = False) -> Images:
    """Join the records of each photo, or else of each id. Paths are relative to `root`.

    `by` is for a source that is not grouped. Left out, the source must have only one way to be.
    """
    keys, table = source.keys, source.table
    key = keys.all[0] if keys.chosen else keys.image_id or by or _only_key(source)
    photos = keys.photos or [None] * len(table)
    identities = _identities(source, key, root)
    numbers: dict[Hashable, int] = {}
    owners = [numbers.setdefault(identity, len(numbers)) for identity in identities]
    named_by = key if keys.chosen or keys.photos is None else _naming_key(source, owners)
    ids = [None] * len(table) if named_by.kind is Kind.FILE else named_by.values
    splits = source.splits or [None] * len(table)

    rows: list[Row] = []
    for record, (owner, captions) in enumerate(zip(owners, source.captions, strict=True)):
        if owner == len(rows):
            photo = photos[record]
            path, embedded = (photo.name, photo) if isinstance(photo, Embedded) else (photo, None)
            rows.append(Row(table.place(record), ids[record], path, captions[:], splits[record], embedded))
            continue
        row = rows[owner]
        if source.splits and splits[record] != row.split and splits[record] is not None:
            if row.split is not None:
                raise DataError(f"{table.place(record)}: {row.image or row.label} has another 'split' at {row.place}.")
            row.split = splits[record]
        # Some files repeat an image's whole list of references in each of its records.
        if keep_repeats or len(captions) < 2 or captions != row.captions:
            row.captions += captions
        if len(row.captions) > MAX_CAPTIONS_PER_IMAGE:
            raise _too_many(table.place(record))
    if crowded := next((row for row in rows if len(row.captions) > MAX_CAPTIONS_PER_IMAGE), None):
        raise _too_many(crowded.place)
    if keys.chosen and keep_repeats and keys.photos is not None:
        _require_one_each(source, owners, [getattr(photo, "digest", photo) for photo in photos], "photo")
    return Images(rows, owners, named_by)


def name_images(images: Sequence[Row], names: Sequence[str] | None = None) -> None:
    """An image without an id is known by its file's name, or by its path where two share a name."""
    names = names or [(row.image or "").rpartition("/")[2] if row.image_id is None else "" for row in images]
    counts = Counter(names)
    owners: dict[tuple[str | None, str], Row] = {}
    for row, name in zip(images, names, strict=True):
        row.image_id = name if row.image_id is None and counts[name] == 1 else row.label
        if (owner := owners.setdefault((row.split, str(row.image_id)), row)) is not row:
            raise DataError(f"{row.place}: id {row.image_id} belongs to another image at {owner.place}.")


def location(written: str, root: str) -> str:
    # os.path, because pathlib takes several times as long, and its expanduser raises on a file named ~x.jpg.
    return os.path.join(root, os.path.expanduser(os.path.normpath(written)))  # noqa: PTH111, PTH118


def _identities(source: Source, key: Key, root: str) -> Sequence[Hashable]:
    table, photos = source.table, source.keys.photos
    by_photo = photos is not None and (key.kind is Kind.FILE or not source.keys.chosen)
    are_paths = by_photo and set(map(type, photos or ())) == {str}
    identities: list[Hashable] = [] if are_paths else [None if value is None else str(value) for value in key.values]
    if photos is not None and by_photo:
        places: dict[object, tuple[str]] = {
            path: (location(path, root) if root or "/" in path else path,) for path in {*photos} if type(path) is str
        }
        if are_paths:
            identities = [*map(places.__getitem__, photos)]
        else:
            for record, photo in enumerate(photos):
                # Two ids may have copies of one photo, so bytes tell images apart only where ids do not.
                if isinstance(photo, Embedded) and key.kind is not Kind.IMAGE_ID:
                    identities[record] = (photo.digest,)
                elif photo in places:
                    identities[record] = places[photo]
    if None in identities:
        raise DataError(f"{table.place(identities.index(None))}: the image's id or file name is empty.")
    # Each split may number its own records from 0.
    splits = table.splits or (None if is_grouped(source) and not _has_embedded(source) else source.splits)
    return list(zip(splits, identities, strict=True)) if splits else identities


def _has_embedded(source: Source) -> bool:
    return any(isinstance(photo, Embedded) for photo in (source.keys.photos or ())[:100])


def _only_key(source: Source) -> Key:
    keys = source.keys.all
    if source.keys.photos is not None:
        return keys[0]
    keys = [key for key in keys if not (names_a_counter(key.name) and key.counts_rows)] or keys
    groupings = {tuple(_first_records(key.values)) for key in keys}
    if len(groupings) == 1 and (
        keys[0].kind is not Kind.UNNAMED or len(source.table.columns) == len(source.columns) + 1
    ):
        return keys[0]
    # Of a record's own id and the ids of things that it belongs to, only a column named `id` says which it is.
    if plain(keys[0].name) == "id" and not keys[0].counts_rows and len(set(keys[0].values)) < len(keys[0].values):
        return keys[0]
    choices = shown(source.table, [key.name for key in keys])
    raise DataError(
        f"{source.name} does not say which column tells its images apart:{choices}"
        f"\nSay which with {option('id-column')}."
    )


def _first_records(values: Sequence[Hashable]) -> list[int]:
    firsts: dict[Hashable, int] = {}
    return [firsts.setdefault(value, record) for record, value in enumerate(values)]


def _naming_key(source: Source, owners: Sequence[int]) -> Key:
    """The ids that go with the photos, or else the photos' own names. A stored run's digest of its data holds these."""
    keys = source.keys
    usual = ("image_id", "id") if source.table.find("image") and not _has_embedded(source) else (*IMAGE_ID_NAMES, "id")
    for key in keys.all:
        if key.kind is not Kind.FILE and (
            key.name == KEY or (last_part(key.name) in usual and not is_nested(key.name))
        ):
            if key.kind is Kind.IMAGE_ID:
                _require_one_each(source, owners, key.values, "id")
                return key
            if len(set(zip(owners, map(str, key.values), strict=True))) == max(owners) + 1:
                return key
    if not _has_embedded(source):
        return keys.all[0]
    # Embedded photos often have no names, or the same few.
    for key in keys.all:
        pairs = set(zip(owners, source.splits or [None] * len(owners), key.values, strict=True))
        if None not in key.values and len(pairs) == len({pair[1:] for pair in pairs}) == max(owners) + 1:
            return key
    within_split: dict[str | None, int] = Counter()
    numbers: list[ImageId | None] = []
    for split in source.splits or [None] * len(owners):
        numbers.append(within_split[split])
        within_split[split] += 1
    return Key("", Kind.POSITION, numbers)


def _require_one_each(source: Source, owners: Sequence[int], values: Sequence[Hashable], what: str) -> None:
    if len(set(zip(owners, values, strict=True))) == max(owners) + 1:
        return
    firsts: dict[int, int] = {}
    for record, owner in enumerate(owners):
        if str(values[first := firsts.setdefault(owner, record)]) != str(values[record]):
            raise DataError(
                f"{source.table.place(record)}: the image has another {what} at {source.table.place(first)}. To say "
                f"which column tells images apart, give {option('id-column')}."
            )


def _too_many(place: str) -> DataError:
    return DataError(f"{place}: the image has more than the limit of {MAX_CAPTIONS_PER_IMAGE:,} captions.")
