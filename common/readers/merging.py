"""From a row per line to a row per image."""

import os
from collections import Counter
from collections.abc import Sequence

from capcritic.common.errors import DataError
from capcritic.common.readers.rows import ImageId, Row


def merge_rows(rows: Sequence[Row], root: str) -> list[Row]:
    """Join the rows that name the same file, or that have no file and the same id. Paths are relative to `root`."""
    images: dict[tuple[bool, str], Row] = {}
    for row in rows:
        key = (True, location(row.image, root)) if row.image else (False, str(row.image_id))
        first = images.setdefault(key, row)
        if first is not row:
            if row.split != first.split or str(row.image_id) != str(first.image_id):
                field = "split" if row.split != first.split else "id"
                raise DataError(f"{row.place}: {row.image or row.label} has another '{field}' at {first.place}.")
            first.add(row.captions, row.place)
    return list(images.values())


def require_splits_on_all_or_none(rows: Sequence[Row]) -> None:
    unsplit = [row.place for row in rows if row.split is None]
    if 0 < len(unsplit) < len(rows):
        raise DataError(f"{unsplit[0]}: no 'split', though other images have one. Give it for all, or for none.")


def ids_of(images: Sequence[Row], names: Sequence[str]) -> list[ImageId]:
    """An image without an id is known by its file's name, or by its path where two share a name."""
    counts = Counter(names)
    ids: list[ImageId] = []
    owners: dict[tuple[str | None, str], Row] = {}
    for row, name in zip(images, names, strict=True):
        ids.append(name if row.image_id is None and counts[name] == 1 else row.label)
        if (owner := owners.setdefault((row.split, str(ids[-1])), row)) is not row:
            raise DataError(f"{row.place}: id {ids[-1]} belongs to another image at {owner.place}.")
    return ids


def location(written: str, root: str) -> str:
    # os.path, because pathlib takes several times as long, and its expanduser raises on a file named ~x.jpg.
    return os.path.join(root, os.path.expanduser(os.path.normpath(written)))  # noqa: PTH111, PTH118
