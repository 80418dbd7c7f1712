"""Prints captions to standard output as they come: as lines of text, or as one JSON list."""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from textwrap import indent
from typing import Any

from capcritic.common.console import escape_control_characters, say
from capcritic.services.captioning.results import PhotoCaption

# Matches names such as COCO_val2014_000000391895.jpg and 000000391895.jpg. The group is the image's id.
COCO_FILE_NAME = re.compile(r"(?:COCO_(?:train|val|test)\d{4}_)?(0[0-9]{11})(?:\.\w+){1,2}", re.IGNORECASE)


class PrintedLines:
    """A line for each photo, with tabs between its path, its caption and any score."""

    def remaining(self, paths: list[str]) -> list[str]:
        return paths

    def write(self, captions: Sequence[PhotoCaption]) -> None:
        for caption in captions:
            name = caption.path if caption.path.isprintable() else repr(caption.path)
            # A long description may have paragraphs, which must not break the line.
            cells = [name, escape_control_characters(" ".join(caption.text.split()))]
            if caption.score is not None:
                cells.append(f"{caption.score:.4f}")
            print(*cells, sep="\t", flush=True)
            if caption.cut_off:
                say(f"{name}: the caption was cut off at the length limit.")


class PrintedJson:
    """The items of a list in COCO's results format."""

    def __init__(self) -> None:
        self.has_items = False

    def remaining(self, paths: list[str]) -> list[str]:
        return paths

    def write(self, captions: Sequence[PhotoCaption]) -> None:
        for caption in captions:
            record: dict[str, Any] = {"image_id": _image_id(caption.path), "image": caption.path}
            record |= caption.as_columns()
            sys.stdout.write(",\n" if self.has_items else "[\n")
            sys.stdout.write(indent(json.dumps(record, indent=1), " "))
            self.has_items = True
        sys.stdout.flush()


@contextmanager
def printed_json() -> Iterator[PrintedJson]:
    """Yields the output, and then closes its list. After an error it stays open, so no reader takes it as whole."""
    output = PrintedJson()
    yield output
    print("\n]" if output.has_items else "[]")


def _image_id(path: str) -> int | str:
    """Returns the numeric id of a COCO photo, which COCO's server and pycocotools require, or else the file's name."""
    name = Path(path).name
    match = COCO_FILE_NAME.fullmatch(name)
    return int(match[1]) if match else name
