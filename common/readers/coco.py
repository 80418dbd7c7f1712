"""Joins the `images` and the `annotations` of a COCO file into one table."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from capcritic.common.errors import DataError
from capcritic.common.readers.cells import is_null
from capcritic.common.readers.keys import validate_image_id
from capcritic.common.readers.names import is_id_name, normalize_column_name
from capcritic.common.readers.options import ReadOptions
from capcritic.common.readers.rows import ImageId
from capcritic.common.readers.table import Columns, Table


def join_coco(annotations: Table, images: Sequence[Any], source: str, reading: ReadOptions) -> Table:
    """Returns a table with a record for each image, followed by a record for each annotation.

    The images' records have no captions. They come first so that no image is lost and the images keep their order.
    """
    id_column = annotations.find("image_id")
    if id_column is None:
        return replace(annotations, source=source)

    images_by_id = _index_images(images, source)
    image_count = len(images_by_id)
    image_ids: list[Any] = [image_id for image_id, _ in images_by_id.values()]
    file_names = [file_name for _, file_name in images_by_id.values()]
    for annotated_id in annotations.columns[id_column]:
        image_id, file_name = images_by_id.get(str(annotated_id)) or (annotated_id, None)
        image_ids.append(image_id)
        file_names.append(file_name)

    columns: Columns = {id_column: image_ids, "file_name": file_names}
    for name, cells in annotations.columns.items():
        if not is_id_name(name):  # An annotation's own id must never be taken for its image's id.
            empty_cell: list[str] | None = None if normalize_column_name(name) == "split" else []
            columns[name] = [empty_cell] * image_count + list(cells)

    def place(row: int) -> str:
        if row < image_count:
            return f"{source}, images[{row}]"
        return annotations.place(row - image_count)

    hidden_columns = _collect_all_fields(annotations, images, image_ids, source) if reading.kept_columns else {}
    return Table(source, columns, place, hidden_columns=hidden_columns)


def _index_images(images: Sequence[Any], source: str) -> dict[str, tuple[ImageId, str | None]]:
    """Returns each image's id and file name, by the id as text."""
    images_by_id: dict[str, tuple[ImageId, str | None]] = {}
    for position, record in enumerate(images):
        fields = record if isinstance(record, Mapping) else {}
        if "id" not in fields or "file_name" not in fields:
            fields = {normalize_column_name(str(key)): value for key, value in fields.items()}
        file_name = fields.get("file_name")
        if not isinstance(file_name, str):
            file_name = None

        try:
            image_id = validate_image_id(fields.get("id"))
            if image_id is None:
                raise DataError("'id' is missing.")
            _, first_file_name = images_by_id.setdefault(str(image_id), (image_id, file_name))
            if first_file_name != file_name:
                raise DataError(f"id {image_id} belongs to another image too.")
        except DataError as error:
            raise DataError(f"{source}, images[{position}]: {error}") from None
    return images_by_id


def _collect_all_fields(annotations: Table, images: Sequence[Any], image_ids: Sequence[Any], source: str) -> Columns:
    """Returns every field of the images and the annotations, with a cell for each record of the joined table.

    Each annotation gets its image's fields, so that those fields survive `--where`. If an image and its annotation have
    the same field, the image's value is used.
    """
    image_table = Table.from_records(images, source, lambda row: f"{source}, images[{row}]")
    row_by_id: dict[str, int] = {}
    for row, image_id in enumerate(image_table.columns.get(image_table.find("id") or "id", ())):
        row_by_id.setdefault(str(validate_image_id(image_id)), row)
    image_rows = [row_by_id.get(str(image_id)) for image_id in image_ids]

    padding = [None] * (len(image_ids) - len(annotations))
    fields: Columns = {}
    for name, cells in annotations.unflattened_columns().items():
        fields[name] = [*padding, *cells]

    for name, cells in image_table.unflattened_columns().items():
        merged = list(fields.get(name) or [None] * len(image_ids))
        for record, image_row in enumerate(image_rows):
            if image_row is not None and not is_null(cells[image_row]):
                merged[record] = cells[image_row]
        fields[name] = merged
    return fields
