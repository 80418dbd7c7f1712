"""HDF5 files: a data set or group per image, or one table of all images with a list of their ids."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py

from capcritic.common.errors import DataError
from capcritic.embedder.images.precomputed.regions import (
    COUNT_KEYS,
    FEATURE_KEYS,
    Reader,
    Regions,
    as_regions,
    first_of,
    regions_of_group,
)

_ID_KEYS = ("image_ids", "image_id", "ids", "id", "img_ids", "file_names", "filenames")


def hdf5_readers(path: Path) -> Iterator[tuple[str, Reader]]:
    try:
        file = h5py.File(path, "r")  # Open for as long as a reader refers to it.
        table, ids = first_of(FEATURE_KEYS, file), first_of(_ID_KEYS, file)
        if table is None or isinstance(file[table], h5py.Group):
            group = file if table is None else file[table]
            for key in group:
                yield key.removesuffix("_features"), partial(_read_member, group, key, f"{path}, {key}")
            return
        if ids is None or len(file[ids]) != len(file[table]):
            raise DataError(
                f"{path}: '{table}' needs a data set 'image_ids' beside it, with one id for each of its rows."
            )
        counts = first_of(COUNT_KEYS, file)
        for row, image_id in enumerate(file[ids][()].ravel().tolist()):
            name = image_id.decode() if isinstance(image_id, bytes) else str(int(image_id))
            yield name, partial(_read_row, file[table], counts and file[counts], row, f"{path}, image {name}")
    except (OSError, ValueError, TypeError) as error:
        raise DataError(f"{path} cannot be read as HDF5 features: {error}") from error


def _read_member(group: Any, key: str, place: str) -> Regions:
    member = group[key]
    if isinstance(member, h5py.Group):
        return regions_of_group(member, place)
    return as_regions(member, place, member.attrs.get(first_of(COUNT_KEYS, member.attrs) or COUNT_KEYS[0]))


def _read_row(table: Any, counts: Any, row: int, place: str) -> Regions:
    return as_regions(table[row], place, None if counts is None else counts[row])
