"""An `.npy` or `.npz` file per image."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from capcritic.common.errors import DataError
from capcritic.embedder.images.precomputed.regions import MAX_VALUES, Regions, as_regions, regions_of_group

NUMPY_SUFFIXES = (".npy", ".npz")


def read_numpy_file(path: Path) -> Regions:
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return as_regions(loaded, str(path))
        with loaded:
            if sum(member.file_size for member in loaded.zip.infolist()) > 8 * MAX_VALUES:
                raise DataError(f"{path}: more than the limit of {MAX_VALUES:,} values for one image.")
            return regions_of_group(loaded, str(path))
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        pickled = "pickle" in str(error) or "Python objects" in str(error)
        cause = "it is not a plain array, and pickles are never opened" if pickled else error
        raise DataError(f"{path}: cannot be read as numpy features ({cause}).") from error
