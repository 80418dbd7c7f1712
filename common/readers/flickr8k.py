"""Flickr8k: a token file of `name.jpg#n<TAB>caption`, three split lists and a folder of photos."""

import re
from collections.abc import Iterator
from pathlib import Path

from capcritic.common.console import say
from capcritic.common.dataset import Example, Split
from capcritic.common.errors import DataError
from capcritic.common.readers.lines import add_caption, numbered_lines

TOKEN_FILE = "Flickr8k.token.txt"
_SPLIT_FILES: dict[Split, str] = {
    "train": "Flickr_8k.trainImages.txt",
    "val": "Flickr_8k.devImages.txt",
    "test": "Flickr_8k.testImages.txt",
}
_TEXT_FOLDER = "Flickr8k_text"
_IMAGE_FOLDERS = ("images", "Flicker8k_Dataset", "Flickr8k_Dataset")  # The official archive has the misspelt one.

_NAME = r'"?(?P<name>[^\t,;|"#]+\.(?:jpe?g|png)(?:\.\d+)?)'
_CAPTION_LINE = re.compile(_NAME + r'#\d+"?(?:$|[\s,;|]+(?P<caption>[^\t]*))', re.IGNORECASE)
_SPLIT_LINE = re.compile(_NAME + r'"?[\s,;|]*', re.IGNORECASE)
_mentions_an_image = re.compile(r"\.(?:jpe?g|png)\b", re.IGNORECASE).search


def find_token_file(root: Path) -> Path | None:
    return _entries(_entries(root).get(_TEXT_FOLDER.lower(), root)).get(TOKEN_FILE.lower())


def read_flickr8k(token_file: Path, root: Path) -> list[Example]:
    beside = _entries(root)
    folder = next((beside[name.lower()] for name in _IMAGE_FOLDERS if name.lower() in beside), None)
    if folder is None:
        raise DataError(f"{root} has no folder of photos. Expected one named {' or '.join(_IMAGE_FOLDERS)}.")

    captions: dict[str, list[str]] = {}
    for place, row in _rows(token_file, _CAPTION_LINE, "name.jpg#0<TAB>caption"):
        add_caption(captions.setdefault(row["name"].lower(), []), row["caption"] or "", place)
    splits = _read_splits(token_file.parent)

    photos = _entries(folder)
    paths = {name: photos.get(name, folder / name) for name in captions | splits}
    return [Example(path.name, path, tuple(captions.get(name, ())), splits.get(name)) for name, path in paths.items()]


def _read_splits(folder: Path) -> dict[str, Split]:
    entries = _entries(folder)
    missing = [name for name in _SPLIT_FILES.values() if name.lower() not in entries]
    if len(missing) == len(_SPLIT_FILES):
        return {}
    if missing:
        raise DataError(f"{folder} lacks {' and '.join(missing)}. Give all three split lists, or none.")
    splits: dict[str, Split] = {}
    for split, name in _SPLIT_FILES.items():
        for place, row in _rows(entries[name.lower()], _SPLIT_LINE, "name.jpg"):
            earlier = splits.setdefault(row["name"].lower(), split)
            if earlier != split:
                raise DataError(f"{place}: {row['name']} is in {_SPLIT_FILES[earlier]} too.")
    return splits


def _rows(path: Path, pattern: re.Pattern[str], form: str) -> Iterator[tuple[str, re.Match[str]]]:
    """The lines that match. Those above the first that name no image are a title or header."""
    titles: list[str] = []
    started = False
    for place, line in numbered_lines(path):
        if row := pattern.fullmatch(line):
            if titles and not started:
                say(f"{path}: skipped {len(titles)} title or header line(s).")
            started = True
            yield place, row
        elif started or _mentions_an_image(line):
            raise DataError(f"{place}: expected '{form}' and no other column, found {line[:200]!r}.")
        else:
            titles.append(place)
    if titles and not started:
        raise DataError(f"{titles[0]}: expected '{form}', and no line has that form.")


def _entries(folder: Path) -> dict[str, Path]:
    """A folder's entries by lower-cased name, since copies of the data set differ in letter case."""
    try:
        return {entry.name.lower(): entry for entry in sorted(folder.iterdir())}
    except OSError as error:
        raise DataError(f"Cannot read {folder}: {error.strerror}.") from error
