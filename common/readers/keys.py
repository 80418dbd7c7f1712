"""The columns that say which image a record is of: its photo, and every column that may hold its id."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from numbers import Integral
from typing import Any

from capcritic.common.errors import DataError
from capcritic.common.matching import IMAGE_SUFFIX
from capcritic.common.readers.cells import is_null
from capcritic.common.readers.names import (
    IMAGE_ID_NAMES,
    PHOTO_NAMES,
    Hint,
    is_nested,
    last_part,
    names_ids,
    names_images,
    text_name,
)
from capcritic.common.readers.options import Reading, option
from capcritic.common.readers.prose import share
from capcritic.common.readers.roles import shown
from capcritic.common.readers.rows import Embedded, ImageId, Purpose, id_from_text, is_a_file_name, mentions_an_image
from capcritic.common.readers.table import KEY, Table, as_one_column

_LONGEST_PATH = 4096
_CAPTION_NUMBER = re.compile(rf"({IMAGE_SUFFIX}[.\d]*)#\d+$")
_could_be_an_id = re.compile(r"(?!-?\d*\.\d*[1-9]\d*$|(?i:true|false)$)\S{1,200}").fullmatch
# As pandas saves a PIL image. Its address is used again for other images, so it is no id.
_is_a_printed_object = re.compile(r"\[?<[\w.]+ [^<>]* at 0x[0-9A-Fa-f]+>\]?").fullmatch


class Kind(Enum):
    FILE = auto()
    IMAGE_ID = auto()
    """By its name, or because the user says so."""
    ID = auto()
    """Of the image, or of the caption, or of something else."""
    UNNAMED = auto()
    """Its name says nothing, but the table has no other."""
    POSITION = auto()


@dataclass(frozen=True, eq=False)
class Key:
    name: str
    kind: Kind
    values: Sequence[ImageId | None]

    @cached_property
    def counts_rows(self) -> bool:
        """Any two such columns match each other, whatever the order of their images."""
        first = str(self.values[0])
        numbers = range(int(first), int(first) + len(self.values)) if first in ("0", "1") else ()
        return bool(numbers) and all(str(value) == str(n) for value, n in zip(self.values, numbers, strict=True))

    def __str__(self) -> str:
        return "position" if self.kind is Kind.POSITION else "key" if self.name == KEY else repr(self.name)


@dataclass(frozen=True)
class Keys:
    all: list[Key]
    """The likeliest first. Never empty: a table with no other key has its positions."""
    photo_column: str | None
    photos: Sequence[str | Embedded | None] | None
    chosen: bool
    """The user named the id column."""

    @property
    def image_id(self) -> Key | None:
        return next((key for key in self.all if key.kind is Kind.IMAGE_ID), None)


def find_keys(table: Table, captions: Sequence[str], purpose: Purpose, reading: Reading) -> Keys:
    """`captions` are the columns that are known to hold those."""
    others = [name for name in table.columns if name not in captions and not _names_no_image(table, name)]
    photo_names = _photo_columns(table, others, purpose, reading)
    photo_column = photo_names[0] if photo_names else None
    photos = _photos(table, photo_names, purpose) if photo_names else None
    if named := next(filter(None, map(table.find, reading.id_columns)), None) if table.named else None:
        values = _file_names(photos or []) if named == photo_column else _ids(table, named)
        return Keys(
            [Key(named, Kind.FILE if named == photo_column else Kind.IMAGE_ID, values)], photo_column, photos, True
        )

    keys = [Key(photo_column, Kind.FILE, _file_names(photos))] if photo_column and photos else []
    keys += [Key(name, Kind.FILE, _file_names(_photos(table, [name], "references"))) for name in photo_names[1:]]
    for name in sorted((name for name in others if name not in photo_names), key=_likeliness):
        is_image_id = last_part(name) in (*IMAGE_ID_NAMES, *PHOTO_NAMES[:1]) or name == KEY
        if (is_image_id and last_part(name) != "image") or (names_ids(name) and _holds_ids(table.sample(name))):
            keys.append(Key(name, Kind.IMAGE_ID if is_image_id else Kind.ID, _ids(table, name, strict=is_image_id)))
    keys = [key for key in keys if any(value is not None for value in key.values)]
    if not keys and not photos:
        unnamed = [name for name in others if text_name(name).hint is Hint.UNKNOWN and _holds_ids(table.sample(name))]
        unnamed = [name for name in unnamed if share(map(str, table.sample(name)), _could_be_an_id) == 1]
        keys = [Key(name, Kind.UNNAMED, _ids(table, name, strict=False)) for name in unnamed]
    return Keys(keys or [positions(len(table))], photo_column, photos, False)


def positions(count: int) -> Key:
    return Key("", Kind.POSITION, range(count))


def checked_id(value: object) -> ImageId | None:
    if isinstance(value, str):
        return value or None
    if type(value) is int or is_null(value):
        return value if type(value) is int else None
    if (isinstance(value, Integral) and not isinstance(value, bool)) or (
        isinstance(value, float) and value.is_integer()
    ):
        return int(value)
    raise DataError(f"an image's id is text or a whole number, not {value!r:.80}.")


def _names_no_image(table: Table, name: str) -> bool:
    """Whether a column that looks like a key tells nothing apart, or tells the captions apart and not the images."""
    texts = [cell for cell in table.sample(name) if isinstance(cell, str)]
    if texts and all(map(_is_a_printed_object, texts)):
        return True
    # Localized Narratives has the recording of each spoken caption.
    id_column = table.find("image_id")
    is_other_media = texts and all(map(is_a_file_name, texts)) and not any(map(mentions_an_image, texts))
    if not (id_column and is_other_media) or names_images(name):
        return False
    image_ids = [*map(str, table.columns[id_column])]
    return len(set(zip(image_ids, map(str, table.columns[name]), strict=True))) > len(set(image_ids))


def _likeliness(name: str) -> tuple[int, bool]:
    order = [*IMAGE_ID_NAMES, "id"]
    return order.index(last_part(name)) if last_part(name) in order else -1 if name == KEY else 99, is_nested(name)


def _holds_ids(sample: Sequence[Any]) -> bool:
    try:
        return all(len(str(checked_id(value))) < _LONGEST_PATH for value in sample)
    except DataError:
        return False


def _ids(table: Table, name: str, strict: bool = True) -> Sequence[ImageId | None]:
    values = table.columns[name]
    if table.from_text:
        return [id_from_text(_without_number(value)) if value else None for value in values]
    if set(map(type, values)) == {int}:
        return values
    ids = []
    for row, value in enumerate(values):
        try:
            ids.append(checked_id(value))
        except DataError as error:
            if strict:
                raise DataError(f"{table.place(row)}: {error}") from None
            ids.append(None)
    return ids


def _without_number(name: str) -> str:
    return _CAPTION_NUMBER.sub(r"\1", name) if "#" in name else name


def _photo_columns(table: Table, names: Sequence[str], purpose: Purpose, reading: Reading) -> list[str]:
    """The photos' column, and then any others that name files."""
    if reading.photo_column and (named := table.find(reading.photo_column)):
        return [named]
    samples = {name: [_first(cell) for cell in table.sample(name)] for name in names if name != KEY}
    embedded = [name for name, cells in samples.items() if cells and isinstance(cells[0], Embedded)]
    textual = [name for name, cells in samples.items() if cells and all(map(_is_a_path, cells))]
    by_name = sorted(
        (name for name in [*embedded, *textual] if last_part(name) in PHOTO_NAMES),
        key=lambda name: (name not in embedded, is_nested(name), PHOTO_NAMES.index(last_part(name))),
    )
    if by_name and (by_name[0] in embedded or not embedded):
        return by_name
    by_value = embedded or [
        name
        for name in textual
        if last_part(name) not in (*IMAGE_ID_NAMES, "id") and share(samples[name], is_a_file_name) == 1
    ]
    if len(by_value) > 1 and purpose == "training":
        raise DataError(
            f"{table.source} has several columns that could hold the photos:{shown(table, by_value)}\n"
            f"Say which with {option('photo-column')}."
        )
    return [*by_value, *by_name]


def _first(cell: object) -> Any:
    return cell[0] if isinstance(cell, list | tuple) and cell else cell


def _is_a_path(cell: object) -> bool:
    return isinstance(cell, str) and len(cell) < _LONGEST_PATH


def _photos(table: Table, names: Sequence[str], purpose: Purpose) -> list[str | Embedded | None]:
    cells = as_one_column([table.columns[name] for name in names]) if len(names) > 1 else None
    cells = cells or list(table.columns[names[0]])
    if set(map(type, cells)) != {str}:
        cells = [_one_photo(cell, names[0], purpose, table, row) for row, cell in enumerate(cells)]
    spelt: dict[Any, str | Embedded | None] = dict.fromkeys(
        cells
    )  # A path is usually written for each of its captions.
    for cell in spelt:
        if isinstance(cell, str):
            if "\0" in cell:
                raise DataError(f"{table.place(cells.index(cell))}: '{names[0]}': {cell!r:.80} is not a file name.")
            path = cell.strip().replace("\\", "/")
            spelt[cell] = (_without_number(path) if table.from_text else path) or None
        else:
            spelt[cell] = cell
    photos = [*map(spelt.__getitem__, cells)]
    # In Karpathy's files, `filepath` is the folder that `filename` is in.
    if last_part(names[0]) == "filename" and (folders := table.find("filepath")) and table.find("sentences"):
        pairs = zip(table.columns[folders], photos, strict=True)
        return [
            f"{folder}/{photo}" if photo and isinstance(folder, str) and folder else photo for folder, photo in pairs
        ]
    return photos


def _one_photo(cell: object, name: str, purpose: Purpose, table: Table, row: int) -> str | Embedded | None:
    if purpose == "training" and isinstance(cell, list | tuple) and len(cell) > 1:
        raise DataError(f"{table.place(row)}: '{name}' holds {len(cell)} photos, and a captioner takes one.")
    photo = None if is_null(cell) or cell in ([], ()) else _first(cell)
    if photo is not None and not isinstance(photo, str | Embedded):
        raise DataError(f"{table.place(row)}: '{name}': {photo!r:.80} is not a file name.")
    return photo


def _file_names(photos: Sequence[str | Embedded | None]) -> list[ImageId | None]:
    return [photo.name if isinstance(photo, Embedded) else photo for photo in photos]
