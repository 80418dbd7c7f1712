"""From what a user has read or named to a set's references and photos."""

import io
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

from capcritic.common.errors import DataError, SettingError, listed, needs_extra
from capcritic.common.photos import Photo
from capcritic.common.readers.locating import locate_photos
from capcritic.common.readers.options import Reading
from capcritic.common.readers.rows import Row
from capcritic.common.tokenizer import tokenizer_for
from capcritic.reward_server.sets.caption_set import CaptionSet

Images = str | PathLike[str] | Mapping[Any, Any] | list[Any]
"""The photos' folder, or each one by its image's id or place."""


def keeping_columns(reading: Reading, names: Sequence[str], are_required: bool) -> Reading:
    """Returns a reading that also keeps these columns. They need not be there if each call can bring them instead."""
    return replace(reading, kept_columns=tuple(names))


def columns_of(rows: Sequence[Row]) -> dict[str, list[Any]]:
    """Returns the kept columns of these rows, each with a value for each row."""
    columns = {}
    for name in rows[0].columns if rows else ():
        columns[name] = [row.columns[name] for row in rows]
    return columns


def references_of(rows: Iterable[Row]) -> dict[str, list[str]]:
    references: dict[str, list[str]] = {}
    for row in rows:
        if references.setdefault(str(row.label), row.captions) is not row.captions:
            raise DataError(
                f"{row.place}: id {row.label} is in several splits. Take one of them, with --split (split=)."
            )
    return references


def set_of(rows: Sequence[Row], tokenizer: str, **fields: Any) -> CaptionSet:
    """`tokenizer` may be `auto`."""
    references = references_of(rows)
    if blank := [image_id for image_id, texts in references.items() if not texts]:
        raise DataError(f"Image(s) {listed(blank)} have no reference with a word in it.")
    tokenizer = tokenizer_for(chain.from_iterable(references.values()), tokenizer)
    return CaptionSet.of(references, tokenizer, **{"columns": columns_of(rows), **fields})


def photos_of(rows: Sequence[Row], source: object, images: Images | None) -> list[Photo]:
    """Without `images`, they are looked for beside `source`, which the rows were read from, as training does."""
    if isinstance(images, list | tuple):
        if [row.label for row in rows] != [*range(len(images))]:
            raise DataError("images= is a folder, a dict by id, or a list beside a plain list of references as long.")
        return [*map(photo_of, images)]
    if isinstance(images, Mapping):
        by_id = {str(image_id): photo for image_id, photo in images.items()}
        if lacking := [row.label for row in rows if str(row.label) not in by_id]:
            raise DataError(f"images= has no photo for {len(lacking):,} image(s): {listed(lacking)}.")
        return [photo_of(by_id[str(row.label)]) for row in rows]
    file = Path(source) if isinstance(source, str | PathLike) else Path()
    paths = locate_photos(rows, file, file if file.is_dir() else file.parent, None if images is None else Path(images))
    if lacking := [row.label for row, path in zip(rows, paths, strict=True) if not path.is_file()]:
        raise DataError(
            f"A reward looks at the photos, and {len(lacking):,} of them were not found: {listed(lacking)}. "
            "Give their folder as --images DIR (images= in Python)."
        )
    return [*map(Photo.of, paths)]


def photos_by_id(images: Images | None) -> dict[str, Photo]:
    """For a set with no references."""
    if not isinstance(images := images or {}, Mapping):
        raise SettingError("With no references to name the photos, images= is a dict of them by id.")
    return {str(image_id): photo_of(each) for image_id, each in images.items()}


def photos_if_wanted(rows: Sequence[Row], source: object, images: Images | None, are_needed: bool) -> list[Photo]:
    """Those that are needed and not named need not be found, since they may come with each call instead."""
    if images:
        return photos_of(rows, source, images)
    with suppress(DataError):
        return photos_of(rows, source, None) if are_needed else []
    return []


def photo_of(given: Any, keep_bytes: bool = False) -> Photo:
    """Takes a path, a file's bytes or a PIL image. With `keep_bytes`, the caller may then write over the file."""
    if isinstance(given, Photo):
        return given
    if isinstance(given, Mapping) and given.keys() == {"bytes", "path"}:  # As `datasets` holds one, undecoded.
        given = given["bytes"] or given["path"]
    if isinstance(given, str | PathLike | bytes):
        return Photo.of(given if isinstance(given, bytes) else Path(given), keep_bytes)
    if not hasattr(given, "getexif"):
        raise DataError(f"A photo is a path, a file's bytes or a PIL image, not {given!r:.80}.")
    with needs_extra("models"):
        from capcritic.embedder.images.files import upright_rgb

    upright_rgb(given).save(file := io.BytesIO(), "PNG", compress_level=1)
    return Photo.of(file.getvalue())
