"""Writes an audit's table, its page, and the copy of the data set that has only the sound captions."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from capcritic.common.dataset import Example
from capcritic.common.errors import SettingError, StorageError
from capcritic.common.files import require_replaceable, write_atomically
from capcritic.services.audit.entries import Entry, Problem
from capcritic.services.report.exhibits import Segments, split_at_spans, thumbnail
from capcritic.services.report.rendering import check_page_path, write_page
from capcritic.services.report.spreadsheet import format_delimited, photo_cell

TABLE_FILE = "captions.csv"
PAGE_FILE = "worst.html"
_CAPTIONS_ON_THE_PAGE = 60
_COLUMNS = ["rank", "image", "caption", "problems", "score", "support", "weakest_claim"]
_HEADER = format_delimited([_COLUMNS], ",").encode()


class _Card(NamedTuple):
    """One caption on the page."""

    entry: Entry
    jpeg: str | None
    segments: Segments


def check_paths(data: Path, out: Path, keep: Path | None) -> None:
    """Raises an error if the audit would replace a file that it did not write, or add one to the data set's folder."""
    for path in filter(None, [out, keep]):
        if data.is_dir() and path.resolve().is_relative_to(data.resolve()):
            raise SettingError(f"{path} is inside {data}, where it would be read as captions. Give a path outside it.")
    if (out / TABLE_FILE).resolve() == data.resolve():
        raise SettingError(f"The audit's table would replace {data}. Give another --out.")
    require_replaceable(out / TABLE_FILE, signature=b"^" + _HEADER)
    check_page_path(out / PAGE_FILE, "--out")

    if keep and keep.suffix.lower() != ".jsonl":
        raise SettingError(f"--keep takes a file name that ends in .jsonl, not {keep}.")
    if keep and keep.exists():
        raise StorageError(f"{keep} exists. Move it, or give another name as --keep.")


def count_problems(entries: Sequence[Entry]) -> dict[Problem, int]:
    """Returns the number of captions with each problem that any has, gravest first."""
    counts: Counter[Problem] = Counter()
    for entry in entries:
        counts.update(entry.problems)
    return {problem: counts[problem] for problem in Problem if counts[problem]}


def write_table(out: Path, worst_first: Sequence[Entry]) -> None:
    rows: list[list[object]] = []
    for rank, entry in enumerate(worst_first, start=1):
        start, end, _ = entry.weakest_claim or (0, 0, 0)
        image = photo_cell(entry.example.path, out)
        problems = "; ".join(entry.problems)
        rows.append([rank, image, entry.caption, problems, entry.score, entry.support, entry.caption[start:end]])
    write_atomically(out / TABLE_FILE, _HEADER + format_delimited(rows, ",").encode(errors="backslashreplace"))


def write_worst_page(out: Path, data_name: str, worst_first: Sequence[Entry], reward_names: Sequence[str]) -> None:
    cards = []
    for entry in worst_first[:_CAPTIONS_ON_THE_PAGE]:
        segments = split_at_spans(entry.caption, [(start, end) for start, end, _ in entry.false_claims])
        cards.append(_Card(entry, thumbnail(entry.example.path), segments))

    write_page(
        out / PAGE_FILE,
        "audit.html",
        data_name=data_name,
        caption_count=len(worst_first),
        sound_count=sum(not entry.problems for entry in worst_first),
        problem_counts=count_problems(worst_first),
        reward_names=reward_names,
        cards=cards,
    )


def write_kept(keep: Path, entries: Sequence[Entry]) -> None:
    """Writes a line for each photo that has a caption without problems, in the order of the data."""
    captions_by_example: dict[Example, list[str]] = {}
    for entry in entries:
        if not entry.problems:
            captions_by_example.setdefault(entry.example, []).append(entry.caption)

    lines = []
    for example, captions in captions_by_example.items():
        row: dict[str, Any] = {"image_id": example.image_id, "image": photo_cell(example.path, keep.parent)}
        row["captions"] = captions
        if example.split:
            row["split"] = example.split
        lines.append(json.dumps(row, ensure_ascii=False) + "\n")
    write_atomically(keep, "".join(lines).encode(errors="backslashreplace"))
