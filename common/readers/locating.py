"""Finds the photos that a caption file names, and copies the photos that are embedded in one into the cache."""

import functools
import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from capcritic.common.console import progress
from capcritic.common.errors import DataError
from capcritic.common.files import reporting_write_errors
from capcritic.common.matching import normalized_stem
from capcritic.common.readers.arrow import iter_column_photos
from capcritic.common.readers.json_text import JSON_SUFFIXES, uncompressed_suffix
from capcritic.common.readers.listing import list_entries
from capcritic.common.readers.merging import normalize_path
from capcritic.common.readers.rows import Row, has_image_suffix
from capcritic.common.readers.webdataset import is_tar_shard, iter_shard_photos

# The official Flickr8k archive has the misspelt name "flicker8k_dataset".
_USUAL_FOLDERS = ("images", "flicker8k_dataset", "flickr8k_dataset", "flickr30k_images", "flickr30k-images")
_MAX_CACHED_NAME_LENGTH = 60


def locate_photos(rows: Sequence[Row], source: Path, root: Path, images: Path | None) -> list[Path]:
    """Returns the path of each row's photo. A photo that is not found gets the path where it was expected.

    `source` is the caption file, `root` is the folder that its paths are relative to, and `images` is the folder that
    `--images` names.
    """
    if images is not None and not images.is_dir():
        raise DataError(f"--images {images} is not a folder.")
    base = (images or root).absolute()
    written_paths = [Path(normalize_path(row.image or str(row.image_id), root="")) for row in rows]

    is_json = uncompressed_suffix(source) in JSON_SUFFIXES
    if images is None and is_json and any((base / path).is_file() for path in written_paths):
        return [base / path for path in written_paths]

    # captions_val2017.json has its photos in val2017, which in COCO's own layout is beside the annotations folder.
    split_folder_names = re.findall(r"(?:train|val|test)[a-z0-9]*", source.stem.lower())
    folder_names = [*split_folder_names, *_USUAL_FOLDERS]
    photo_folders = _find_subfolders([base], folder_names)
    if images is None and base.name == "annotations":
        photo_folders += _find_subfolders([base.parent], [*split_folder_names, "images"])
    search_folders = [base, *photo_folders, *_find_subfolders(photo_folders, folder_names)]

    paths = []
    for written_path, photo in zip(written_paths, _search_photos(written_paths, search_folders), strict=True):
        if photo:
            paths.append(photo)
        elif photo_folders and len(written_path.parts) == 1:
            paths.append(photo_folders[0] / written_path)
        else:
            paths.append(base / written_path)
    return paths


def _search_photos(written_paths: Sequence[Path], folders: Sequence[Path]) -> list[Path | None]:
    """Returns the file for each path, from the first of the folders that has that file, or None if no folder has it."""
    index_photos = functools.cache(_index_photos)
    name_counts = Counter(path.name for path in written_paths)

    def search(path: Path) -> Path | None:
        spellings = [path.name, path.name.lower()]
        if not has_image_suffix(path.name):
            spellings.append(normalized_stem(path.name))
        # The path's own folders are ignored only if the file name cannot belong to another row's photo.
        parents = [path.parent, Path()] if name_counts[path.name] == 1 else [path.parent]

        for parent in parents:
            for folder in folders:
                photos = index_photos(folder / parent)
                for spelling in spellings:
                    if spelling in photos:
                        return photos[spelling]
        return None

    return [search(path) for path in written_paths]


def _find_subfolders(folders: Iterable[Path], names: Sequence[str]) -> list[Path]:
    subfolders = []
    for folder in folders:
        if folder.is_dir():
            entries = list_entries(folder)
            subfolders += [entries[name] for name in names if name in entries and entries[name].is_dir()]
    return subfolders


def _index_photos(folder: Path) -> dict[str, Path]:
    """Returns a folder's photos by exact name, by name in lower case, and by name without suffix or zero padding.

    The last kind of name is included only where it belongs to a single photo.
    """
    photos = [path for path in sorted(folder.glob("*"), key=str) if has_image_suffix(path.name)]
    bare_names = [normalized_stem(path.name) for path in photos]
    bare_name_counts = Counter(bare_names)

    by_bare_name = {name: path for name, path in zip(bare_names, photos, strict=True) if bare_name_counts[name] == 1}
    by_lower_case_name = {path.name.lower(): path for path in photos}
    by_exact_name = {path.name: path for path in photos}
    return by_bare_name | by_lower_case_name | by_exact_name


def unpack_photos(rows: Sequence[Row], cache: Path | None) -> list[Path]:
    """Copies each row's embedded photo into the cache, unless it is there already, and returns the paths.

    A photo's folder is named after its digest, and its file has the name that the user knows it by.
    """
    paths: list[Path] = []
    # This maps each data file and column to the photos that are needed from it: their paths in the cache, by digest.
    missing_photos: dict[tuple[Path, str], dict[str, list[Path]]] = {}
    for row in rows:
        photo = row.embedded
        assert photo and photo.file and cache, "Training reads files, and has a cache."
        file_name = _safe_file_name(photo.name or str(row.label))
        path = cache.absolute() / "photos" / photo.digest[:2] / photo.digest[2:] / file_name
        paths.append(path)
        if not _has_digest(path, photo.digest):
            paths_by_digest = missing_photos.setdefault((photo.file, photo.column), {})
            paths_by_digest.setdefault(photo.digest, []).append(path)

    photo_count = sum(len(paths_by_digest) for paths_by_digest in missing_photos.values())
    with progress("Unpacking photos", photo_count) as advance:
        for (file, column), paths_by_digest in missing_photos.items():
            contents = iter_shard_photos(file) if is_tar_shard(file) else iter_column_photos(file, column)
            for content in contents:
                targets = paths_by_digest.pop(hashlib.sha256(content).hexdigest(), [])
                if targets:
                    advance(1, "")
                for path in targets:
                    _write_photo(path, content)
            if paths_by_digest:
                raise DataError(f"{file} changed while it was being read. Run the command again.")
    return paths


def _safe_file_name(name: str) -> str:
    safe_name = re.sub(r"[^\w.-]", "_", name.rpartition("/")[2])
    return safe_name[-_MAX_CACHED_NAME_LENGTH:].lstrip(".") or "photo"


def _has_digest(path: Path, digest: str) -> bool:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest() == digest
    except OSError:
        return False


def _write_photo(path: Path, content: bytes) -> None:
    """Writes a file atomically, but without fsync, which would take most of the time.

    That is safe because every run checks the photo's bytes when it starts.
    """
    temporary_path = path.with_name(f".{os.getpid()}.draft")
    with reporting_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
