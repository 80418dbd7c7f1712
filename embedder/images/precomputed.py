"""Image features that were computed elsewhere. They are read in place, one image at a time."""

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

from capcritic.common.errors import DataError, listed

Regions = NDArray[np.float32]
"""One image's features, in the one form that the learner takes: rows, without padding."""
Reader = Callable[[], Regions]

_MAX_VALUES = 1 << 24
_MAX_LINE_BYTES = 6 * _MAX_VALUES
_FEATURE_KEYS = ("feat", "features", "feature", "feats", "image_features", "att_feats", "x")
_COUNT_KEYS = ("num_boxes", "num_bbox", "num_regions")
_ID_KEYS = ("image_ids", "image_id", "ids", "id", "img_ids", "file_names", "filenames")
NUMPY_SUFFIXES = (".npy", ".npz")
_HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
_FORMATS = (
    "It takes a folder of .npy or .npz files, one per image, or HDF5 or bottom-up .tsv files or a folder of them."
)


def open_features(path: Path, flag: str) -> dict[str, Reader]:
    """A reader for each image, by its id or its file's name."""
    if not path.exists():
        raise DataError(f"{flag} {path} does not exist.")
    if path.is_file() and path.suffix.lower() in NUMPY_SUFFIXES:
        raise DataError(f"{flag} {path} is one numpy file. {_FORMATS}")
    readers: dict[str, Reader] = {}
    for file in sorted(path.rglob("[!.]*"), key=str) if path.is_dir() else [path]:
        try:
            for name, reader in _readers_in(file, path):
                if readers.setdefault(name, reader) is not reader and name not in ("image_id", "img_id"):
                    raise DataError(f"{file}: image {name} has features twice in {path}.")
        except OSError as error:
            raise DataError(f"Cannot read {file}: {error.strerror}.") from error
    if not readers:
        raise DataError(f"{flag} {path} holds no features. {_FORMATS}")
    return readers


def _readers_in(file: Path, root: Path) -> Iterator[tuple[str, Reader]]:
    suffixes = [suffix.lower() for suffix in file.suffixes] or [""]
    if suffixes[-1] in NUMPY_SUFFIXES:
        yield file.relative_to(root).with_suffix("").as_posix(), partial(read_numpy_file, file)
    elif suffixes[-1] in _HDF5_SUFFIXES:
        yield from _hdf5_readers(file)
    elif suffixes[-1] == ".tsv" or (suffixes[-2:-1] == [".tsv"] and suffixes[-1][1:].isdigit()):  # Parts: x.tsv.0
        yield from _bottom_up_readers(file)


def as_regions(array: Any, place: str, count: Any = None) -> Regions:
    """`array` is a vector, rows of regions or a square map. Rows past `count`, and rows of zeros, are padding."""
    if array.size > _MAX_VALUES:
        raise DataError(f"{place}: more than the limit of {_MAX_VALUES:,} values for one image.")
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


def _first_of(keys: tuple[str, ...], arrays: Mapping[str, Any]) -> str | None:
    spellings = {name.lower(): name for name in arrays}
    return next((spellings[key] for key in keys if key in spellings), None)


def _regions_of_group(arrays: Mapping[str, Any], place: str) -> Regions:
    """From an `.npz` file or HDF5 group, which may also hold boxes and a count of regions."""
    key = next(iter(arrays)) if len(arrays) == 1 else _first_of(_FEATURE_KEYS, arrays)
    if key is None:
        raise DataError(f"{place}: none of {listed(list(arrays))} is named 'feat' or 'features'.")
    count = _first_of(_COUNT_KEYS, arrays)
    return as_regions(arrays[key], place, count and arrays[count][()])


def read_numpy_file(path: Path) -> Regions:
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return as_regions(loaded, str(path))
        with loaded:
            if sum(member.file_size for member in loaded.zip.infolist()) > 8 * _MAX_VALUES:
                raise DataError(f"{path}: more than the limit of {_MAX_VALUES:,} values for one image.")
            return _regions_of_group(loaded, str(path))
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        pickled = "pickle" in str(error) or "Python objects" in str(error)
        cause = "it is not a plain array, and pickles are never opened" if pickled else error
        raise DataError(f"{path}: cannot be read as numpy features ({cause}).") from error


def _bottom_up_readers(path: Path) -> Iterator[tuple[str, Reader]]:
    """A TSV with a line per image. Only where each lies is kept, since COCO's is larger than most memories."""
    with path.open("rb") as file:
        for number, line in enumerate(iter(partial(file.readline, _MAX_LINE_BYTES + 1), b""), start=1):
            place = f"{path}, line {number}"
            if len(line) > _MAX_LINE_BYTES:
                raise DataError(f"{place}: more than the limit of {_MAX_VALUES:,} values for one image.")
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


def _hdf5_readers(path: Path) -> Iterator[tuple[str, Reader]]:
    """A data set or group per image, or one table of all images with a list of their ids."""
    try:
        file = h5py.File(path, "r")  # Open for as long as a reader refers to it.
        table, ids = _first_of(_FEATURE_KEYS, file), _first_of(_ID_KEYS, file)
        if table is None or isinstance(file[table], h5py.Group):
            group = file if table is None else file[table]
            for key in group:
                yield key.removesuffix("_features"), partial(_read_member, group, key, f"{path}, {key}")
            return
        if ids is None or len(file[ids]) != len(file[table]):
            raise DataError(
                f"{path}: '{table}' needs a data set 'image_ids' beside it, with one id for each of its rows."
            )
        counts = _first_of(_COUNT_KEYS, file)
        for row, image_id in enumerate(file[ids][()].ravel().tolist()):
            name = image_id.decode() if isinstance(image_id, bytes) else str(int(image_id))
            yield name, partial(_read_row, file[table], counts and file[counts], row, f"{path}, image {name}")
    except (OSError, ValueError, TypeError) as error:
        raise DataError(f"{path} cannot be read as HDF5 features: {error}") from error


def _read_member(group: Any, key: str, place: str) -> Regions:
    member = group[key]
    if isinstance(member, h5py.Group):
        return _regions_of_group(member, place)
    return as_regions(member, place, member.attrs.get(_first_of(_COUNT_KEYS, member.attrs) or _COUNT_KEYS[0]))


def _read_row(table: Any, counts: Any, row: int, place: str) -> Regions:
    return as_regions(table[row], place, None if counts is None else counts[row])
