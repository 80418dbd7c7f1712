"""Finds and reads the captions in a folder."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from capcritic.common.errors import DataError, format_name_list
from capcritic.common.readers.files import read_file
from capcritic.common.readers.flickr8k import TOKEN_FILE
from capcritic.common.readers.listing import list_entries
from capcritic.common.readers.names import PHOTO_NAMES
from capcritic.common.readers.options import ReadOptions
from capcritic.common.readers.rows import SPLIT_NAMES, Purpose
from capcritic.common.readers.shards import SplitByFile, find_saved_dataset_files, find_split_files, find_tar_shards
from capcritic.common.readers.sidecars import read_sidecar_folder
from capcritic.common.readers.table import Table
from capcritic.common.readers.webdataset import is_tar_shard, read_tar_shards

FOLDER_LAYOUTS_HELP = (
    f"A folder needs {TOKEN_FILE}, metadata.jsonl, metadata.csv, COCO's annotations, Parquet files, what "
    "`save_to_disk` wrote, WebDataset shards, or a .txt, .caption or .json with captions beside each image. For "
    "another layout, name the caption file itself."
)
_is_metadata_file = re.compile(r"metadata\.(?:jsonl|csv|parquet)").fullmatch
_match_coco_file = re.compile(r"captions_(?P<split>train|val)\d{4}\.json").fullmatch
_is_usual_caption_file = re.compile(
    r"dataset_(?!infos?\.)\w+\.json|captions\.(?:txt|csv|tsv|jsonl?)|results\.csv|.*\.token"
).fullmatch


class DataPart(NamedTuple):
    """One split of a folder, or a whole file."""

    table: Table
    file: Path
    """The part's first file, whose name may tell which folder the photos are in."""


def read_folder(folder: Path, purpose: Purpose, reading: ReadOptions) -> list[DataPart]:
    """Returns a part for each split in the folder.

    These layouts are tried in order: known caption files, sidecars beside photos, a data set's shards, and sidecars
    alone.
    """
    files = find_saved_dataset_files(folder) or _find_known_caption_files(folder)
    if not files:
        sidecar_table, has_photos = read_sidecar_folder(folder, purpose, reading)
        if has_photos and len(sidecar_table):
            return [DataPart(sidecar_table, folder)]
        files = _find_data_set_files(folder, purpose, reading)
        if not files:
            return [DataPart(sidecar_table, folder)]

    files_by_split: dict[str | None, list[Path]] = {}
    for file, split in files.items():
        files_by_split.setdefault(split, []).append(file)

    parts = []
    for split, shards in files_by_split.items():
        table = _read_split(shards, folder, purpose, reading)
        if split and _is_metadata_file(shards[0].name.lower()):
            table = _prefix_photo_paths(table, shards[0].parent.name)
        # The Hub calls a data set's only part `train`, so in that case a `split` column takes precedence.
        if len(files_by_split) > 1 or not table.find("split"):
            table = table.with_split(split)
        parts.append(DataPart(table, shards[0]))
    return parts


def find_caption_files(folder: Path) -> SplitByFile:
    """Returns the caption files of a known layout, each with the split that its name or its folder gives it."""
    return find_saved_dataset_files(folder) or _find_known_caption_files(folder) or find_split_files(folder)


def _read_split(shards: list[Path], folder: Path, purpose: Purpose, reading: ReadOptions) -> Table:
    source = str(shards[0] if len(shards) == 1 else folder)
    if is_tar_shard(shards[0]):
        return read_tar_shards(shards, source, purpose, reading)
    return Table.concatenate([read_file(file, purpose, reading) for file in shards], source)


def _find_data_set_files(folder: Path, purpose: Purpose, reading: ReadOptions) -> SplitByFile:
    table_files = find_split_files(folder)
    if reading.version < 2:
        return table_files
    # img2dataset writes a Parquet file beside each shard, with the same captions but without the photos.
    are_beside_shards = all(file.with_suffix(".tar").is_file() for file in table_files)
    if not table_files or (purpose == "training" and are_beside_shards):
        return find_tar_shards(folder)
    return table_files


def _find_known_caption_files(folder: Path) -> SplitByFile:
    """Returns the files of Flickr8k, of a Hugging Face image folder or of COCO, or a file with a usual name."""
    entries = list_entries(folder)

    flickr8k_entries = _list_subfolder(entries, "flickr8k_text") or entries
    if TOKEN_FILE.lower() in flickr8k_entries:
        return {flickr8k_entries[TOKEN_FILE.lower()]: None}

    metadata_files = _filter_entries(entries, _is_metadata_file)
    if metadata_files:
        return {_require_one_file(metadata_files, folder): None}

    files_by_split = _find_files_by_split(entries)
    if files_by_split:
        return {_require_one_file(paths, folder): split for split, paths in files_by_split.items()}

    caption_files = _filter_entries(entries, _is_usual_caption_file)
    return {_require_one_file(caption_files, folder): None} if caption_files else {}


def _find_files_by_split(entries: Mapping[str, Path]) -> dict[str, list[Path]]:
    """Returns the metadata files in subfolders that are named after splits, or else COCO's annotation files."""
    files_by_split: dict[str, list[Path]] = {"train": [], "val": [], "test": []}
    for subfolder, split in SPLIT_NAMES.items():
        files_by_split[split] += _filter_entries(_list_subfolder(entries, subfolder), _is_metadata_file)

    if not any(files_by_split.values()):
        for name, path in (_list_subfolder(entries, "annotations") or entries).items():
            coco_file = _match_coco_file(name)
            if coco_file:
                files_by_split[coco_file["split"]].append(path)
    return {split: paths for split, paths in files_by_split.items() if paths}


def _list_subfolder(entries: Mapping[str, Path], name: str) -> dict[str, Path]:
    if name in entries and entries[name].is_dir():
        return list_entries(entries[name])
    return {}


def _filter_entries(entries: Mapping[str, Path], name_test: Callable[[str], object]) -> list[Path]:
    return [path for name, path in entries.items() if name_test(name)]


def _prefix_photo_paths(table: Table, subfolder: str) -> Table:
    """Puts the subfolder before each photo's path, since a split's metadata file gives paths from its own folder."""
    column = table.find_first(PHOTO_NAMES)
    if column is None:
        return table

    paths = []
    for cell in table.columns[column]:
        if cell and isinstance(cell, str):
            cell = str(PurePosixPath(subfolder, cell.strip().replace("\\", "/")))
        paths.append(cell)
    return replace(table, columns=table.columns | {column: paths})


def _require_one_file(paths: list[Path], folder: Path) -> Path:
    if len(paths) > 1:
        raise DataError(f"{folder} holds {format_name_list([path.name for path in paths])}. Name the one file to read.")
    return paths[0]
