"""The file of scores per image."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from capcritic.common.errors import SettingError
from capcritic.common.files import require_replaceable, write_atomically
from capcritic.common.readers.folders import caption_files_in
from capcritic.reward_server.rewards.registry import BUILT_IN

_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl")
# An id, a caption and then a metric, as a table's header or as JSON's first record.
_WRITTEN_HERE = (
    rb'(?s)\A(?:\xef\xbb\xbf"image_id"[,\t]"caption"[,\t]'
    rb'|(?:\[\n )?\{\s*"image_id": [^\n]*?,\s+"caption": "(?:[^"\\]|\\.)*+",\s+)'
    rb'"(?:%b|[\w.]+:\w+)"' % "|".join(reward.title or name for name, reward in BUILT_IN.items()).encode()
)
# What a spreadsheet would take for a formula, a number, a date or a truth value.
_is_not_read_as_text = re.compile(
    r"[\s\x00-\x1f]*[=+\-@\uff1d\uff0b\uff0d\uff20].*|[\t\r].*|[\W\d]+(?:e[-+]?\d+|[ap]m)?|true|false"
    r"|[\W\d]*(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*(?<![a-z]{10})[\W\d]*\d",
    re.IGNORECASE | re.DOTALL,
).fullmatch


def require_writable(path: Path, inputs: Iterable[Path | None]) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise SettingError(f"--per-image {path}: the name must end in {', '.join(_SUFFIXES)}.")
    for given in filter(None, inputs) if path.exists() else ():
        files = caption_files_in(given) if given.is_dir() else [given]
        if any(file.exists() and path.samefile(file) for file in files):
            raise SettingError(f"--per-image {path} would overwrite an input. Give another name.")
    require_replaceable(path, _WRITTEN_HERE)


def write_per_image(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    suffix = path.suffix.lower()
    if suffix == ".json":
        content = json.dumps(rows, indent=1).encode() + b"\n"
    elif suffix == ".jsonl":
        content = "".join(f"{json.dumps(row)}\n" for row in rows).encode()
    else:
        table = io.StringIO()
        writer = csv.writer(table, delimiter="," if suffix == ".csv" else "\t", quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows([list(rows[0]), *([*map(_as_cell, row.values())] for row in rows)])
        content = table.getvalue().encode("utf-8-sig", "replace")  # Excel needs the mark to read it as UTF-8.
    write_atomically(path, content)


def _as_cell(value: object) -> object:
    if isinstance(value, str) and re.fullmatch("0|[1-9][0-9]{0,10}", value):  # Shown as it is written.
        return value
    return f"'{value}" if value and isinstance(value, str) and _is_not_read_as_text(value) else value
