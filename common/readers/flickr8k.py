"""Flickr token files, of `name.jpg#n<TAB>caption` lines, and Flickr8k's three split lists."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from capcritic.common.console import say
from capcritic.common.dataset import Split
from capcritic.common.errors import DataError
from capcritic.common.readers.lines import numbered_lines, read_text
from capcritic.common.readers.listing import entries_of
from capcritic.common.readers.rows import Purpose, Row, mentions_an_image

TOKEN_FILE = "Flickr8k.token.txt"
_SPLIT_FILES: dict[Split, str] = {
    "train": "Flickr_8k.trainImages.txt",
    "val": "Flickr_8k.devImages.txt",
    "test": "Flickr_8k.testImages.txt",
}

_NAME = r'"?(?P<name>[^\t,;|"#]+\.(?:jpe?g|png)(?:\.\d+)?)'
_CAPTION_LINE = re.compile(_NAME + r'#\d+"?(?:$|[\s,;|]+(?P<caption>[^\t]*))', re.IGNORECASE)
_SPLIT_LINE = re.compile(_NAME + r'"?[\s,;|]*', re.IGNORECASE)
_quoted_cell = re.compile(r'"(?! )((?:[^"]|"")*+)"[,;|]*|"("".*)"[,;|]*').fullmatch


def is_token_file(text: str, path: Path) -> bool:
    return any(_CAPTION_LINE.match(line) for _, line in islice(numbered_lines(text, path), 100))


def read_token_file(text: str, path: Path, purpose: Purpose) -> list[Row]:
    rows = []
    spellings: dict[str, str] = {}
    for place, line in _matching_lines(text, path, _CAPTION_LINE, "name.jpg#0<TAB>caption"):
        caption = line["caption"] or ""
        # A spreadsheet's quotes. Training leaves them to the tokenizer, because stored digests of the data hold them.
        if purpose != "training" and (quoted := _quoted_cell(caption)):
            caption = (quoted[1] or quoted[2] or "").replace('""', '"')
        rows.append(Row(place, None, spellings.setdefault(line["name"].lower(), line["name"]), [caption]))
    if purpose == "predictions" or not path.name.lower().startswith("flickr8k"):
        return rows

    listed = _read_split_lists(path.parent)
    for row in rows:
        entry = listed.get(str(row.image).lower())
        row.split = entry.split if entry else None
    return rows + [entry for name, entry in listed.items() if name not in spellings]


def _read_split_lists(folder: Path) -> dict[str, Row]:
    entries = entries_of(folder)
    missing = [name for name in _SPLIT_FILES.values() if name.lower() not in entries]
    if len(missing) == len(_SPLIT_FILES):
        return {}
    if missing:
        raise DataError(f"{folder} lacks {' and '.join(missing)}. Give all three split lists, or none.")
    listed: dict[str, Row] = {}
    for split, name in _SPLIT_FILES.items():
        path = entries[name.lower()]
        for place, line in _matching_lines(read_text(path), path, _SPLIT_LINE, "name.jpg"):
            earlier = listed.setdefault(line["name"].lower(), Row(place, None, line["name"], [], split)).split
            if earlier and earlier != split:
                raise DataError(f"{place}: {line['name']} is in {_SPLIT_FILES[earlier]} too.")
    return listed


def _matching_lines(text: str, path: Path, pattern: re.Pattern[str], form: str) -> Iterator[tuple[str, re.Match[str]]]:
    """Lines above the first match that name no image are a title or header."""
    titles: list[str] = []
    started = False
    for place, line in numbered_lines(text, path):
        if row := pattern.fullmatch(line):
            if titles and not started:
                say(f"{path}: skipped {len(titles)} title or header line(s).")
            started = True
            yield place, row
        elif started or mentions_an_image(line):
            raise DataError(f"{place}: expected '{form}' and no other column, found {line[:200]!r}.")
        else:
            titles.append(place)
    if titles and not started:
        raise DataError(f"{titles[0]}: expected '{form}', and no line has that form.")
