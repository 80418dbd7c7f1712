"""An image with its captions, which is what reading ends in, and the names of files and splits."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from capcritic.common.dataset import Split
from capcritic.common.matching import IMAGE_SUFFIX, MEDIA_SUFFIX

ImageId = str | int
Purpose = Literal["training", "references", "predictions"]

SPLIT_NAMES: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
mentions_an_image = re.compile(rf"{IMAGE_SUFFIX}\b").search
_ends_as_a_file = re.compile(rf"{MEDIA_SUFFIX}[.#\d]*\Z").search
_whole_number = re.compile(r"(0|-?[1-9][0-9]{0,17})(?:\.0+)?").fullmatch


@dataclass(frozen=True, slots=True)
class Embedded:
    """A photo whose bytes are in the table itself. They stay in its file until training needs them."""

    digest: str
    name: str | None
    file: Path | None
    column: str


@dataclass(slots=True)
class Row:
    place: str
    image_id: ImageId | None
    image: str | None
    """The photo's path, as it was written."""
    captions: list[str]
    split: str | None = None
    embedded: Embedded | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The image's values of `Reading.kept_columns`, as plain JSON values."""

    @property
    def label(self) -> ImageId:
        """What the user calls the image."""
        return self.image or "" if self.image_id is None else self.image_id


def is_a_file_name(text: str) -> bool:
    return bool(_ends_as_a_file(text.rstrip()[-24:])) or (text.startswith(("http://", "https://")) and " " not in text)


def id_from_text(text: str) -> ImageId:
    """For formats that have only text. A spreadsheet or pandas may have saved 42 as 42.0."""
    number = _whole_number(text.strip())
    return int(number[1]) if number else text.strip()


def split_named(name: str) -> str:
    """A split may have any name. The usual ones have one spelling each."""
    return SPLIT_NAMES.get(name.strip().lower(), name.strip().lower())


def kind_of_split(name: str) -> Split | None:
    """What a name such as `train2017` or `val_unseen` is for, if it says so."""
    kinds = {SPLIT_NAMES[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_NAMES}
    return kinds.pop() if len(kinds) == 1 else None
