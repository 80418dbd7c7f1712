"""Which keys of a JSON record, or columns of a table, name the image and hold its captions."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache
from numbers import Integral
from typing import Any

from capcritic.common.dataset import Split
from capcritic.common.errors import DataError, listed, suggest
from capcritic.common.readers.rows import SPLIT_NAMES, ImageId, Purpose, Row

# In each list, the first name that is present is taken.
_IMAGE = (
    "image file_name filename image_name imagename image_path imagepath image_file image_filename img img_path "
    "file_path filepath file path photo"
).split()
_ID = ["image_id", "id"]
_MORE_IDS = ["image_id", "cocoid", "imageid", "img_id", "imgid", "id"]
_CAPTION = "captions caption comment sentences sentence raw text description".split()
_PREDICTION = (
    "prediction predictions pred predicted_caption generated_caption generated_text hypothesis candidate".split()
)
_REFERENCE = "references reference refs ground_truth".split()
_numbered_caption = re.compile(r"(?:caption|reference|ref|sentence|comment|text)_?\d+").fullmatch

_FORM = 'A record is like {"image": "a.jpg", "captions": ["a dog runs"]} or {"image_id": 42, "caption": "a dog runs"}.'


@dataclass(frozen=True)
class Fields:
    """Positions in `names`."""

    names: tuple[str, ...]
    image_id: int | None
    image: int | None
    folder: int | None
    captions: tuple[int, ...]
    split: int | None
    problem: str | None
    """Why no row can be made of these fields."""

    @property
    def identifying(self) -> int | None:
        return self.image_id if self.image is None else self.image

    def row(self, values: Sequence[Any], place: str) -> Row:
        if self.problem:
            raise DataError(f"{place}: {self.problem}")
        image_id = None if self.image_id is None else checked_id(values[self.image_id], place)
        image = None if self.image is None else self._path(values, self.image, place)
        if image is None and image_id in (None, ""):
            raise DataError(f"{place}: the image's id is empty.")
        if self.folder is not None and values[self.folder]:
            image = f"{self._path(values, self.folder, place)}/{image}"
        # Of numbered columns, an image with fewer captions leaves some empty.
        filled = [at for at in self.captions if values[at]] if len(self.captions) > 1 else self.captions
        captions = [text for at in filled for text in captions_in(values[at], place, self.names[at])]
        return Row(place, image_id, image, captions, None if self.split is None else _split(values[self.split], place))

    def _path(self, values: Sequence[Any], at: int, place: str) -> str:
        value = values[at]
        if not isinstance(value, str) or not value.strip() or "\0" in value:
            raise DataError(f"{place}: '{self.names[at]}': {value!r:.80} is not a file name.")
        return value.strip().replace("\\", "/")


@lru_cache
def find_fields(keys: tuple[object, ...], purpose: Purpose) -> Fields:
    names = tuple(str(key).strip().lower() for key in keys)

    def first(choices: Iterable[str]) -> int | None:
        return next((names.index(name) for name in choices if name in names), None)

    # Beside `image`, only the two documented keys are ids: a run's stored digest of its data depends on them.
    image, image_id, split = first(_IMAGE), first(_ID if "image" in names else _MORE_IDS), first(["split"])
    folder = first(["filepath"]) if image == first(["filename"]) and "sentences" in names else None  # Karpathy's.
    # In a file with both, `caption` is the ground truth, and scoring it as the prediction would look like success.
    caption = first([*_PREDICTION, *_CAPTION] if purpose == "predictions" else [*_CAPTION[:2], *_REFERENCE, *_CAPTION])
    captions = [at for at, name in enumerate(names) if _numbered_caption(name)]
    if caption is not None:
        captions = [at for at, name in enumerate(names) if name == names[caption]]
    others = [at for at, name in enumerate(names) if name and at not in (image, image_id, split)]
    if not captions and "file_name" in names and len(others) == 1:  # Hugging Face leaves this column's name free.
        captions = others

    problem = None
    if image is None and image_id is None:
        problem = f"'image' or 'image_id' is missing; there is {listed(names) or 'nothing'}. {_FORM}"
    elif not captions:
        problem = f"'captions' or 'caption' is missing; there is {listed(names)}. {_FORM}"
    elif split is None and purpose != "predictions" and (typos := get_close_matches("split", names, 1, cutoff=0.8)):
        # Other keys are the user's own, but a mistyped split would silently mix test images into training.
        problem = f"'{typos[0]}' is not a key that is read. Did you mean 'split'?"
    return Fields(names, image_id, image, folder, tuple(captions), None if purpose == "predictions" else split, problem)


def checked_id(value: object, place: str) -> ImageId | None:
    if value is None or isinstance(value, str) or type(value) is int:
        return value
    if (isinstance(value, Integral) and not isinstance(value, bool)) or (
        isinstance(value, float) and value.is_integer()
    ):
        return int(value)
    raise DataError(f"{place}: an image's id is text or a whole number, not {value!r:.80}.")


def captions_in(value: object, place: str, name: str = "captions") -> list[str]:
    """One caption or a list of them. Each is text, or a record as COCO and Karpathy have them."""
    if isinstance(value, str):
        return [value]
    items = value if isinstance(value, Iterable) and not isinstance(value, Mapping | bytes) else [value]
    captions = []
    for item in items:
        text = item
        if isinstance(item, Mapping):
            lowered = {str(key).strip().lower(): each for key, each in item.items()}
            text = next((lowered[key] for key in ("raw", "caption", "text") if key in lowered), item)
        if not isinstance(text, str):
            raise DataError(
                f"{place}: '{name}': a caption is text, or a record with 'caption' or 'raw', not {text!r:.80}."
            )
        captions.append(text)
    return captions


def _split(value: object, place: str) -> Split | None:
    name = "" if value is None else str(value).strip().lower()
    if name and name not in SPLIT_NAMES:
        raise DataError(f"{place}: 'split': {value!r:.80} is not a split. {suggest(name[:80], SPLIT_NAMES)}")
    return SPLIT_NAMES.get(name)
