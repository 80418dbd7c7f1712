"""Finds the files of a data set that `save_to_disk` wrote or that was downloaded from the Hub, and their splits."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from capcritic.common.errors import DataError, format_name_list
from capcritic.common.readers.listing import list_entries, visible_files
from capcritic.common.readers.rows import normalize_split_name, standard_split
from capcritic.common.readers.webdataset import is_tar_shard

SplitByFile = dict[Path, str | None]
"""Data files, each with the split that its name or its folder gives it, if any."""

_is_columnar_file = re.compile(r".*\.(?:parquet|arrow)", re.IGNORECASE).fullmatch
_is_text_file = re.compile(r".*\.(?:jsonl?|ndjson|[ct]sv)(?:\.gz)?", re.IGNORECASE).fullmatch
_SHARD_NUMBER = re.compile(r"[-_.]?\d{3,}(?:-of-\d+(?:-[0-9a-f]+)?)?$")
_TAR_NUMBER_AND_SUFFIX = re.compile(r"[-_.]?\d*(?:-of-\d+)?\.(?:tar|tar\.gz|tgz)$", re.IGNORECASE)


def find_saved_dataset_files(folder: Path) -> SplitByFile:
    """Returns the Arrow files in a folder that `save_to_disk` wrote, and nothing for any other folder."""
    entries = list_entries(folder)
    if "dataset_dict.json" in entries:
        files: SplitByFile = {}
        for split in _read_listed_names(entries["dataset_dict.json"], "splits"):
            files |= dict.fromkeys(_saved_split_files(folder / split), normalize_split_name(split))
        return files
    if "state.json" in entries and "dataset_info.json" in entries:
        return dict.fromkeys(_saved_split_files(folder))
    return {}


def find_split_files(folder: Path) -> SplitByFile:
    """Returns the folder's Parquet or Arrow files, or else its text files that are named after their splits."""
    paths = visible_files(folder)
    files = _infer_splits([path for path in paths if _is_columnar_file(path.name)], folder)
    if not files:
        text_files = _infer_splits([path for path in paths if _is_text_file(path.name)], folder)
        for path, split in text_files.items():
            if split and standard_split(path.name) and path.parent in (folder, folder / "data"):
                files[path] = split
    _require_one_data_set(files, folder)
    return files


def find_tar_shards(folder: Path) -> SplitByFile:
    """Returns the folder's WebDataset shards."""
    files = _infer_splits([path for path in visible_files(folder) if is_tar_shard(path)], folder)
    _require_one_data_set(files, folder)
    return files


def _require_one_data_set(files: SplitByFile, folder: Path) -> None:
    # Shards of one split differ only in their numbers. Anything else is another language, version or task.
    prefixes_by_split: dict[str | None, set[str]] = {}
    for path, split in files.items():
        prefix = path.parent.relative_to(folder) / _shard_prefix(path)
        prefixes_by_split.setdefault(split, set()).add(str(prefix))

    for prefixes in prefixes_by_split.values():
        if len(prefixes) > 1:
            raise DataError(
                f"{folder} holds several data sets: {format_name_list(sorted(prefixes))}. "
                "Name the one folder or file to read."
            )
    if None in prefixes_by_split and len(prefixes_by_split) > 1:
        without_split = format_name_list(list(prefixes_by_split[None]))
        raise DataError(f"{folder} holds files that are named after splits, and {without_split}, which is not.")


def _shard_prefix(path: Path) -> str:
    """Returns a file's name in lower case, without its shard number and its suffix."""
    if is_tar_shard(path):
        return _TAR_NUMBER_AND_SUFFIX.sub("", path.name).lower()
    stem = path.name.partition(".")[0] if _is_text_file(path.name) else path.stem
    return _SHARD_NUMBER.sub("", stem).lower()


def _infer_splits(paths: Iterable[Path], folder: Path) -> SplitByFile:
    return {path: _infer_split(path.relative_to(folder)) for path in paths}


def _infer_split(relative_path: Path) -> str | None:
    """Returns the split that a file's name gives, or else the split that its nearest folder's name gives."""
    prefix = _shard_prefix(relative_path)
    # In the Hub's own naming, such as `holdout-00000-of-00002.parquet`, a split may be called anything.
    has_hub_name = "-of-" in relative_path.name and relative_path.suffix == ".parquet"
    if has_hub_name and prefix not in ("data", "part", "shard"):
        return normalize_split_name(prefix)

    split = standard_split(prefix)
    if split:
        return split
    for folder_name in reversed(relative_path.parts[:-1]):
        if standard_split(folder_name):
            return normalize_split_name(folder_name)
    return None


def _saved_split_files(folder: Path) -> list[Path]:
    """Returns only the files that `state.json` lists, since `map` leaves caches of other versions beside them."""
    return [folder / name for name in _read_listed_names(folder / "state.json", "_data_files")]


def _read_listed_names(path: Path, key: str) -> list[str]:
    """Returns the names of the files or folders that one of `save_to_disk`'s JSON files lists under `key`."""
    try:
        entries = json.loads(path.read_bytes())[key]
        names = [entry["filename"] if isinstance(entry, dict) else entry for entry in entries]
        if any(Path(name).name != name or name == ".." for name in names):
            raise ValueError("it names a file outside its folder")
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise DataError(f"{path} is missing, or is not as `save_to_disk` writes it ({error}).") from error
    return names
