"""Bottom-up attention's TSV: a line per image, with its id first, and its count, boxes and features last."""

import base64
import codecs
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from capcritic.common.errors import DataError
from capcritic.embedder.images.precomputed.regions import MAX_VALUES, Reader, Regions, as_regions

_MAX_LINE_BYTES = 6 * MAX_VALUES


def bottom_up_readers(path: Path) -> Iterator[tuple[str, Reader]]:
    """Only where each line lies is kept, since COCO's file is larger than most machines' memory."""
    with path.open("rb") as file:
        for number, line in enumerate(iter(partial(file.readline, _MAX_LINE_BYTES + 1), b""), start=1):
            place = f"{path}, line {number}"
            if len(line) > _MAX_LINE_BYTES:
                raise DataError(f"{place}: more than the limit of {MAX_VALUES:,} values for one image.")
            name, tab, _ = line[:1000].removeprefix(codecs.BOM_UTF8).decode(errors="replace").partition("\t")
            if tab and name.strip():  # A header gives a reader too, which no image asks for.
                yield name.strip(' "'), partial(_read_line, path, file.tell() - len(line), len(line), place)


def _read_line(path: Path, offset: int, length: int, place: str) -> Regions:
    with path.open("rb") as file:
        file.seek(offset)
        cells = file.read(length).strip().split(b"\t")
    try:
        *_, count, boxes, features = cells
        rows = len(_floats(boxes)) // 4
        return as_regions(_floats(features).reshape(rows, -1), place, int(count))
    except ValueError as error:
        raise DataError(
            f"{place}: expected image_id, image_w, image_h, num_boxes, boxes and features, the last two as base64 of "
            f"float32 ({str(error)[:100]})."
        ) from error


def _floats(cell: bytes) -> Regions:
    """Written by Python 3's csv module, the cell is b'...'."""
    return np.frombuffer(base64.b64decode(cell.strip(b'"').removeprefix(b"b'").rstrip(b"'"), validate=True), "<f4")
