"""One image's precomputed features, in the one form that the learner takes: float32 rows, without padding."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capcritic.common.errors import DataError, listed

Regions = NDArray[np.float32]
Reader = Callable[[], Regions]

MAX_VALUES = 1 << 24
FEATURE_KEYS = ("feat", "features", "feature", "feats", "image_features", "att_feats", "x")
COUNT_KEYS = ("num_boxes", "num_bbox", "num_regions")


def as_regions(array: Any, place: str, count: Any = None) -> Regions:
    """`array` is a vector, rows of regions or a square map. Rows past `count`, and rows of zeros, are padding."""
    if array.size > MAX_VALUES:
        raise DataError(f"{place}: more than the limit of {MAX_VALUES:,} values for one image.")
    values = np.asarray(array)
    while values.ndim > 1 and len(values) == 1:
        values = values[0]
    if values.dtype.kind not in "fiu" or not 1 <= values.ndim <= 3 or not values.size:
        raise DataError(f"{place}: expected numbers in 1 to 3 dimensions, not {values.dtype} of shape {values.shape}.")
    if values.ndim == 3 and values.shape[0] != values.shape[1] == values.shape[2]:
        values = np.moveaxis(values, 0, -1)  # As torch has it, with the channels first.
    rows = values.reshape(-1, values.shape[-1])
    if count is not None:
        if np.size(count) != 1 or not 1 <= (real := int(np.asarray(count).item())) <= len(rows):
            raise DataError(f"{place}: the count of regions is {count}, but there are {len(rows)} rows.")
        rows = rows[:real]
    with np.errstate(over="ignore"):
        rows = rows[rows.any(axis=1)].astype(np.float32)
    if not len(rows) or not np.isfinite(rows).all():
        raise DataError(f"{place}: the features are {'not all finite' if len(rows) else 'all zero'}.")
    return rows


def first_of(keys: tuple[str, ...], arrays: Mapping[str, Any]) -> str | None:
    spellings = {name.lower(): name for name in arrays}
    return next((spellings[key] for key in keys if key in spellings), None)


def regions_of_group(arrays: Mapping[str, Any], place: str) -> Regions:
    """From an `.npz` file or HDF5 group, which may also hold boxes and a count of regions."""
    key = next(iter(arrays)) if len(arrays) == 1 else first_of(FEATURE_KEYS, arrays)
    if key is None:
        raise DataError(f"{place}: none of {listed(list(arrays))} is named 'feat' or 'features'.")
    count = first_of(COUNT_KEYS, arrays)
    return as_regions(arrays[key], place, count and arrays[count][()])
