"""Turns dicts and lists into tables, whether they come from a JSON file or from a caller.

A dict can have many shapes, so most of this module tells them apart: COCO, pandas' exports, splits, columns, a wrapper
around the data, a single record, or captions by image id.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from capcritic.common.errors import DataError
from capcritic.common.readers.cells import is_caption_record
from capcritic.common.readers.coco import join_coco
from capcritic.common.readers.names import (
    NameHint,
    classify_name,
    is_caption_name,
    is_id_name,
    is_image_name,
    normalize_column_name,
)
from capcritic.common.readers.options import ReadOptions
from capcritic.common.readers.rows import Purpose, is_file_name, normalize_split_name, standard_split
from capcritic.common.readers.table import KEY_COLUMN, Table

Pairs = Iterable[tuple[Any, Any]]

_USUAL_WRAPPER_KEYS = ("annotations", "images", "data", "predictions", "results")
_METADATA_KEYS = ("info", "meta", "metadata", "config", "licenses", "categories")
# A dict with more keys than this has image ids for keys.
_MAX_COLUMNS = 200
_MAX_SPLITS = 20


def table_from_list(items: Sequence[Any], source: str, place: Callable[[int], str] | None = None) -> Table:
    """Returns the table for a list of records, of captions, of `(id, captions)` pairs or of `{id: captions}` dicts."""
    place = place or (lambda row: f"{source}[{row}]")
    # The check for `dict` comes first because it is much faster than the check for `Mapping`.
    are_records = [type(item) is dict or isinstance(item, Mapping) for item in items]
    if not any(are_records):
        if items and all(_is_id_with_captions(item) for item in items):
            pairs = [(item[0], item[1] if len(item) == 2 else item[1:]) for item in items]
            return table_from_pairs(pairs, source)
        return Table(source, {"caption": items}, place, has_column_names=False)

    if not all(are_records):
        row = are_records.index(False)
        raise DataError(f"{place(row)}: not a JSON object with an image and its captions, but {items[row]!r:.80}.")
    if _are_single_id_dicts(items):
        return table_from_pairs(chain.from_iterable(item.items() for item in items), source)
    return Table.from_records(items, source, place)


def table_from_pairs(pairs: Pairs, source: str) -> Table:
    """Returns the table for the items of `{id: captions}` or of `{id: record}`."""
    pairs = list(pairs)
    keys = [key for key, _ in pairs]
    values = [value for _, value in pairs]

    def place(row: int) -> str:
        return f"{source}, id {keys[row]!r:.80}"

    if not values or not all(isinstance(value, Mapping) and not is_caption_record(value) for value in values):
        return Table(source, {KEY_COLUMN: keys, "caption": values}, place, has_column_names=False)

    table = Table.from_records(values, source, place)
    # pandas writes its index as the keys. If the records have ids of their own, the keys are only row numbers.
    has_id_column = any(is_id_name(name) for name in table.columns)
    keys_are_row_numbers = has_id_column and all(str(key) == str(row) for row, key in enumerate(keys))
    key_column = "index" if keys_are_row_numbers or _has_repeated_image(table) else KEY_COLUMN
    return replace(table, columns={key_column: keys} | table.columns)


def table_from_mapping(
    document: Mapping[Any, Any],
    source: str,
    purpose: Purpose,
    reading: ReadOptions,
    get_items_as_written: Callable[[], Pairs] | None = None,
) -> Table:
    """Returns the table for a dict of any shape.

    `get_items_as_written` returns a JSON object's items with any repeated keys, which the dict has lost.
    """
    get_items = get_items_as_written or document.items
    if len(document) > _MAX_COLUMNS:
        return table_from_pairs(get_items(), source)

    def read_member(key: object) -> Table:
        member_source = f"{source}, {key}"
        if isinstance(document[key], Mapping):
            return table_from_mapping(document[key], member_source, purpose, reading)
        return table_from_list(document[key], member_source)

    keys_by_name = {normalize_column_name(key): key for key in document if isinstance(key, str)}
    record_lists = {name: document[key] for name, key in keys_by_name.items() if _is_record_list(document[key])}
    if "annotations" in record_lists and "images" in record_lists and purpose != "predictions":
        annotations = table_from_list(record_lists["annotations"], f"{source}, annotations")
        return join_coco(annotations, record_lists["images"], source, reading)

    if {"columns", "data"} <= keys_by_name.keys() and isinstance(document[keys_by_name["columns"]], list):
        return _table_from_pandas_split(document[keys_by_name["columns"]], document[keys_by_name["data"]], source)

    collection_keys = [key for key, value in document.items() if _is_collection(value)]
    split_keys = _find_split_keys(document, collection_keys)
    if split_keys:
        return Table.concatenate(
            [read_member(key).with_split(normalize_split_name(str(key))) for key in split_keys], source
        )

    if _is_dict_of_columns(document, reading):
        return _table_from_dict_of_columns(document, source)

    wrapper_key, is_one_record = _find_wrapper_or_record(document, keys_by_name, collection_keys, purpose)
    if wrapper_key is not None:
        return replace(read_member(wrapper_key), source=source)
    if is_one_record or "caption" in keys_by_name or "captions" in keys_by_name:
        return Table.from_records([document], source, lambda _: source)
    return table_from_pairs(get_items(), source)


def _find_wrapper_or_record(
    document: Mapping[Any, Any], keys_by_name: Mapping[str, str], collection_keys: Sequence[Any], purpose: Purpose
) -> tuple[Any, bool]:
    """Returns a pair: the key that holds the real data, and whether the dict is a single record.

    In `{"results": [...]}` the key is "results". It is None if the dict is no such wrapper.
    """
    names_one_image = any(is_image_name(name) and key not in collection_keys for name, key in keys_by_name.items())
    if not names_one_image:
        wanted_hint = NameHint.PREDICTION if purpose == "predictions" else NameHint.REFERENCE
        for key in collection_keys:
            name_info = classify_name(str(key))
            if name_info.hint is wanted_hint and name_info.exact:
                return key, False
    for name in _USUAL_WRAPPER_KEYS:
        if name in keys_by_name and keys_by_name[name] in collection_keys:
            return keys_by_name[name], False

    has_record_list = any(_is_record_list(document[key]) for key in keys_by_name.values())
    has_id_and_captions = "id" in keys_by_name and any(_is_caption_key(name) for name in keys_by_name)
    if names_one_image or (has_id_and_captions and not has_record_list):
        return None, True

    is_one_list_with_metadata = has_record_list and len(collection_keys) == 1 and len(document) > 1
    candidates = [key for key in collection_keys if is_one_list_with_metadata or _is_caption_key(key)]
    if len(candidates) == 1:
        return candidates[0], False
    return None, len(candidates) > 1


def _is_record_list(value: object) -> bool:
    return isinstance(value, list) and (not value or isinstance(value[0], Mapping))


def _is_collection(value: object) -> bool:
    """Returns whether the value is a list of records, or a dict that is not empty."""
    return _is_record_list(value) or (isinstance(value, Mapping) and bool(value))


def _looks_like_id(key: object) -> bool:
    return not isinstance(key, str) or key.strip().isdigit() or is_file_name(key)


def _is_caption_key(key: object) -> bool:
    """Returns whether the key is clearly the name of a caption field, such as `references`."""
    return not _looks_like_id(key) and classify_name(str(key)).exact


def _is_id_with_captions(item: object) -> bool:
    if not isinstance(item, list | tuple) or len(item) < 2:
        return False
    return isinstance(item[0], int | str) and _looks_like_id(item[0])


def _are_single_id_dicts(records: Sequence[Mapping[Any, Any]]) -> bool:
    """Returns whether the list is like `[{"a.jpg": "A dog."}, {"b.jpg": "A cat."}]`."""
    if not all(len(record) == 1 for record in records):
        return False
    keys = set(chain.from_iterable(records))
    if all(_is_caption_key(key) for key in keys):
        return False
    return len(keys) > 1 or _looks_like_id(keys.pop())


def _has_repeated_image(table: Table) -> bool:
    return any(len(set(map(str, cells))) < len(cells) for name, cells in table.columns.items() if is_image_name(name))


def _find_split_keys(document: Mapping[Any, Any], collection_keys: Sequence[Any]) -> list[Any]:
    """Returns the keys that name splits, if there are any.

    A split may have any name, so splits are told from image ids by the values under the keys.
    """
    keys = [key for key in collection_keys if document[key]]
    if not keys or len(keys) > _MAX_SPLITS or any(_looks_like_id(key) for key in keys):
        return []

    if any(standard_split(key) and _identifies_its_images(document[key]) for key in keys):
        return [
            key
            for key in keys
            if _identifies_its_images(document[key]) and normalize_column_name(key) not in _METADATA_KEYS
        ]

    if len(keys) < len(document):
        return []
    if any(
        _is_caption_key(key) or is_id_name(key) or normalize_column_name(key) in _USUAL_WRAPPER_KEYS for key in keys
    ):
        return []
    return keys if any(_holds_several_images(document[key]) for key in keys) else []


def _identifies_its_images(collection: Any) -> bool:
    """Returns whether a collection is a list of records with ids, a dict by image id, or a wrapper around records."""
    if isinstance(collection, list):
        first_keys = list(collection[0])
        if any(is_id_name(str(key)) for key in first_keys):
            return True
        return len(first_keys) == 1 and _looks_like_id(first_keys[0])

    has_field_names = any(_is_caption_key(key) or is_image_name(str(key)) for key in islice(collection, _MAX_COLUMNS))
    return not has_field_names or any(_is_record_list(value) for value in collection.values())


def _holds_several_images(collection: Any) -> bool:
    if isinstance(collection, Mapping):
        if len(collection) < 2 or not _identifies_its_images(collection):
            return False
        return all(_has_digit(str(key)) for key in collection) and not _keys_label_captions(collection)

    id_keys = [key for key in collection[0] if is_image_name(str(key))]
    if not id_keys:
        id_keys = [key for key in collection[0] if normalize_column_name(str(key)) == "id"]
    if not id_keys:
        return False
    image_ids = {str(record.get(id_keys[0])) for record in collection if isinstance(record, Mapping)}
    return len(image_ids) > 1


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def _keys_label_captions(collection: Mapping[Any, Any]) -> bool:
    """Returns whether the keys label the captions of one image, as 0 to 4 do, or `blip2` and `gpt4`."""
    if not all(_looks_like_id(key) for key in collection):
        return True
    return all(str(key).isdigit() and len(str(key)) == 1 for key in collection)


def _is_dict_of_columns(document: Mapping[Any, Any], reading: ReadOptions) -> bool:
    """Returns whether the values are columns as pandas and `datasets` give them: lists, or dicts by the row index."""
    if not document or any(_looks_like_id(key) for key in document):
        return False
    user_columns = {normalize_column_name(name) for name in reading.named_columns}
    has_ids = any(is_id_name(key) and not _has_digit(key) for key in document)
    if not has_ids and not any(_is_caption_key(key) or normalize_column_name(key) in user_columns for key in document):
        return False

    columns = list(document.values())
    if all(isinstance(column, Mapping) for column in columns):
        share_an_index = all(column.keys() == columns[0].keys() for column in columns)
        return share_an_index and (has_ids or len(columns) > 1)

    if not all(isinstance(column, list | tuple) or hasattr(column, "tolist") for column in columns):
        return False
    if len({len(column) for column in columns}) > 1 or any(_is_list_of_records_with_ids(cells) for cells in columns):
        return False
    return has_ids or any(is_caption_name(key) for key in document)


def _is_list_of_records_with_ids(value: Any) -> bool:
    return _is_record_list(value) and bool(value) and any(is_id_name(str(key)) for key in value[0])


def _table_from_dict_of_columns(document: Mapping[Any, Any], source: str) -> Table:
    first_column = next(iter(document.values()))
    if not isinstance(first_column, Mapping):
        columns = [(name, list(cells)) for name, cells in document.items()]
        return Table.from_columns(columns, source, lambda row: f"{source}, row {row}")

    records_by_index = []
    for index in first_column:
        record = {name: cells[index] for name, cells in document.items()}
        records_by_index.append((index, record))
    return table_from_pairs(records_by_index, source)


def _table_from_pandas_split(names: Sequence[Any], rows: object, source: str) -> Table:
    """Returns the table for what pandas writes with `orient="split"`."""
    if not isinstance(rows, list) or not all(isinstance(row, list) and len(row) == len(names) for row in rows):
        raise DataError(f"{source}: 'data' must hold a list for each row, with a value for each of 'columns'.")
    cells_by_column = zip(*rows, strict=True)
    columns = zip(names, cells_by_column, strict=False)  # Without any rows, there are names and no cells.
    return Table.from_columns(columns, source, lambda row: f"{source}, data[{row}]")
