"""Defines `Row`, which holds one image's captions once they are read, and parses ids, file names and split names."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from capcritic.common.dataset import Split
from capcritic.common.matching import IMAGE_SUFFIX, MEDIA_SUFFIX

ImageId = str | int
Purpose = Literal["training", "references", "predictions"]
"""What captions are being read for. It decides which columns are likely, and how strict the checks are."""

SPLIT_NAMES: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "restval": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "validate": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
}
has_image_suffix = re.compile(rf"{IMAGE_SUFFIX}\b").search
_ends_with_media_suffix = re.compile(rf"{MEDIA_SUFFIX}[.#\d]*\Z").search
_match_whole_number = re.compile(r"(0|-?[1-9][0-9]{0,17})(?:\.0+)?").fullmatch


@dataclass(frozen=True, slots=True)
class EmbeddedPhoto:
    """A photo whose bytes are stored inside a data file. The bytes stay there until training needs them."""

    digest: str
    """The SHA-256 of the photo's bytes."""
    name: str | None
    file: Path | None
    """The data file, or None if the photo came from a Python object."""
    column: str


@dataclass(slots=True)
class Row:
    """One image with all of its captions."""

    place: str
    """Where the image's first record is, for messages."""
    image_id: ImageId | None
    image: str | None
    """The photo's path, as it was written."""
    captions: list[str]
    split: str | None = None
    embedded: EmbeddedPhoto | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The image's values of `ReadOptions.kept_columns`, as plain JSON values."""

    @property
    def label(self) -> ImageId:
        """What the user calls the image: its id, or else its path."""
        if self.image_id is not None:
            return self.image_id
        return self.image or ""


def is_file_name(text: str) -> bool:
    """Returns whether the text is a URL, or the name of an image, video or audio file."""
    if _ends_with_media_suffix(text.rstrip()[-24:]):
        return True
    return text.startswith(("http://", "https://")) and " " not in text


def parse_id(text: str) -> ImageId:
    """Returns the id in a cell of a text format, as a number if it is one. pandas may have saved 42 as 42.0."""
    text = text.strip()
    number = _match_whole_number(text)
    return int(number[1]) if number else text


def normalize_split_name(name: str) -> str:
    """Returns a split's name in lower case, with synonyms such as `validation` and `dev` mapped to one spelling."""
    name = name.strip().lower()
    return SPLIT_NAMES.get(name, name)


def standard_split(name: str) -> Split | None:
    """Returns train, val or test for a name such as `train2017` or `val_unseen`, or None if the name does not say."""
    kinds = {SPLIT_NAMES[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_NAMES}
    return kinds.pop() if len(kinds) == 1 else None
