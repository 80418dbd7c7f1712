"""Finding the captions in a folder."""

import re
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from capcritic.common.errors import DataError, listed
from capcritic.common.matching import IMAGE_SUFFIX
from capcritic.common.readers.files import read_file
from capcritic.common.readers.flickr8k import TOKEN_FILE
from capcritic.common.readers.lines import Lines, read_text
from capcritic.common.readers.listing import entries_of, visible_files
from capcritic.common.readers.names import PHOTO_NAMES
from capcritic.common.readers.options import Reading
from capcritic.common.readers.rows import SPLIT_NAMES, Purpose
from capcritic.common.readers.shards import saved_to_disk, split_files
from capcritic.common.readers.table import Table

LAYOUTS = (
    f"A folder needs {TOKEN_FILE}, metadata.jsonl, metadata.csv, COCO's annotations, Parquet files, what "
    "`save_to_disk` wrote, or a .txt beside each image. For another layout, name the caption file itself."
)
_is_metadata = re.compile(r"metadata\.(?:jsonl|csv|parquet)").fullmatch
_coco_annotations = re.compile(r"captions_(train|val)\d{4}\.json").fullmatch
_is_named_as_captions = re.compile(
    r"dataset_(?!infos?\.)\w+\.json|captions\.(?:txt|csv|tsv|jsonl?)|results\.csv|.*\.token"
).fullmatch
_is_an_image = re.compile(rf"[^.].*{IMAGE_SUFFIX}", re.DOTALL).fullmatch


class Part(NamedTuple):
    """A split of a folder, or a whole file."""

    table: Table
    file: Path
    """Its name may tell which folder the photos are in."""


def read_folder(folder: Path, purpose: Purpose, reading: Reading) -> list[Part]:
    files = saved_to_disk(folder) or _known_layout(folder)
    if not files:
        beside_images, has_images = _text_files(folder, purpose, reading)
        if (has_images and len(beside_images)) or not (files := split_files(folder)):
            return [Part(beside_images, folder)]
    by_split: dict[str | None, list[Path]] = {}
    for file, split in files.items():
        by_split.setdefault(split, []).append(file)
    parts = []
    for split, shards in by_split.items():
        table = Table.joined(
            [read_file(file, purpose, reading) for file in shards], str(shards[0] if len(shards) == 1 else folder)
        )
        if split and _is_metadata(shards[0].name.lower()):
            table = _within(shards[0].parent.name, table)
        # The Hub calls a data set's only part `train`, whatever a column of its own says.
        parts.append(Part(table if len(by_split) == 1 and table.find("split") else table.in_split(split), shards[0]))
    return parts


def caption_files_in(folder: Path) -> dict[Path, str | None]:
    """The caption files of a known layout, each with the split that its name or place gives it."""
    return saved_to_disk(folder) or _known_layout(folder) or split_files(folder)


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


def _text_files(folder: Path, purpose: Purpose, reading: Reading) -> tuple[Table, bool]:
    """A `.txt` beside each image, in the folder and those below it, and whether the images are there too."""
    paths = {path.relative_to(folder).as_posix(): path for path in visible_files(folder)}
    texts = {name.lower().removesuffix(".txt"): path for name, path in paths.items() if name.lower().endswith(".txt")}
    images = [name for name, path in paths.items() if _is_an_image(path.name)]
    names, captions, places = [], [], []
    for name in images or [path.relative_to(folder).as_posix()[: -len(".txt")] for path in texts.values()]:
        file = texts.get(name.lower()) or texts.get(name.lower().rpartition(".")[0])
        if file or purpose != "predictions":
            lines = [line for _, line in Lines.of(read_text(file, reading), file).filled()] if file else []
            names.append(name)
            captions.append(["\n".join(lines)] if purpose == "predictions" else lines)
            places.append(str(file or paths[name]))
    splits = [SPLIT_NAMES.get(name.partition("/")[0].lower()) if "/" in name else None for name in names]
    table = Table(
        str(folder),
        {"image": names, "caption": captions},
        places.__getitem__,
        named=False,
        splits=splits if any(splits) else None,
    )
    return table if any(captions) else table.only([]), bool(images)


def _only(paths: list[Path], folder: Path) -> Path:
    if len(paths) > 1:
        raise DataError(f"{folder} holds {listed([path.name for path in paths])}. Name the one file to read.")
    return paths[0]
