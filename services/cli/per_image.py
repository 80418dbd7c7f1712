"""Writes the file of `evaluate --per-image`, which has each image's unscaled scores."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from capcritic.common.errors import SettingError
from capcritic.common.files import require_replaceable, write_atomically
from capcritic.common.readers.folders import find_caption_files
from capcritic.reward_server.rewards.registry import BUILT_IN
from capcritic.reward_server.rewards.traits import reward_title
from capcritic.services.report.spreadsheet import format_delimited

SUFFIXES = (".csv", ".tsv", ".json", ".jsonl")


def check_per_image_path(path: Path, inputs: Sequence[Path]) -> None:
    """Raises an error if `path` has an unknown suffix, is one of the inputs, or is a file of the user's own."""
    if path.suffix.lower() not in SUFFIXES:
        raise SettingError(f"--per-image {path}: the name must end in {', '.join(SUFFIXES)}.")

    if path.exists():
        for input_path in inputs:
            files = find_caption_files(input_path) if input_path.is_dir() else [input_path]
            if any(file.exists() and path.samefile(file) for file in files):
                raise SettingError(f"--per-image {path} would overwrite an input. Give another name.")

    require_replaceable(path, _per_image_file_pattern())


def write_per_image(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    """Writes one record for each image, in the format that the path's suffix names."""
    suffix = path.suffix.lower()
    if suffix == ".json":
        content = json.dumps(rows, indent=1).encode() + b"\n"
    elif suffix == ".jsonl":
        content = "".join(f"{json.dumps(row)}\n" for row in rows).encode()
    else:
        header = list(rows[0])
        values = [row.values() for row in rows]
        table = format_delimited([header, *values], delimiter="," if suffix == ".csv" else "\t")
        content = table.encode("utf-8-sig", "replace")  # Excel needs the byte order mark to read it as UTF-8.
    write_atomically(path, content)


def _per_image_file_pattern() -> bytes:
    """Returns a regular expression that matches the start of a file from `write_per_image`.

    Such a file begins with an id, a caption and a metric, either as a header row or as the first JSON record.
    """
    header_row = rb'\xef\xbb\xbf"image_id"[,\t]"caption"[,\t]'
    json_record = rb'(?:\[\n )?\{\s*"image_id": [^\n]*?,\s+"caption": "(?:[^"\\]|\\.)*+",\s+'
    built_in_metric = "|".join(reward_title(reward, name) for name, reward in BUILT_IN.items()).encode()
    user_metric = rb"[\w.]+:\w+"
    return rb'(?s)\A(?:%b|%b)"(?:%b|%b)"' % (header_row, json_record, built_in_metric, user_metric)
