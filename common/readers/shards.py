"""The files of a data set that `save_to_disk` wrote, or that was downloaded from the Hub, with their splits."""

import json
import re
from pathlib import Path

from capcritic.common.errors import DataError, listed
from capcritic.common.readers.listing import entries_of, visible_files
from capcritic.common.readers.rows import kind_of_split, split_named
from capcritic.common.readers.webdataset import is_a_shard

_is_columnar = re.compile(r".*\.(?:parquet|arrow)", re.IGNORECASE).fullmatch
_is_text = re.compile(r".*\.(?:jsonl?|ndjson|[ct]sv)(?:\.gz)?", re.IGNORECASE).fullmatch
_SHARD_NUMBER = re.compile(r"[-_.]?\d{3,}(?:-of-\d+(?:-[0-9a-f]+)?)?$")
_TAR_NUMBER = re.compile(r"[-_.]?\d*(?:-of-\d+)?\.(?:tar|tar\.gz|tgz)$", re.IGNORECASE)


def saved_to_disk(folder: Path) -> dict[Path, str | None]:
    entries = entries_of(folder)
    if "dataset_dict.json" in entries:
        splits = _names_in(entries["dataset_dict.json"], "splits")
        return {file: split_named(split) for split in splits for file in _saved_split(folder / split)}
    return dict.fromkeys(_saved_split(folder)) if {"state.json", "dataset_info.json"} <= entries.keys() else {}


def split_files(folder: Path) -> dict[Path, str | None]:
    """Parquet or Arrow files, or else text files that are named after their splits."""
    files = visible_files(folder)
    if columnar := [path for path in files if _is_columnar(path.name)]:
        found = {path: _split_of(path.relative_to(folder)) for path in columnar}
    else:
        named = {path: _split_of(path.relative_to(folder)) for path in files if _is_text(path.name)}
        found = {
            path: split
            for path, split in named.items()
            if split and kind_of_split(path.name) and path.parent in (folder, folder / "data")
        }
    return _one_data_set(found, folder)


def tar_files(folder: Path) -> dict[Path, str | None]:
    """WebDataset shards."""
    shards = filter(is_a_shard, visible_files(folder))
    return _one_data_set({path: _split_of(path.relative_to(folder)) for path in shards}, folder)


def _one_data_set(found: dict[Path, str | None], folder: Path) -> dict[Path, str | None]:
    # Shards of one split differ only in their numbers. Anything else is another language, version or task.
    series: dict[str | None, set[str]] = {}
    for path, split in found.items():
        series.setdefault(split, set()).add(str(path.parent.relative_to(folder) / _series(path)))
    if mixed := next((names for names in series.values() if len(names) > 1), None):
        raise DataError(
            f"{folder} holds several data sets: {listed(sorted(mixed))}. Name the one folder or file to read."
        )
    if None in series and len(series) > 1:
        raise DataError(
            f"{folder} holds files that are named after splits, and {listed([*series[None]])}, which is not."
        )
    return found


def _series(path: Path) -> str:
    if is_a_shard(path):
        return _TAR_NUMBER.sub("", path.name).lower()
    return _SHARD_NUMBER.sub("", path.name.partition(".")[0] if _is_text(path.name) else path.stem).lower()


def _split_of(relative: Path) -> str | None:
    name = _series(relative)
    if "-of-" in relative.name and name not in ("data", "part", "shard") and relative.suffix == ".parquet":
        return split_named(name)  # The Hub's own naming, in which a split may be called anything.
    return kind_of_split(name) or next(
        (split_named(part) for part in relative.parts[-2::-1] if kind_of_split(part)), None
    )


def _saved_split(folder: Path) -> list[Path]:
    """Only the files that it lists, since `map` leaves caches of other versions beside them."""
    return [folder / name for name in _names_in(folder / "state.json", "_data_files")]


def _names_in(path: Path, key: str) -> list[str]:
    try:
        names = [each["filename"] if isinstance(each, dict) else each for each in json.loads(path.read_bytes())[key]]
        if any(Path(name).name != name or name == ".." for name in names):
            raise ValueError("it names a file outside its folder")
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise DataError(f"{path} is missing, or is not as `save_to_disk` writes it ({error}).") from error
    return names
