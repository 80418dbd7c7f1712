"""Image features that were computed elsewhere. They are read in place, one image at a time."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from capcritic.common.errors import DataError, needs_extra
from capcritic.embedder.images.precomputed.bottom_up import bottom_up_readers
from capcritic.embedder.images.precomputed.numpy_files import NUMPY_SUFFIXES, read_numpy_file
from capcritic.embedder.images.precomputed.regions import Reader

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
        with needs_extra("train"):
            from capcritic.embedder.images.precomputed.hdf5 import hdf5_readers
        yield from hdf5_readers(file)
    elif suffixes[-1] == ".tsv" or (suffixes[-2:-1] == [".tsv"] and suffixes[-1][1:].isdigit()):  # Parts: x.tsv.0
        yield from bottom_up_readers(file)
