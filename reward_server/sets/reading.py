"""Builds a set's references, columns and photos from the rows that were read and the photos that a user named."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

from capcritic.common.errors import DataError, SettingError, format_name_list, needs_extra
from capcritic.common.photos import Photo
from capcritic.common.readers.locating import locate_photos
from capcritic.common.readers.options import ReadOptions
from capcritic.common.readers.rows import Row
from capcritic.common.tokenizer import choose_tokenizer
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.reward_server.sets.photo_encoding import to_photo

Images = str | PathLike[str] | Mapping[Any, Any] | list[Any]
"""The photos' folder, a dict of photos by image id, or a list of photos in the order of the references."""


def with_kept_columns(reading: ReadOptions, names: Sequence[str], are_required: bool) -> ReadOptions:
    """Returns read options that also keep these columns.

    `are_required` is False if the data may lack the columns, because each call can bring them instead.
    """
    return replace(reading, kept_columns=tuple(names), requires_kept_columns=are_required)


def collect_columns(rows: Sequence[Row]) -> dict[str, list[Any]]:
    """Returns the kept columns of these rows, each with a value for each row."""
    columns = {}
    names = rows[0].columns if rows else {}
    for name in names:
        columns[name] = [row.columns[name] for row in rows]
    return columns


def references_by_id(rows: Iterable[Row]) -> dict[str, list[str]]:
    """Returns the references by image id. Raises if two splits use the same id."""
    references: dict[str, list[str]] = {}
    for row in rows:
        image_id = str(row.label)
        if image_id in references:
            raise DataError(
                f"{row.place}: id {row.label} is in several splits. Take one of them, with --split (split=)."
            )
        references[image_id] = row.captions
    return references


def build_caption_set(rows: Sequence[Row], tokenizer: str, **fields: Any) -> CaptionSet:
    """Returns the set of these rows. `tokenizer` may be `auto`, and `fields` are further fields of the set."""
    references = references_by_id(rows)
    without_references = [image_id for image_id, texts in references.items() if not texts]
    if without_references:
        raise DataError(f"Image(s) {format_name_list(without_references)} have no reference with a word in it.")
    tokenizer = choose_tokenizer(chain.from_iterable(references.values()), tokenizer)
    return CaptionSet.from_references(references, tokenizer, columns=collect_columns(rows), **fields)


def find_row_photos(rows: Sequence[Row], source: object, images: Images | None) -> list[Photo]:
    """Returns each row's photo.

    Without `images`, the photos are looked for beside `source`, which the rows were read from.
    """
    if isinstance(images, list | tuple):
        if [row.label for row in rows] != list(range(len(images))):
            raise DataError("images= is a folder, a dict by id, or a list beside a plain list of references as long.")
        return [to_photo(image) for image in images]

    if isinstance(images, Mapping):
        by_id = {str(image_id): image for image_id, image in images.items()}
        missing = [row.label for row in rows if str(row.label) not in by_id]
        if missing:
            raise DataError(f"images= has no photo for {len(missing):,} image(s): {format_name_list(missing)}.")
        return [to_photo(by_id[str(row.label)]) for row in rows]

    file = Path(source) if isinstance(source, str | PathLike) else Path()
    root = file if file.is_dir() else file.parent
    paths = locate_photos(rows, file, root, None if images is None else Path(images))
    missing = [row.label for row, path in zip(rows, paths, strict=True) if not path.is_file()]
    if missing:
        raise DataError(
            f"A reward looks at the photos, and {len(missing):,} of them were not found: {format_name_list(missing)}. "
            "Give their folder as --images DIR (images= in Python)."
        )
    return [Photo.from_file(path) for path in paths]


def photos_by_id(images: Images | None) -> dict[str, Photo]:
    """Returns the photos of a set that has no references, by image id. In a folder, that is the path inside it."""
    if not images:
        return {}
    if isinstance(images, Mapping):
        return {str(image_id): to_photo(image) for image_id, image in images.items()}
    if not isinstance(images, str | PathLike) or not Path(images).is_dir():
        raise SettingError("With no references to name the photos, images= is their folder, or a dict of them by id.")

    with needs_extra("photos"):
        from capcritic.embedder.images.files import find_image_files

    return {path.relative_to(images).as_posix(): Photo.from_file(path) for path in find_image_files(Path(images))}


def photos_if_wanted(rows: Sequence[Row], source: object, images: Images | None, are_needed: bool) -> list[Photo]:
    """Returns the photos in `images`, or else the photos beside `source` if a reward needs photos.

    It is no error if there are none beside `source`, since each call may bring its photos instead.
    """
    if images:
        return find_row_photos(rows, source, images)
    if are_needed:
        with suppress(DataError):
            return find_row_photos(rows, source, None)
    return []
