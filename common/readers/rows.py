"""What every format is read into."""

import re
from dataclasses import dataclass
from typing import Literal

from capcritic.common.dataset import Split
from capcritic.common.errors import DataError
from capcritic.common.readers.lines import MAX_CAPTION_CHARACTERS, MAX_CAPTIONS_PER_IMAGE

ImageId = str | int
Purpose = Literal["training", "references", "predictions"]

SPLIT_NAMES: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
IMAGE_SUFFIX = r"\.(?i:jpe?g|jfif|png|webp|avif|bmp|gif|tiff?|ppm)"
mentions_an_image = re.compile(rf"{IMAGE_SUFFIX}\b").search
_whole_number = re.compile(r"(0|-?[1-9][0-9]{0,17})(?:\.0+)?").fullmatch


@dataclass(slots=True)
class Row:
    """What one line or record says about an image. It has an id, a path as it was written, or both."""

    place: str
    image_id: ImageId | None
    image: str | None
    captions: list[str]
    split: Split | None = None

    def __post_init__(self) -> None:
        captions, self.captions = self.captions, []
        self.add(captions, self.place)

    def add(self, captions: list[str], place: str) -> None:
        for caption in captions:
            if len(caption) > MAX_CAPTION_CHARACTERS:
                limit = f"{MAX_CAPTION_CHARACTERS:,} characters"
                raise DataError(f"{place}: a caption is longer than the limit of {limit}.")
            self.captions.append(caption.strip())
        if len(self.captions) > MAX_CAPTIONS_PER_IMAGE:
            raise DataError(f"{place}: the image has more than the limit of {MAX_CAPTIONS_PER_IMAGE:,} captions.")

    @property
    def label(self) -> ImageId:
        """What the user calls the image."""
        return self.image or "" if self.image_id is None else self.image_id


def id_from_text(text: str) -> ImageId:
    """For formats that have only text. A spreadsheet or pandas may have saved 42 as 42.0."""
    number = _whole_number(text.strip())
    return int(number[1]) if number else text.strip()
