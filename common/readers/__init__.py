"""The one reader of caption files and folders, for training and for scoring. docs/data.md lists the formats."""

from pathlib import Path, PurePosixPath
from typing import NamedTuple

from capcritic.common.dataset import Example
from capcritic.common.errors import DataError
from capcritic.common.readers.flickr8k import TOKEN_FILE, is_token_file, read_token_file
from capcritic.common.readers.folders import caption_files_in, read_text_files
from capcritic.common.readers.json_text import JSON_SUFFIXES, looks_like_json, read_json
from capcritic.common.readers.lines import read_text
from capcritic.common.readers.locating import locate_photos
from capcritic.common.readers.merging import ids_of, merge_rows, require_splits_on_all_or_none
from capcritic.common.readers.rows import Purpose, Row
from capcritic.common.readers.table import find_header, guess_layout, read_table

_FOLDERS = (
    f"A folder needs {TOKEN_FILE}, metadata.jsonl, metadata.csv, COCO's annotations, or a .txt beside each image. "
    "For another layout, name the caption file itself."
)


class _Part(NamedTuple):
    """The rows of one file, whose paths start at `root`."""

    rows: list[Row]
    source: Path
    root: Path


def read_predictions(path: Path) -> list[Row]:
    """A row for each record, so that an image that is given twice shows."""
    return [row for part in _read(path, "predictions") for row in part.rows]


def read_references(path: Path) -> list[Row]:
    """A row for each image, with its id."""
    return with_ids([row for part in _read(path, "references") for row in merge_rows(part.rows, "")])


def read_examples(path: Path, images: Path | None = None) -> list[Example]:
    """For training. `images` is the folder of the photos, if they are not where the captions say."""
    rows: list[Row] = []
    paths: list[Path] = []
    for part in _read(path, "training"):
        merged = merge_rows(part.rows, str(part.root.absolute()))
        rows += merged
        paths += locate_photos(merged, part.source, part.root, images)
    ids = ids_of(rows, [photo.name for photo in paths])
    found = zip(ids, paths, rows, strict=True)
    return [Example(image_id, photo, tuple(row.captions), row.split) for image_id, photo, row in found]


def with_ids(images: list[Row]) -> list[Row]:
    names = [PurePosixPath(row.image or "").name if row.image_id is None else "" for row in images]
    for row, image_id in zip(images, ids_of(images, names), strict=True):
        row.image_id = image_id
    return images


def _read(path: Path, purpose: Purpose) -> list[_Part]:
    if not path.exists():
        raise DataError(f"{path} does not exist.")
    parts = _read_folder(path, purpose) if path.is_dir() else [_Part(_read_file(path, purpose), path, path.parent)]
    if not any(part.rows for part in parts):
        raise DataError(f"{path} holds no captions. {_FOLDERS if path.is_dir() else ''}".strip())
    return parts


def _read_folder(folder: Path, purpose: Purpose) -> list[_Part]:
    parts = []
    for file, split in caption_files_in(folder).items():
        rows = _read_file(file, purpose)
        for row in rows:
            row.split = split or row.split
            if split and row.image and file.stem.lower() == "metadata":  # Its paths start in its own subfolder.
                row.image = str(PurePosixPath(file.parent.name, row.image))
        parts.append(_Part(rows, file, folder))
    return parts or [_Part(read_text_files(folder, purpose), folder, folder)]


def _read_file(path: Path, purpose: Purpose) -> list[Row]:
    text = read_text(path)
    if path.suffix.lower() in JSON_SUFFIXES or looks_like_json(text):
        rows = read_json(text, path, purpose)
    else:
        header = None if path.name.lower() == TOKEN_FILE.lower() else find_header(text, path, purpose)
        if header is None and (path.name.lower() == TOKEN_FILE.lower() or is_token_file(text, path)):
            return read_token_file(text, path, purpose)
        rows = read_table(text, path, header or guess_layout(text, path, purpose))
    require_splits_on_all_or_none([row for row in rows if row.captions])
    return rows
