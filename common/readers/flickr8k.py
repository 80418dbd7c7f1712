"""Flickr token files, of `name.jpg#n<TAB>caption` lines, and Flickr8k's three split lists."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from capcritic.common.console import say
from capcritic.common.dataset import Split
from capcritic.common.errors import DataError
from capcritic.common.readers.lines import Lines, read_text
from capcritic.common.readers.listing import entries_of
from capcritic.common.readers.options import Reading
from capcritic.common.readers.rows import Purpose, mentions_an_image
from capcritic.common.readers.table import Table

TOKEN_FILE = "Flickr8k.token.txt"
_SPLIT_FILES: dict[Split, str] = {
    "train": "Flickr_8k.trainImages.txt",
    "val": "Flickr_8k.devImages.txt",
    "test": "Flickr_8k.testImages.txt",
}

_NAME = r'"?(?P<name>[^\t,;|"#]+\.(?:jpe?g|png)(?:\.\d+)?)'
_CAPTION_LINE = re.compile(
    _NAME + r'(?:#(?P<language>[a-z]{2,8}))?#\d+"?(?:$|[\s,;|]+(?P<caption>[^\t]*))', re.IGNORECASE
)
_SPLIT_LINE = re.compile(_NAME + r'"?[\s,;|]*', re.IGNORECASE)
_quoted_cell = re.compile(r'"(?! )((?:[^"]|"")*+)"[,;|]*|"("".*)"[,;|]*').fullmatch


def is_token_file(lines: Lines) -> bool:
    return any(_CAPTION_LINE.match(line) for _, line in lines.filled(100))


def read_token_file(lines: Lines, path: Path, purpose: Purpose, reading: Reading) -> Table:
    numbers: list[int] = []
    names: list[str] = []
    captions: list[str | list[str]] = []
    languages: list[str | None] = []
    spellings: dict[str, str] = {}
    for at, line in _matching_lines(lines, _CAPTION_LINE, "name.jpg#0<TAB>caption"):
        caption = line["caption"] or ""
        # A spreadsheet's quotes. Training leaves them to the tokenizer, because stored digests of the data hold them.
        if purpose != "training" and (quoted := _quoted_cell(caption)):
            caption = (quoted[1] or quoted[2] or "").replace('""', '"')
        numbers.append(at)
        names.append(spellings.setdefault(line["name"].lower(), line["name"]))
        captions.append(caption)
        languages.append(line["language"])  # Flickr8k-CN's names are such as `name.jpg#enc#0`.

    has_lists = purpose != "predictions" and path.name.lower().startswith("flickr8k")
    listed = _read_split_lists(path.parent, reading) if has_lists else {}
    uncaptioned = [entry for name, entry in listed.items() if name not in spellings]
    names += [entry.name for entry in uncaptioned]
    captions += [[] for _ in uncaptioned]
    splits = [listed[name.lower()].split if name.lower() in listed else None for name in names] if listed else None

    def place(row: int) -> str:
        return lines.place(numbers[row]) if row < len(numbers) else uncaptioned[row - len(numbers)].place

    columns: dict[str, Sequence[Any]] = {"image": names, "caption": captions}
    if any(languages):
        columns["language"] = [*languages, *[None] * len(uncaptioned)]
    return Table(lines.source, columns, place, named=False, splits=splits)


class _Listed(NamedTuple):
    name: str
    split: Split
    place: str


def _read_split_lists(folder: Path, reading: Reading) -> dict[str, _Listed]:
    entries = entries_of(folder)
    missing = [name for name in _SPLIT_FILES.values() if name.lower() not in entries]
    if len(missing) == len(_SPLIT_FILES):
        return {}
    if missing:
        raise DataError(f"{folder} lacks {' and '.join(missing)}. Give all three split lists, or none.")
    listed: dict[str, _Listed] = {}
    for split, name in _SPLIT_FILES.items():
        path = entries[name.lower()]
        lines = Lines.of(read_text(path, reading), path)
        for at, line in _matching_lines(lines, _SPLIT_LINE, "name.jpg"):
            earlier = listed.setdefault(line["name"].lower(), _Listed(line["name"], split, lines.place(at))).split
            if earlier != split:
                raise DataError(f"{lines.place(at)}: {line['name']} is in {_SPLIT_FILES[earlier]} too.")
    return listed


def _matching_lines(lines: Lines, pattern: re.Pattern[str], form: str) -> Iterator[tuple[int, re.Match[str]]]:
    """Lines above the first match that name no image are a title or header."""
    titles: list[int] = []
    started = False
    for at, line in lines.filled():
        if row := pattern.fullmatch(line):
            if titles and not started:
                say(f"{lines.source}: skipped {len(titles)} title or header line(s).")
            started = True
            yield at, row
        elif started or mentions_an_image(line):
            raise DataError(f"{lines.place(at)}: expected '{form}' and no other column, found {line[:200]!r}.")
        else:
            titles.append(at)
    if titles and not started:
        raise DataError(f"{lines.place(titles[0])}: expected '{form}', and no line has that form.")
