"""Finds the columns that say which image a record belongs to: its photo, and every column that may hold its id."""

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
    NameHint,
    classify_name,
    innermost_key,
    is_id_name,
    is_image_name,
    is_nested,
)
from capcritic.common.readers.options import ReadOptions, format_option
from capcritic.common.readers.prose import fraction_passing
from capcritic.common.readers.roles import format_column_examples
from capcritic.common.readers.rows import EmbeddedPhoto, ImageId, Purpose, has_image_suffix, is_file_name, parse_id
from capcritic.common.readers.table import KEY_COLUMN, Table, coalesce_columns

_MAX_PATH_LENGTH = 4096
_ID_NAMES_BY_PREFERENCE = (*IMAGE_ID_NAMES, "id")
# The `#0` in Flickr's `name.jpg#0`.
_CAPTION_NUMBER = re.compile(rf"({IMAGE_SUFFIX}[.\d]*)#\d+$")
# One word that is neither a fraction nor a boolean.
_could_be_id = re.compile(r"(?!-?\d*\.\d*[1-9]\d*$|(?i:true|false)$)\S{1,200}").fullmatch
# pandas saves a PIL image as its repr. The memory address in it is used again for other images, so it is no id.
_is_object_repr = re.compile(r"\[?<[\w.]+ [^<>]* at 0x[0-9A-Fa-f]+>\]?").fullmatch

_PhotoCell = str | EmbeddedPhoto | None


class KeyKind(Enum):
    """What a key's values are."""

    FILE = auto()
    """The paths or file names of the photos."""
    IMAGE_ID = auto()
    """Image ids. The column's name shows that they identify images, or the user said so."""
    ID = auto()
    """Ids that may belong to images, to captions or to something else."""
    UNNAMED = auto()
    """Values that look like ids, in a column whose name says nothing.

    Such a column is used only if there is no other key.
    """
    POSITION = auto()
    """The records' positions."""


@dataclass(frozen=True, eq=False)
class Key:
    """A column that may identify images, with its value for each record."""

    name: str
    kind: KeyKind
    values: Sequence[ImageId | None]

    @cached_property
    def is_row_counter(self) -> bool:
        """Whether the values count up from 0 or 1. Any two such columns match, whatever the order of their images."""
        first_value = str(self.values[0])
        if first_value not in ("0", "1"):
            return False
        return all(str(value) == str(number) for number, value in enumerate(self.values, start=int(first_value)))

    def __str__(self) -> str:
        if self.kind is KeyKind.POSITION:
            return "position"
        if self.name == KEY_COLUMN:
            return "key"
        return repr(self.name)


@dataclass(frozen=True)
class Keys:
    """All that a table offers for identifying its images."""

    candidates: list[Key]
    """The keys, likeliest first.

    The list is never empty, since a table with no other key uses its records' positions.
    """
    photo_column: str | None
    photos: Sequence[_PhotoCell] | None
    """The photo of each record, if there is a photo column."""
    is_named_by_user: bool
    """Whether the user named the id column, which is then the only key."""

    @property
    def image_id(self) -> Key | None:
        """The likeliest key that is known to hold image ids, or None."""
        return next((key for key in self.candidates if key.kind is KeyKind.IMAGE_ID), None)


def find_keys(table: Table, caption_columns: Sequence[str], purpose: Purpose, reading: ReadOptions) -> Keys:
    """Returns the table's photos and keys. They are looked for in every column but the caption columns."""
    candidates = [name for name in table.columns if name not in caption_columns and not _is_false_key(table, name)]
    photo_columns = _find_photo_columns(table, candidates, purpose, reading)
    photo_column = photo_columns[0] if photo_columns else None
    photos = _read_photos(table, photo_columns, purpose) if photo_columns else None

    named_column = table.find_first(reading.id_columns) if table.has_column_names else None
    if named_column:
        if named_column == photo_column:
            key = Key(named_column, KeyKind.FILE, _file_names(photos or []))
        else:
            key = Key(named_column, KeyKind.IMAGE_ID, _read_ids(table, named_column))
        return Keys([key], photo_column, photos, is_named_by_user=True)

    keys = []
    if photo_column and photos:
        keys.append(Key(photo_column, KeyKind.FILE, _file_names(photos)))
    for name in photo_columns[1:]:
        keys.append(Key(name, KeyKind.FILE, _file_names(_read_photos(table, [name], "references"))))
    keys += _find_id_keys(table, [name for name in candidates if name not in photo_columns])
    keys = [key for key in keys if _has_any_value(key)]

    if not keys and not photos:
        keys = _find_unnamed_keys(table, candidates)
    return Keys(keys or [position_key(len(table))], photo_column, photos, is_named_by_user=False)


def position_key(count: int) -> Key:
    """Returns the key that identifies each of `count` records by its position."""
    return Key("", KeyKind.POSITION, range(count))


def validate_image_id(value: object) -> ImageId | None:
    """Returns the value as an id, or None if it is empty. Raises `DataError` unless it is text or a whole number."""
    if isinstance(value, str):
        return value or None
    if type(value) is int:
        return value
    if is_null(value):
        return None
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    raise DataError(f"an image's id is text or a whole number, not {value!r:.80}.")


def _has_any_value(key: Key) -> bool:
    return any(value is not None for value in key.values)


def _is_false_key(table: Table, name: str) -> bool:
    """Returns whether a column that looks like a key identifies nothing, or identifies captions and not images."""
    texts = [cell for cell in table.sample(name) if isinstance(cell, str)]
    if not texts:
        return False
    if all(_is_object_repr(text) for text in texts):
        return True

    # Localized Narratives has the audio file of each spoken caption, so one image id has several such files.
    id_column = table.find("image_id")
    holds_other_media = all(is_file_name(text) and not has_image_suffix(text) for text in texts)
    if not id_column or not holds_other_media or is_image_name(name):
        return False
    image_ids = list(map(str, table.columns[id_column]))
    id_and_file_pairs = set(zip(image_ids, map(str, table.columns[name]), strict=True))
    return len(id_and_file_pairs) > len(set(image_ids))


def _find_id_keys(table: Table, names: Sequence[str]) -> list[Key]:
    """Returns a key for each of these columns whose name suggests ids, likeliest first."""
    keys = []
    for name in sorted(names, key=_id_name_rank):
        key_name = innermost_key(name)
        if name == KEY_COLUMN or key_name in IMAGE_ID_NAMES:
            keys.append(Key(name, KeyKind.IMAGE_ID, _read_ids(table, name)))
        elif is_id_name(name) and _are_valid_ids(table.sample(name)):
            # A column named `image` that holds no paths holds the images' ids.
            is_image_id = key_name == "image"
            kind = KeyKind.IMAGE_ID if is_image_id else KeyKind.ID
            keys.append(Key(name, kind, _read_ids(table, name, strict=is_image_id)))
    return keys


def _find_unnamed_keys(table: Table, names: Sequence[str]) -> list[Key]:
    """Returns a key for each of these columns whose name says nothing, but whose values look like ids."""
    keys = []
    for name in names:
        if classify_name(name).hint is not NameHint.UNKNOWN:
            continue
        sample = table.sample(name)
        if sample and _are_valid_ids(sample) and all(_could_be_id(str(cell)) for cell in sample):
            keys.append(Key(name, KeyKind.UNNAMED, _read_ids(table, name, strict=False)))
    return keys


def _id_name_rank(name: str) -> tuple[int, bool]:
    """Returns a sort key that puts the likeliest id column first, and a top-level column before a nested column."""
    key_name = innermost_key(name)
    if name == KEY_COLUMN:
        rank = -1
    elif key_name in _ID_NAMES_BY_PREFERENCE:
        rank = _ID_NAMES_BY_PREFERENCE.index(key_name)
    else:
        rank = len(_ID_NAMES_BY_PREFERENCE)
    return rank, is_nested(name)


def _are_valid_ids(sample: Sequence[Any]) -> bool:
    try:
        return all(len(str(validate_image_id(value))) < _MAX_PATH_LENGTH for value in sample)
    except DataError:
        return False


def _read_ids(table: Table, name: str, strict: bool = True) -> Sequence[ImageId | None]:
    """Returns a column's cells as ids. A cell that is no valid id is an error if `strict`, and otherwise None."""
    cells = table.columns[name]
    if table.from_text:
        return [parse_id(_strip_caption_number(cell)) if cell else None for cell in cells]
    if set(map(type, cells)) == {int}:
        return cells

    ids = []
    for row, cell in enumerate(cells):
        try:
            ids.append(validate_image_id(cell))
        except DataError as error:
            if strict:
                raise DataError(f"{table.place(row)}: {error}") from None
            ids.append(None)
    return ids


def _strip_caption_number(name: str) -> str:
    return _CAPTION_NUMBER.sub(r"\1", name) if "#" in name else name


def _find_photo_columns(table: Table, names: Sequence[str], purpose: Purpose, reading: ReadOptions) -> list[str]:
    """Returns the column of the photos, followed by any other columns that name files."""
    named_column = table.find_first(reading.photo_columns)
    if named_column:
        return [named_column]

    embedded_columns = []
    path_samples: dict[str, list[str]] = {}
    for name in names:
        sample = [_first_item(cell) for cell in table.sample(name)]
        if name == KEY_COLUMN or not sample:
            continue
        if isinstance(sample[0], EmbeddedPhoto):
            embedded_columns.append(name)
        elif all(isinstance(cell, str) and len(cell) < _MAX_PATH_LENGTH for cell in sample):
            path_samples[name] = sample

    def rank(name: str) -> tuple[bool, bool, int]:
        return name not in embedded_columns, is_nested(name), PHOTO_NAMES.index(innermost_key(name))

    columns_by_name = [name for name in [*embedded_columns, *path_samples] if innermost_key(name) in PHOTO_NAMES]
    columns_by_name.sort(key=rank)
    if columns_by_name and (columns_by_name[0] in embedded_columns or not embedded_columns):
        return columns_by_name

    columns_by_value = embedded_columns or [
        name
        for name, sample in path_samples.items()
        if innermost_key(name) not in _ID_NAMES_BY_PREFERENCE and fraction_passing(sample, is_file_name) == 1
    ]
    if len(columns_by_value) > 1 and purpose == "training":
        raise DataError(
            f"{table.source} has several columns that could hold the photos:"
            f"{format_column_examples(table, columns_by_value)}\n"
            f"Say which with {format_option('photo-column')}."
        )
    return [*columns_by_value, *columns_by_name]


def _first_item(cell: object) -> Any:
    return cell[0] if isinstance(cell, list | tuple) and cell else cell


def _read_photos(table: Table, names: Sequence[str], purpose: Purpose) -> list[_PhotoCell]:
    """Returns each record's photo.

    The columns in `names` are merged if no record has a photo in two of them. Otherwise only the first column is read.
    """
    column = names[0]
    cells = coalesce_columns([table.columns[name] for name in names]) if len(names) > 1 else None
    if not cells:
        cells = list(table.columns[column])
    if set(map(type, cells)) != {str}:
        cells = [_parse_photo_cell(cell, table, row, column, purpose) for row, cell in enumerate(cells)]

    # A path is usually repeated for each of its captions, so each distinct cell is cleaned only once.
    photo_by_cell: dict[Any, _PhotoCell] = dict.fromkeys(cells)
    for cell in photo_by_cell:
        if not isinstance(cell, str):
            photo_by_cell[cell] = cell
            continue
        if "\0" in cell:
            raise DataError(f"{table.place(cells.index(cell))}: '{column}': {cell!r:.80} is not a file name.")
        path = cell.strip().replace("\\", "/")
        if table.from_text:
            path = _strip_caption_number(path)
        photo_by_cell[cell] = path or None

    photos = list(map(photo_by_cell.__getitem__, cells))
    return _prefix_karpathy_folders(table, column, photos)


def _prefix_karpathy_folders(table: Table, column: str, photos: list[_PhotoCell]) -> list[_PhotoCell]:
    """Puts the photo's folder, which Karpathy's files keep in `filepath`, before each `filename`."""
    folder_column = table.find("filepath")
    if innermost_key(column) != "filename" or not folder_column or not table.find("sentences"):
        return photos
    return [
        f"{folder}/{photo}" if photo and isinstance(folder, str) and folder else photo
        for folder, photo in zip(table.columns[folder_column], photos, strict=True)
    ]


def _parse_photo_cell(cell: object, table: Table, row: int, column: str, purpose: Purpose) -> _PhotoCell:
    if purpose == "training" and isinstance(cell, list | tuple) and len(cell) > 1:
        raise DataError(f"{table.place(row)}: '{column}' holds {len(cell)} photos, and a captioner takes one.")
    if is_null(cell) or cell in ([], ()):
        return None

    photo = _first_item(cell)
    if photo is not None and not isinstance(photo, str | EmbeddedPhoto):
        raise DataError(f"{table.place(row)}: '{column}': {photo!r:.80} is not a file name.")
    return photo


def _file_names(photos: Sequence[_PhotoCell]) -> list[ImageId | None]:
    return [photo.name if isinstance(photo, EmbeddedPhoto) else photo for photo in photos]
