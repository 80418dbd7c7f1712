"""Reads the objects that people labelled in each photo, from COCO's instance files or from a cell of the data."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from capcritic.common.errors import DataError
from capcritic.common.matching import normalized_stem
from capcritic.common.readers.cells import parse_list_literal
from capcritic.common.readers.lines import read_text
from capcritic.common.readers.options import DEFAULT_READ_OPTIONS

_LABEL_SEPARATOR = re.compile(r"[,;|\t\n]")
_LABEL_FIELDS = ("name", "label", "category", "category_name", "names", "labels")


class _Image(BaseModel):
    id: int | str
    file_name: str = ""


class _Category(BaseModel):
    id: int | str
    name: str


class _Annotation(BaseModel):
    image_id: int | str
    category_id: int | str


class _InstanceFile(BaseModel):
    """The fields of COCO's instance file that we read. Its boxes and masks are skipped as it is parsed."""

    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation]


class InstanceLabels:
    """The labels of each image in some instance files. An image is found by its id or by its file's name."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._file_names = ", ".join(map(str, paths))
        self.labels_by_id: dict[str, set[str]] = {}
        # The id is None where two images have the same name.
        self._id_by_stem: dict[str, str | None] = {}
        for path in paths:
            self._add_file(path)

    def labels_of(self, image_id: str) -> set[str]:
        """Returns an image's labels. Raises `DataError` for an unknown image, rather than find it empty."""
        known_id = image_id if image_id in self.labels_by_id else self._id_by_stem.get(normalized_stem(image_id))
        if known_id is None:
            example = next(iter(self.labels_by_id), None)
            raise DataError(
                f"chair finds no image {image_id!r:.80} in {self._file_names}, whose ids are such as {example!r}. "
                "Give each caption its image's id or file name, and every instance file that the data needs."
            )
        return self.labels_by_id[known_id]

    def _add_file(self, path: Path) -> None:
        content = _read_instance_file(path)
        labels_by_id: dict[str, set[str]] = {str(image.id): set() for image in content.images}
        name_by_category = {str(category.id): category.name for category in content.categories}
        for number, annotation in enumerate(content.annotations):
            labels = labels_by_id.get(str(annotation.image_id))
            name = name_by_category.get(str(annotation.category_id))
            if labels is None or name is None:
                raise DataError(f"{path}: annotations[{number}] has an image_id or a category_id that the file lacks.")
            labels.add(name)

        for image in content.images:
            image_id = str(image.id)
            labels = labels_by_id[image_id]
            if self.labels_by_id.setdefault(image_id, labels) != labels:
                raise DataError(f"{path} gives the image {image_id!r:.80} other objects than an earlier file does.")
            stem = normalized_stem(image.file_name or image_id)
            is_ambiguous = self._id_by_stem.get(stem, image_id) != image_id
            self._id_by_stem[stem] = None if is_ambiguous else image_id


def _read_instance_file(path: Path) -> _InstanceFile:
    try:
        return _InstanceFile.model_validate_json(read_text(path, DEFAULT_READ_OPTIONS))
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ".".join(map(str, first["loc"])) or "the file"
        raise DataError(
            f"{path} is not a COCO instance file, such as instances_val2014.json ({place}: {first['msg']})."
        ) from None


def labels_in_cell(cell: Any, column: str) -> list[str]:
    """Returns the labels in a cell: a list of names or of records, or text such as "dog, frisbee"."""
    if cell is None or cell == "":
        # Taken for a photo with no objects, it would make every object that the caption names false.
        raise DataError(f"chair finds a blank cell in the column {column!r}. For a photo with no objects, write [].")
    if isinstance(cell, str):
        cell = parse_list_literal(cell)
    if isinstance(cell, dict):
        cell = next((cell[field] for field in _LABEL_FIELDS if cell.get(field) is not None), cell)

    if isinstance(cell, str):
        names = [name.strip(" []\"'") for name in _LABEL_SEPARATOR.split(cell)]
        return [name for name in names if name]
    if isinstance(cell, list | tuple):
        return [label for item in cell for label in labels_in_cell(item, column)]
    raise DataError(f"chair needs the names of objects in the column {column!r}, which holds {cell!r:.80}.")
