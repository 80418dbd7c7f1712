"""Captions in dicts and lists, whether they come from a JSON file or from a caller."""

from collections.abc import Iterable, Mapping
from typing import Any

from capcritic.common.errors import DataError
from capcritic.common.readers.fields import captions_in, checked_id, find_fields
from capcritic.common.readers.rows import Purpose, Row

_LISTS_OF_RECORDS = ("annotations", "images", "data", "predictions", "results")
_COCO_KEYS = {"id", "image_id", "caption"}


def row_of_record(record: object, place: str, purpose: Purpose) -> Row:
    if not isinstance(record, dict | Mapping):
        raise DataError(f"{place}: not a JSON object with an image and its captions, but {record!r:.80}.")
    return find_fields(tuple(record), purpose).row([*record.values()], place)


def rows_of_list(records: Iterable[object], source: str, purpose: Purpose) -> list[Row]:
    return [row_of_record(record, f"{source}[{number}]", purpose) for number, record in enumerate(records)]


def rows_of_pairs(pairs: Iterable[tuple[object, object]], source: str) -> list[Row]:
    """From `{id: caption or captions}`."""
    rows = []
    for key, value in pairs:
        place = f"{source}, id {key!r:.80}"
        if key is None:
            raise DataError(f"{place}: an image's id is text or a whole number.")
        if isinstance(value, Mapping) and "captions" in value:
            value = value["captions"]
        rows.append(Row(place, checked_id(key, place), None, captions_in(value, place)))
    return rows


def rows_of_document(document: Mapping[Any, Any], source: str, purpose: Purpose) -> list[Row] | None:
    """From COCO's or Karpathy's layout, or one record. None if it is none of those, and so maps ids to captions."""
    parts = {key.strip().lower(): value for key, value in document.items() if isinstance(key, str)}
    for name in _LISTS_OF_RECORDS:
        records = parts.get(name)
        if isinstance(records, list) and not any(isinstance(record, str) for record in records):
            if name == "annotations" and purpose != "predictions" and isinstance(parts.get("images"), list):
                return _coco_rows(records, parts["images"], source, purpose)
            return rows_of_list(records, f"{source}, {name}", purpose)
    if parts.keys() & {"image", "image_id", "file_name", "caption", "captions"}:
        return [row_of_record(document, source, purpose)]
    return None


def _coco_rows(annotations: list[Any], images: list[Any], source: str, purpose: Purpose) -> list[Row]:
    """COCO lists the files apart from the captions. An image that has none still gets a row."""
    rows: dict[str, Row] = {}
    for number, record in enumerate(images):
        place = f"{source}, images[{number}]"
        fields = record if isinstance(record, dict) else {}
        if "id" not in fields or "file_name" not in fields:
            fields = {str(key).strip().lower(): value for key, value in fields.items()}
        image_id, name = checked_id(fields.get("id"), place), fields.get("file_name")
        if image_id is None:
            raise DataError(f"{place}: 'id' is missing.")
        row = Row(place, image_id, name.strip().replace("\\", "/") if isinstance(name, str) else None, [])
        if (earlier := rows.setdefault(str(image_id), row)).image != row.image:
            raise DataError(f"{place}: id {image_id} belongs to another image at {earlier.place}.")
    for number, record in enumerate(annotations):
        usual = type(record) is dict and record.keys() == _COCO_KEYS and type(record["caption"]) is str
        if usual and (listed := rows.get(str(record["image_id"]))):  # Spares most of the time that reading takes.
            listed.add([record["caption"]], listed.place)
            continue
        annotation = row_of_record(record, f"{source}, annotations[{number}]", purpose)
        row = rows.setdefault(str(annotation.label), annotation)
        if row is not annotation:
            row.add(annotation.captions, annotation.place)
            row.split = row.split or annotation.split
    return list(rows.values())
