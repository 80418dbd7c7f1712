"""The shapes that captions have in dicts and lists, whether those come from a JSON file or from a caller."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from capcritic.common.errors import DataError
from capcritic.common.readers.cells import is_null, is_one_caption
from capcritic.common.readers.keys import checked_id
from capcritic.common.readers.names import Hint, names_captions, names_ids, names_images, plain, text_name
from capcritic.common.readers.options import Reading
from capcritic.common.readers.rows import Purpose, is_a_file_name, kind_of_split, split_named
from capcritic.common.readers.table import KEY, Table

Pairs = Iterable[tuple[Any, Any]]

_LISTS_OF_RECORDS = ("annotations", "images", "data", "predictions", "results")
_ABOUT_THE_FILE = ("info", "meta", "metadata", "config", "licenses", "categories")
_MOST_COLUMNS, _MOST_SPLITS = 200, 20


def table_of_list(items: Sequence[Any], source: str, place: Callable[[int], str] | None = None) -> Table:
    place = place or (lambda row: f"{source}[{row}]")
    are_records = [type(item) is dict or isinstance(item, Mapping) for item in items]
    if not any(are_records):
        if items and all(_is_an_id_and_captions(item) for item in items):
            return table_of_pairs([(item[0], item[1] if len(item) == 2 else item[1:]) for item in items], source)
        return Table(source, {"caption": items}, place, named=False)
    if not all(are_records):
        row = are_records.index(False)
        raise DataError(f"{place(row)}: not a JSON object with an image and its captions, but {items[row]!r:.80}.")
    if all(len(item) == 1 for item in items):
        keys = {key for item in items for key in item}
        if (len(keys) > 1 or _looks_like_an_id(next(iter(keys)))) and not all(map(_names_a_column, keys)):
            return table_of_pairs(chain.from_iterable(item.items() for item in items), source)
    return Table.of_records(items, source, place)


def table_of_pairs(pairs: Pairs, source: str) -> Table:
    """From `{id: captions}`, or `{id: record}`."""
    keys, values = map(list, zip(*pairs, strict=True)) if (pairs := list(pairs)) else ([], [])

    def place(row: int) -> str:
        return f"{source}, id {keys[row]!r:.80}"

    if not values or not all(isinstance(value, Mapping) and not is_one_caption(value) for value in values):
        return Table(source, {KEY: keys, "caption": values}, place, named=False)
    table = Table.of_records(values, source, place)
    # pandas writes its index as the keys. If the records name their images, those are only the records' numbers.
    is_index = any(map(names_ids, table.columns)) and [*map(str, keys)] == [*map(str, range(len(keys)))]
    index_name = "index" if is_index or _has_repeats_of_an_image(table) else KEY
    return replace(table, columns={index_name: keys} | table.columns)


def table_of_mapping(
    document: Mapping[Any, Any],
    source: str,
    purpose: Purpose,
    reading: Reading,
    as_written: Callable[[], Pairs] | None = None,
) -> Table:
    """`as_written` gives the members with any repeated keys, which a dict has lost."""
    if len(document) > _MOST_COLUMNS:
        return table_of_pairs(as_written() if as_written else document.items(), source)

    def inner(key: object) -> Table:
        value, name = document[key], f"{source}, {key}"
        return (
            table_of_mapping(value, name, purpose, reading)
            if isinstance(value, Mapping)
            else table_of_list(value, name)
        )

    keys = {plain(key): key for key in document if isinstance(key, str)}
    collections = [
        key for key, value in document.items() if _is_records(value) or (isinstance(value, Mapping) and value)
    ]
    listings = {name: key for name, key in keys.items() if _is_records(document[key])}

    if "annotations" in listings and "images" in listings and purpose != "predictions":
        return _coco(document[keys["annotations"]], document[keys["images"]], source, reading)
    if {"columns", "data"} <= keys.keys() and isinstance(document[keys["columns"]], list):
        return _pandas_split(document[keys["columns"]], document[keys["data"]], source)
    if splits := _splits_of(document, collections):
        return Table.joined([inner(key).in_split(split_named(str(key))) for key in splits], source)
    if _is_columns(document, reading):
        return _columns(document, source)

    is_one_record = any(names_images(name) and key not in collections for name, key in keys.items())
    wanted = Hint.PREDICTION if purpose == "predictions" else Hint.REFERENCE
    wrappers = [key for key in collections if not is_one_record and text_name(str(key))[:2] == (wanted, True)]
    wrappers += [keys[name] for name in _LISTS_OF_RECORDS if keys.get(name) in collections]
    is_one_record |= "id" in keys and any(map(_names_a_column, keys)) and not listings
    if not wrappers and not is_one_record:
        has_one_listing = len(collections) == 1 < len(document) and bool(listings)
        named = [key for key in collections if has_one_listing or _names_a_column(key)]
        wrappers, is_one_record = (named, False) if len(named) == 1 else ([], bool(named))
    if wrappers:
        return replace(inner(wrappers[0]), source=source)
    if is_one_record or not keys.keys().isdisjoint({"caption", "captions"}):
        return Table.of_records([document], source, lambda _: source)
    return table_of_pairs(as_written() if as_written else document.items(), source)


def _is_records(value: object) -> bool:
    return isinstance(value, list) and (not value or isinstance(value[0], Mapping))


def _looks_like_an_id(key: object) -> bool:
    return not isinstance(key, str) or key.strip().isdigit() or is_a_file_name(key)


def _names_a_column(key: object) -> bool:
    return not _looks_like_an_id(key) and text_name(str(key)).exact


def _is_an_id_and_captions(item: object) -> bool:
    return (
        isinstance(item, list | tuple)
        and len(item) > 1
        and isinstance(item[0], int | str)
        and _looks_like_an_id(item[0])
    )


def _has_repeats_of_an_image(table: Table) -> bool:
    return any(len({*map(str, cells)}) < len(cells) for name, cells in table.columns.items() if names_images(name))


def _splits_of(document: Mapping[Any, Any], collections: Sequence[Any]) -> list[Any]:
    """The keys, if they name splits. They may have any names, so their values must tell them from images' ids."""
    filled = [key for key in collections if document[key]]
    if not filled or len(filled) > _MOST_SPLITS or any(map(_looks_like_an_id, filled)):
        return []
    splits = [key for key in filled if _holds_several_images(document[key])]
    if any(kind_of_split(key) and _names_its_images(document[key]) for key in filled):
        return [key for key in filled if _names_its_images(document[key]) and plain(key) not in _ABOUT_THE_FILE]
    is_known = any(_names_a_column(key) or names_ids(key) or plain(key) in _LISTS_OF_RECORDS for key in filled)
    return filled if splits and not is_known and len(filled) == len(document) else []


def _names_its_images(part: Any) -> bool:
    """Whether it is records with ids of their own, or a dict by id."""
    if isinstance(part, list):
        return any(names_ids(str(key)) for key in part[0]) or (len(part[0]) == 1 and _looks_like_an_id(*part[0]))
    return not any(_names_a_column(key) or names_images(str(key)) for key in islice(part, _MOST_COLUMNS)) or any(
        map(_is_records, part.values())
    )


def _holds_several_images(part: Any) -> bool:
    if isinstance(part, Mapping):
        return (
            _names_its_images(part)
            and all(any(map(str.isdigit, str(key))) for key in part)
            and len(part) > 1
            and not _counts_captions(part)
        )
    names = [key for key in part[0] if names_images(str(key))] or [key for key in part[0] if plain(str(key)) == "id"]
    return bool(names) and len({str(record.get(names[0])) for record in part if isinstance(record, Mapping)}) > 1


def _counts_captions(part: Mapping[Any, Any]) -> bool:
    """Whether its keys are such as 0 to 4, or `blip2` and `gpt4`, which an image's own record would have."""
    return not all(map(_looks_like_an_id, part)) or all(str(key).isdigit() and len(str(key)) == 1 for key in part)


def _is_columns(document: Mapping[Any, Any], reading: Reading) -> bool:
    """As pandas and `datasets` give them: each a list, or a dict by the frame's index."""
    if not document or any(map(_looks_like_an_id, document)):
        return False
    named = {*map(plain, reading.named_columns)}
    has_ids = any(names_ids(key) and not any(map(str.isdigit, key)) for key in document)
    if not (has_ids or any(_names_a_column(key) or plain(key) in named for key in document)):
        return False
    values = list(document.values())
    if all(isinstance(value, Mapping) for value in values):
        return all(value.keys() == values[0].keys() for value in values) and (has_ids or len(values) > 1)
    if not all(isinstance(value, list | tuple) or hasattr(value, "tolist") for value in values):
        return False
    is_records = [
        _is_records(value) and bool(value) and any(names_ids(str(key)) for key in value[0]) for value in values
    ]
    return len({*map(len, values)}) == 1 and not any(is_records) and (has_ids or any(map(names_captions, document)))


def _columns(document: Mapping[Any, Any], source: str) -> Table:
    first = next(iter(document.values()))
    if not isinstance(first, Mapping):
        return Table.of_columns(
            [(name, list(cells)) for name, cells in document.items()], source, lambda row: f"{source}, row {row}"
        )
    return table_of_pairs([(key, {name: cells[key] for name, cells in document.items()}) for key in first], source)


def _pandas_split(names: Sequence[Any], rows: object, source: str) -> Table:
    if not isinstance(rows, list) or not all(isinstance(row, list) and len(row) == len(names) for row in rows):
        raise DataError(f"{source}: 'data' must hold a list for each row, with a value for each of 'columns'.")
    return Table.of_columns(
        zip(names, zip(*rows, strict=True), strict=False), source, lambda row: f"{source}, data[{row}]"
    )


def _coco(annotations: Sequence[Any], images: Sequence[Any], source: str, reading: Reading) -> Table:
    """COCO lists its files apart. Each gets a record first, so that none is lost and the order is theirs."""
    captions = table_of_list(annotations, f"{source}, annotations")
    id_column = captions.find("image_id")
    if id_column is None:
        return replace(captions, source=source)
    files: dict[str, tuple[Any, Any]] = {}
    for number, record in enumerate(images):
        fields = record if isinstance(record, Mapping) else {}
        if "id" not in fields or "file_name" not in fields:
            fields = {plain(str(key)): value for key, value in fields.items()}
        name = fields.get("file_name")
        try:
            entry = checked_id(fields.get("id")), name if isinstance(name, str) else None
            if entry[0] is None:
                raise DataError("'id' is missing.")
            if files.setdefault(str(entry[0]), entry)[1] != entry[1]:
                raise DataError(f"id {entry[0]} belongs to another image too.")
        except DataError as error:
            raise DataError(f"{source}, images[{number}]: {error}") from None

    ids, names = map(list, zip(*files.values(), strict=True)) if files else ([], [])
    for each in captions.columns[id_column]:
        image_id, name = files.get(str(each)) or (each, None)
        ids.append(image_id)
        names.append(name)
    columns: dict[str, Sequence[Any]] = {id_column: ids, "file_name": names}
    for name, cells in captions.columns.items():
        if not names_ids(name):  # An annotation's own id must never be taken for its image's.
            columns[name] = [None if plain(name) == "split" else []] * len(files) + list(cells)

    def place(row: int) -> str:
        return f"{source}, images[{row}]" if row < len(files) else captions.place(row - len(files))

    hidden_columns = _all_coco_fields(captions, images, ids, source) if reading.kept_columns else {}
    return Table(source, columns, place, hidden_columns=hidden_columns)


def _all_coco_fields(
    annotations: Table, images: Sequence[Any], image_ids: Sequence[Any], source: str
) -> dict[str, Sequence[Any]]:
    """Returns every field of the images and the annotations, with a cell for each record of the joined table.

    Each annotation gets its image's fields, so that they survive `--where`. If both have a field, the image's counts.
    """
    image_table = Table.of_records(images, source, lambda row: f"{source}, images[{row}]")
    row_by_id: dict[str, int] = {}
    for row, image_id in enumerate(image_table.columns.get(image_table.find("id") or "id", ())):
        row_by_id.setdefault(str(checked_id(image_id)), row)
    image_rows = [row_by_id.get(str(image_id)) for image_id in image_ids]

    padding = [None] * (len(image_ids) - len(annotations))
    fields: dict[str, Sequence[Any]] = {}
    for name, cells in annotations.unflattened_columns().items():
        fields[name] = [*padding, *cells]
    for name, cells in image_table.unflattened_columns().items():
        merged = list(fields.get(name) or [None] * len(image_ids))
        for record, image_row in enumerate(image_rows):
            if image_row is not None and not is_null(cells[image_row]):
                merged[record] = cells[image_row]
        fields[name] = merged
    return fields
