"""JSON Lines: one `{"image": path, "captions": [...], "split": optional, "id": optional}` a line."""

import os
from collections import Counter
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path

from pydantic import AliasChoices, BaseModel, Field, StrictInt, ValidationError, field_validator
from pydantic_core import from_json

from capcritic.common.dataset import Example, Split
from capcritic.common.errors import DataError, suggest
from capcritic.common.readers.lines import add_caption, numbered_lines

_FORM = 'Each line is one object, such as {"image": "a.jpg", "captions": ["a dog runs"]}.'
_SPLIT_NAMES: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class _Line(BaseModel):
    image: str = Field(pattern=r"^[^\x00]+$")
    captions: list[str] = Field(validation_alias=AliasChoices("captions", "caption"))
    split: Split | None = None
    id: StrictInt | str | None = Field(None, validation_alias=AliasChoices("image_id", "id"))

    @field_validator("captions", mode="before")
    @classmethod
    def _one_or_many(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @field_validator("split", mode="before")
    @classmethod
    def _usual_names(cls, value: object) -> Split | None:
        name = "" if value is None else str(value).strip().lower()
        if name and name not in _SPLIT_NAMES:
            raise ValueError(f"{value!r} is not a split. {suggest(name, _SPLIT_NAMES)}")
        return _SPLIT_NAMES.get(name)


@dataclass
class _Image:
    """What the lines about one image say; `first` is the earliest of them, found at `place`."""

    first: _Line
    place: str
    captions: list[str] = field(default_factory=list)


def read_jsonl(path: Path) -> list[Example]:
    images: dict[Path, _Image] = {}
    for place, text in numbered_lines(path):
        line = _parse(text, place)
        written = Path(os.path.normpath(line.image.strip().replace("\\", "/")))
        image = images.setdefault(_locate(written, path), _Image(line, place))
        for name in ("split", "id"):
            if getattr(line, name) != getattr(image.first, name):
                raise DataError(f"{place}: {line.image} has another '{name}' at {image.place}.")
        for caption in line.captions:
            add_caption(image.captions, caption, place)

    unsplit = [image.place for image in images.values() if image.first.split is None]
    if 0 < len(unsplit) < len(images):
        raise DataError(f"{unsplit[0]}: no 'split', though other lines have one. Give it on all lines, or on none.")

    name_counts = Counter(location.name for location in images)
    examples = []
    places: dict[str, str] = {}
    for location, image in images.items():
        name = location.name if name_counts[location.name] == 1 else image.first.image.strip().replace("\\", "/")
        image_id = name if image.first.id is None else image.first.id
        if str(image_id) in places:
            raise DataError(f"{image.place}: id {image_id} belongs to another image at {places[str(image_id)]}.")
        places[str(image_id)] = image.place
        examples.append(Example(image_id, location, tuple(image.captions), image.first.split))
    return examples


def _locate(written: Path, file: Path) -> Path:
    return file.parent.absolute() / os.path.expanduser(written)  # noqa: PTH111 (Path's raises on a file named ~x.jpg)


def _parse(text: str, place: str) -> _Line:
    try:
        fields = from_json(text)  # Refuses nesting deeper than 200.
    except ValueError as error:
        raise DataError(f"{place}: not valid JSON ({str(error).replace('line 1 ', '')}). {_FORM}") from error
    if not isinstance(fields, dict):
        raise DataError(f"{place}: not a JSON object. {_FORM}")
    fields = {key.strip().lower(): value for key, value in fields.items()}
    # Other keys are the user's own, but a mistyped split would silently mix test images into training.
    if "split" not in fields and (typo := _mistyped_split(tuple(fields))):
        raise DataError(f"{place}: '{typo}' is not a key that is read. Did you mean 'split'?")
    try:
        return _Line.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ").rstrip(".")
        raise DataError(f"{place}: '{first['loc'][0]}': {problem}. {_FORM}") from error


@lru_cache
def _mistyped_split(keys: tuple[str, ...]) -> str | None:
    return next(iter(get_close_matches("split", keys, n=1, cutoff=0.8)), None)
