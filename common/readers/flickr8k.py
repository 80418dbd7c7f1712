"""Reads Flickr token files, whose lines are `name.jpg#n<TAB>caption`, and Flickr8k's three split lists."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from capcritic.common.console import say
from capcritic.common.dataset import Split
from capcritic.common.errors import DataError
from capcritic.common.readers.lines import Lines, read_text
from capcritic.common.readers.listing import list_entries
from capcritic.common.readers.options import ReadOptions
from capcritic.common.readers.rows import Purpose, has_image_suffix
from capcritic.common.readers.table import Columns, Table

TOKEN_FILE = "Flickr8k.token.txt"
_SPLIT_FILES: dict[Split, str] = {
    "train": "Flickr_8k.trainImages.txt",
    "val": "Flickr_8k.devImages.txt",
    "test": "Flickr_8k.testImages.txt",
}

_PHOTO_NAME = r'"?(?P<name>[^\t,;|"#]+\.(?:jpe?g|png)(?:\.\d+)?)'
# Flickr8k-CN puts a language between the name and the number, as in `name.jpg#enc#0`.
_CAPTION_LINE = re.compile(
    _PHOTO_NAME + r'(?:#(?P<language>[a-z]{2,8}))?#\d+"?(?:$|[\s,;|]+(?P<caption>[^\t]*))', re.IGNORECASE
)
_SPLIT_LINE = re.compile(_PHOTO_NAME + r'"?[\s,;|]*', re.IGNORECASE)
_match_quoted_cell = re.compile(r'"(?! )((?:[^"]|"")*+)"[,;|]*|"("".*)"[,;|]*').fullmatch


class _SplitEntry(NamedTuple):
    """One line of a split list."""

    name: str
    split: Split
    place: str


def is_token_file(lines: Lines) -> bool:
    """Returns whether any of the first lines has the form of a token file."""
    return any(_CAPTION_LINE.match(line) for _, line in lines.non_blank(100))


def read_token_file(lines: Lines, path: Path, purpose: Purpose, reading: ReadOptions) -> Table:
    """Returns a record for each caption, followed by a record for each photo that only a split list names."""
    line_indices: list[int] = []
    names: list[str] = []
    captions: list[str | list[str]] = []
    languages: list[str | None] = []
    first_spellings: dict[str, str] = {}
    for index, match in _match_lines(lines, _CAPTION_LINE, "name.jpg#0<TAB>caption"):
        caption = match["caption"] or ""
        # Training leaves a spreadsheet's quotes to the tokenizer, because stored digests of the data include them.
        if purpose != "training":
            quoted = _match_quoted_cell(caption)
            if quoted:
                caption = (quoted[1] or quoted[2] or "").replace('""', '"')
        line_indices.append(index)
        names.append(first_spellings.setdefault(match["name"].lower(), match["name"]))
        captions.append(caption)
        languages.append(match["language"])

    split_entries: dict[str, _SplitEntry] = {}
    if purpose != "predictions" and path.name.lower().startswith("flickr8k"):
        split_entries = _read_split_lists(path.parent, reading)
    uncaptioned = [entry for name, entry in split_entries.items() if name not in first_spellings]
    for entry in uncaptioned:
        names.append(entry.name)
        captions.append([])
        languages.append(None)

    splits = None
    if split_entries:
        split_by_name = {name: entry.split for name, entry in split_entries.items()}
        splits = [split_by_name.get(name.lower()) for name in names]

    def place(row: int) -> str:
        if row < len(line_indices):
            return lines.place(line_indices[row])
        return uncaptioned[row - len(line_indices)].place

    columns: Columns = {"image": names, "caption": captions}
    if any(languages):
        columns["language"] = languages
    return Table(lines.source, columns, place, has_column_names=False, splits=splits)


def _read_split_lists(folder: Path, reading: ReadOptions) -> dict[str, _SplitEntry]:
    """Returns the entries of the three split lists by photo name in lower case, or nothing if there are no lists."""
    files = list_entries(folder)
    missing_files = [name for name in _SPLIT_FILES.values() if name.lower() not in files]
    if len(missing_files) == len(_SPLIT_FILES):
        return {}
    if missing_files:
        raise DataError(f"{folder} lacks {' and '.join(missing_files)}. Give all three split lists, or none.")

    entries: dict[str, _SplitEntry] = {}
    for split, file_name in _SPLIT_FILES.items():
        path = files[file_name.lower()]
        lines = Lines.from_text(read_text(path, reading), path)
        for index, match in _match_lines(lines, _SPLIT_LINE, "name.jpg"):
            entry = _SplitEntry(match["name"], split, lines.place(index))
            first_entry = entries.setdefault(entry.name.lower(), entry)
            if first_entry.split != split:
                raise DataError(f"{entry.place}: {entry.name} is in {_SPLIT_FILES[first_entry.split]} too.")
    return entries


def _match_lines(lines: Lines, pattern: re.Pattern[str], expected_form: str) -> Iterator[tuple[int, re.Match[str]]]:
    """Yields the index and the match of each line. Raises `DataError` for a line that does not match.

    Lines above the first match that name no image are skipped as a title or a header.
    """
    title_indices: list[int] = []
    has_matched = False
    for index, line in lines.non_blank():
        match = pattern.fullmatch(line)
        if match:
            if title_indices and not has_matched:
                say(f"{lines.source}: skipped {len(title_indices)} title or header line(s).")
            has_matched = True
            yield index, match
        elif has_matched or has_image_suffix(line):
            place = lines.place(index)
            raise DataError(f"{place}: expected '{expected_form}' and no other column, found {line[:200]!r}.")
        else:
            title_indices.append(index)

    if title_indices and not has_matched:
        raise DataError(f"{lines.place(title_indices[0])}: expected '{expected_form}', and no line has that form.")
