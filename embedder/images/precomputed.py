"""Reads precomputed image features from numpy, HDF5 and bottom-up TSV files, in place and one image at a time."""

import base64
import codecs
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from capcritic.common.errors import DataError, format_name_list

Regions = NDArray[np.float32]
"""One image's features in the form that the learner takes: [regions, size], without padding."""
Reader = Callable[[], Regions]
"""A function that reads one image's features."""

NUMPY_SUFFIXES = (".npy", ".npz")
_HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
_SUPPORTED_FORMATS_HINT = (
    "It takes a folder of .npy or .npz files, one per image, or HDF5 or bottom-up .tsv files or a folder of them."
)

_MAX_VALUES_PER_IMAGE = 1 << 24
_MAX_NPZ_BYTES = 8 * _MAX_VALUES_PER_IMAGE  # A float64 takes 8 bytes.
_MAX_TSV_LINE_BYTES = 6 * _MAX_VALUES_PER_IMAGE  # A float32 takes under 6 bytes in base64.
_MAX_TSV_ID_BYTES = 1000
_COORDINATES_PER_BOX = 4

# The names that arrays commonly have in .npz and HDF5 files, in order of preference.
_FEATURE_KEYS = ("feat", "features", "feature", "feats", "image_features", "att_feats", "x")
_REGION_COUNT_KEYS = ("num_boxes", "num_bbox", "num_regions")
_ID_KEYS = ("image_ids", "image_id", "ids", "id", "img_ids", "file_names", "filenames")
# The header row of a TSV file is read as an image with one of these ids, so they may occur in several files.
_TSV_HEADER_IDS = ("image_id", "img_id")


def open_features(path: Path, flag: str) -> dict[str, Reader]:
    """Returns a reader for each image in a file or folder of features, by the image's id or file name.

    `flag` is the command-line option that gave the path, for error messages.
    """
    if not path.exists():
        raise DataError(f"{flag} {path} does not exist.")
    if path.is_file() and path.suffix.lower() in NUMPY_SUFFIXES:
        raise DataError(f"{flag} {path} is one numpy file. {_SUPPORTED_FORMATS_HINT}")

    files = sorted(path.rglob("[!.]*"), key=str) if path.is_dir() else [path]
    readers: dict[str, Reader] = {}
    for file in files:
        try:
            for name, reader in _index_file(file, root=path):
                if name not in readers:
                    readers[name] = reader
                elif name not in _TSV_HEADER_IDS:
                    raise DataError(f"{file}: image {name} has features twice in {path}.")
        except OSError as error:
            raise DataError(f"Cannot read {file}: {error.strerror}.") from error

    if not readers:
        raise DataError(f"{flag} {path} holds no features. {_SUPPORTED_FORMATS_HINT}")
    return readers


def _index_file(file: Path, root: Path) -> Iterator[tuple[str, Reader]]:
    """Yields the name and the reader of each image in a file. A file of an unknown type yields nothing."""
    suffixes = [suffix.lower() for suffix in file.suffixes]
    if not suffixes:
        return
    suffix = suffixes[-1]
    is_tsv_shard = suffixes[-2:-1] == [".tsv"] and suffix[1:].isdigit()  # For example, features.tsv.0

    if suffix in NUMPY_SUFFIXES:
        name = file.relative_to(root).with_suffix("").as_posix()
        yield name, partial(read_numpy_file, file)
    elif suffix in _HDF5_SUFFIXES:
        yield from _index_hdf5(file)
    elif suffix == ".tsv" or is_tsv_shard:
        yield from _index_bottom_up_tsv(file)


def as_regions(array: Any, source: str, region_count: Any = None) -> Regions:
    """Converts one image's features to [regions, size]. Raises `DataError`, naming `source`, if they are unusable.

    `array` is a vector, a row for each region, or a square feature map. Rows of zeros and rows after the first
    `region_count` are padding, and are dropped.
    """
    if array.size > _MAX_VALUES_PER_IMAGE:
        raise _too_many_values_error(source)

    values = np.asarray(array)
    while values.ndim > 1 and len(values) == 1:  # Drop any batch dimensions.
        values = values[0]
    if values.dtype.kind not in "fiu" or not 1 <= values.ndim <= 3 or not values.size:
        raise DataError(f"{source}: expected numbers in 1 to 3 dimensions, not {values.dtype} of shape {values.shape}.")

    is_channels_first = values.ndim == 3 and values.shape[1] == values.shape[2] and values.shape[0] != values.shape[1]
    if is_channels_first:
        values = np.moveaxis(values, 0, -1)
    rows = values.reshape(-1, values.shape[-1])
    if region_count is not None:
        rows = _keep_first_rows(rows, region_count, source)

    with np.errstate(over="ignore"):  # A value that overflows becomes infinite, which is reported below.
        rows = rows[rows.any(axis=1)].astype(np.float32)
    if not len(rows):
        raise DataError(f"{source}: the features are all zero.")
    if not np.isfinite(rows).all():
        raise DataError(f"{source}: the features are not all finite.")
    return rows


def _keep_first_rows(rows: NDArray[Any], region_count: Any, source: str) -> NDArray[Any]:
    if np.size(region_count) == 1:
        count = int(np.asarray(region_count).item())
        if 1 <= count <= len(rows):
            return rows[:count]
    raise DataError(f"{source}: the count of regions is {region_count}, but there are {len(rows)} rows.")


def _too_many_values_error(source: str) -> DataError:
    return DataError(f"{source}: more than the limit of {_MAX_VALUES_PER_IMAGE:,} values for one image.")


def _find_key(candidates: tuple[str, ...], arrays: Mapping[str, Any]) -> str | None:
    """Returns the key of `arrays` that matches the earliest of `candidates`, ignoring case, or None."""
    keys_by_lowercase = {key.lower(): key for key in arrays}
    for candidate in candidates:
        if candidate in keys_by_lowercase:
            return keys_by_lowercase[candidate]
    return None


def _read_group(arrays: Mapping[str, Any], source: str) -> Regions:
    """Reads one image from an `.npz` file or an HDF5 group, which may also hold boxes and a count of regions."""
    feature_key = next(iter(arrays)) if len(arrays) == 1 else _find_key(_FEATURE_KEYS, arrays)
    if feature_key is None:
        raise DataError(f"{source}: none of {format_name_list(list(arrays))} is named 'feat' or 'features'.")

    features = arrays[feature_key]
    count_key = _find_key(_REGION_COUNT_KEYS, arrays)
    region_count = None if count_key is None else arrays[count_key][()]
    return as_regions(features, source, region_count)


def read_numpy_file(path: Path) -> Regions:
    """Reads one image's features from an `.npy` or `.npz` file. Nothing is ever unpickled."""
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return as_regions(loaded, str(path))
        with loaded:
            uncompressed_bytes = sum(member.file_size for member in loaded.zip.infolist())
            if uncompressed_bytes > _MAX_NPZ_BYTES:
                raise _too_many_values_error(str(path))
            return _read_group(loaded, str(path))
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        is_pickled = "pickle" in str(error) or "Python objects" in str(error)
        cause = "it is not a plain array, and pickles are never opened" if is_pickled else error
        raise DataError(f"{path}: cannot be read as numpy features ({cause}).") from error


def _index_bottom_up_tsv(path: Path) -> Iterator[tuple[str, Reader]]:
    """Yields a reader for each line of a TSV file of bottom-up attention features.

    A reader keeps only its line's offset, because COCO's file is larger than the memory of most machines.
    """
    with path.open("rb") as file:
        read_line = partial(file.readline, _MAX_TSV_LINE_BYTES + 1)
        for line_number, line in enumerate(iter(read_line, b""), start=1):
            source = f"{path}, line {line_number}"
            if len(line) > _MAX_TSV_LINE_BYTES:
                raise _too_many_values_error(source)

            line_start = line[:_MAX_TSV_ID_BYTES].removeprefix(codecs.BOM_UTF8).decode(errors="replace")
            image_id, tab, _ = line_start.partition("\t")
            if tab and image_id.strip():  # A header row gets a reader too, which is never called.
                offset = file.tell() - len(line)
                yield image_id.strip(' "'), partial(_read_tsv_line, path, offset, len(line), source)


def _read_tsv_line(path: Path, offset: int, length: int, source: str) -> Regions:
    with path.open("rb") as file:
        file.seek(offset)
        cells = file.read(length).strip().split(b"\t")
    try:
        *_, region_count, boxes, features = cells
        box_count = len(_decode_floats(boxes)) // _COORDINATES_PER_BOX
        rows = _decode_floats(features).reshape(box_count, -1)
        return as_regions(rows, source, int(region_count))
    except ValueError as error:
        raise DataError(
            f"{source}: expected image_id, image_w, image_h, num_boxes, boxes and features, the last two as base64 of "
            f"float32 ({str(error)[:100]})."
        ) from error


def _decode_floats(cell: bytes) -> NDArray[np.float32]:
    """Decodes a TSV cell that holds float32 values in base64."""
    # Python 3's csv module writes bytes as b'...'.
    encoded = cell.strip(b'"').removeprefix(b"b'").rstrip(b"'")
    return np.frombuffer(base64.b64decode(encoded, validate=True), "<f4")


def _index_hdf5(path: Path) -> Iterator[tuple[str, Reader]]:
    """Yields a reader for each image in an HDF5 file.

    The file has a dataset or a group for each image, or else one table of all images with a list of their ids.
    """
    try:
        file = h5py.File(path, "r")  # The file stays open for as long as a reader refers to it.
        feature_key = _find_key(_FEATURE_KEYS, file)
        if feature_key is None:
            yield from _index_hdf5_group(file, path)
        elif isinstance(file[feature_key], h5py.Group):
            yield from _index_hdf5_group(file[feature_key], path)
        else:
            yield from _index_hdf5_table(file, feature_key, path)
    except (OSError, ValueError, TypeError) as error:
        raise DataError(f"{path} cannot be read as HDF5 features: {error}") from error


def _index_hdf5_group(group: Any, path: Path) -> Iterator[tuple[str, Reader]]:
    for key in group:
        yield key.removesuffix("_features"), partial(_read_hdf5_member, group, key, f"{path}, {key}")


def _index_hdf5_table(file: Any, feature_key: str, path: Path) -> Iterator[tuple[str, Reader]]:
    table = file[feature_key]
    id_key = _find_key(_ID_KEYS, file)
    if id_key is None or len(file[id_key]) != len(table):
        raise DataError(
            f"{path}: '{feature_key}' needs a data set 'image_ids' beside it, with one id for each of its rows."
        )

    count_key = _find_key(_REGION_COUNT_KEYS, file)
    region_counts = None if count_key is None else file[count_key]
    image_ids = file[id_key][()].ravel().tolist()
    for row, image_id in enumerate(image_ids):
        name = image_id.decode() if isinstance(image_id, bytes) else str(int(image_id))
        yield name, partial(_read_hdf5_row, table, region_counts, row, f"{path}, image {name}")


def _read_hdf5_member(group: Any, key: str, source: str) -> Regions:
    member = group[key]
    if isinstance(member, h5py.Group):
        return _read_group(member, source)

    count_key = _find_key(_REGION_COUNT_KEYS, member.attrs)
    region_count = None if count_key is None else member.attrs.get(count_key)
    return as_regions(member, source, region_count)


def _read_hdf5_row(table: Any, region_counts: Any, row: int, source: str) -> Regions:
    region_count = None if region_counts is None else region_counts[row]
    return as_regions(table[row], source, region_count)
