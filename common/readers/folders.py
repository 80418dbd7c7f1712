"""Finding the captions in a folder."""

import re
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from capcritic.common.errors import DataError, listed
from capcritic.common.readers.files import read_file
from capcritic.common.readers.flickr8k import TOKEN_FILE
from capcritic.common.readers.listing import entries_of
from capcritic.common.readers.names import PHOTO_NAMES
from capcritic.common.readers.options import Reading
from capcritic.common.readers.rows import SPLIT_NAMES, Purpose
from capcritic.common.readers.shards import saved_to_disk, split_files, tar_files
from capcritic.common.readers.sidecars import read_sidecar_folder
from capcritic.common.readers.table import Table
from capcritic.common.readers.webdataset import is_a_shard, read_shards

LAYOUTS = (
    f"A folder needs {TOKEN_FILE}, metadata.jsonl, metadata.csv, COCO's annotations, Parquet files, what "
    "`save_to_disk` wrote, WebDataset shards, or a .txt, .caption or .json with captions beside each image. For "
    "another layout, name the caption file itself."
)
_is_metadata = re.compile(r"metadata\.(?:jsonl|csv|parquet)").fullmatch
_coco_annotations = re.compile(r"captions_(train|val)\d{4}\.json").fullmatch
_is_named_as_captions = re.compile(
    r"dataset_(?!infos?\.)\w+\.json|captions\.(?:txt|csv|tsv|jsonl?)|results\.csv|.*\.token"
).fullmatch


class Part(NamedTuple):
    """A split of a folder, or a whole file."""

    table: Table
    file: Path
    """Its name may tell which folder the photos are in."""


def read_folder(folder: Path, purpose: Purpose, reading: Reading) -> list[Part]:
    files = saved_to_disk(folder) or _known_layout(folder)
    if not files:
        beside_photos, has_photos = read_sidecar_folder(folder, purpose, reading)
        files = {} if has_photos and len(beside_photos) else _data_set_files(folder, purpose, reading)
        if not files:
            return [Part(beside_photos, folder)]
    by_split: dict[str | None, list[Path]] = {}
    for file, split in files.items():
        by_split.setdefault(split, []).append(file)
    parts = []
    for split, shards in by_split.items():
        source = str(shards[0] if len(shards) == 1 else folder)
        if is_a_shard(shards[0]):
            table = read_shards(shards, source, purpose, reading)
        else:
            table = Table.joined([read_file(file, purpose, reading) for file in shards], source)
        if split and _is_metadata(shards[0].name.lower()):
            table = _within(shards[0].parent.name, table)
        # The Hub calls a data set's only part `train`, whatever a column of its own says.
        parts.append(Part(table if len(by_split) == 1 and table.find("split") else table.in_split(split), shards[0]))
    return parts


def caption_files_in(folder: Path) -> dict[Path, str | None]:
    """The caption files of a known layout, each with the split that its name or place gives it."""
    return saved_to_disk(folder) or _known_layout(folder) or split_files(folder)


def _data_set_files(folder: Path, purpose: Purpose, reading: Reading) -> dict[Path, str | None]:
    tables = split_files(folder)
    if reading.version < 2:
        return tables
    # img2dataset writes a Parquet file beside each shard, with the same captions but without the photos.
    are_beside_shards = all(file.with_suffix(".tar").is_file() for file in tables)
    if not tables or (purpose == "training" and are_beside_shards):
        return tar_files(folder)
    return tables


def _known_layout(folder: Path) -> dict[Path, str | None]:
    entries = entries_of(folder)

    def inside(name: str) -> dict[str, Path]:
        return entries_of(entries[name]) if name in entries and entries[name].is_dir() else {}

    if token_file := (inside("flickr8k_text") or entries).get(TOKEN_FILE.lower()):
        return {token_file: None}
    if metadata := [path for name, path in entries.items() if _is_metadata(name)]:
        return {_only(metadata, folder): None}

    found: dict[str, list[Path]] = {}
    for subfolder, split in SPLIT_NAMES.items():
        found.setdefault(split, []).extend(path for name, path in inside(subfolder).items() if _is_metadata(name))
    if not any(found.values()):
        for name, path in (inside("annotations") or entries).items():
            if coco := _coco_annotations(name):
                found[SPLIT_NAMES[coco[1]]].append(path)
    if any(found.values()):
        return {_only(paths, folder): split for split, paths in found.items() if paths}

    named = [path for name, path in entries.items() if _is_named_as_captions(name)]
    return {_only(named, folder): None} if named else {}


def _within(subfolder: str, table: Table) -> Table:
    """The paths in a split's metadata start in its own subfolder."""
    if (name := next(filter(None, map(table.find, PHOTO_NAMES)), None)) is None:
        return table
    paths = [
        str(PurePosixPath(subfolder, cell.strip().replace("\\", "/"))) if cell and isinstance(cell, str) else cell
        for cell in table.columns[name]
    ]
    return replace(table, columns=table.columns | {name: paths})


def _only(paths: list[Path], folder: Path) -> Path:
    if len(paths) > 1:
        raise DataError(f"{folder} holds {listed([path.name for path in paths])}. Name the one file to read.")
    return paths[0]
