"""The lines of a caption file, and the limits that every format shares."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from capcritic.common.errors import DataError

MAX_LINE_CHARACTERS = 1_000_000
MAX_CAPTION_CHARACTERS = 20_000
MAX_CAPTIONS_PER_IMAGE = 1_000


def numbered_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield ("file, line n", stripped text) for each line that holds more than separators."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS + 1), ""), start=1):
                place = f"{path}, line {number}"
                if len(line) > MAX_LINE_CHARACTERS:
                    raise DataError(f"{place}: longer than the limit of {MAX_LINE_CHARACTERS:,} characters.")
                if line.strip().strip(',;|"\t '):
                    yield place, line.strip()
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.") from error
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error


def add_caption(captions: list[str], caption: str, place: str) -> None:
    if len(caption) > MAX_CAPTION_CHARACTERS:
        raise DataError(f"{place}: a caption is longer than the limit of {MAX_CAPTION_CHARACTERS:,} characters.")
    if len(captions) == MAX_CAPTIONS_PER_IMAGE:
        raise DataError(f"{place}: the image has more than the limit of {MAX_CAPTIONS_PER_IMAGE:,} captions.")
    captions.append(caption.strip())
