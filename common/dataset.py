"""Captioned images, and their division into training, validation and test splits."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")

# CIDEr weighs n-grams by how few images have them, so its score is always 0 on a single image, and unreliable on a few
# images.
MIN_SCORED_IMAGES = 2
MIN_RELIABLE_IMAGES = 100

_HELD_OUT_FRACTION = 0.1
_MAX_HELD_OUT_IMAGES = 5000


@dataclass(frozen=True)
class Example:
    """One image of a data set, with its reference captions."""

    image_id: str | int
    path: Path
    captions: tuple[str, ...]
    split: Split | None
    is_photo_only: bool = False
    """Whether the image comes from data that has only photos, and so is not meant to have captions."""
    columns: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The image's values of the columns that rewards ask for. They play no part in equality or hashing."""


class Prediction(NamedTuple):
    """The caption that a model wrote for one image."""

    text: str
    cut_off: bool
    """Whether the length limit ended the caption."""


def hold_out_missing_splits(
    examples: list[Example], seed: int, contents: Sequence[Hashable] | None = None
) -> list[Example]:
    """Returns the examples with some training images held out for the splits that the data lacks.

    Data without any splits gets a validation and a test split. Data with splits gets only a missing validation split.
    `contents` has a value for each example, such as its photo's hash. Examples with equal values stay in one split.
    """
    existing_splits = {example.split for example in examples}
    if "val" in existing_splits:
        return examples

    new_splits: tuple[Split, ...] = ("val",)
    if existing_splits == {None}:
        examples = [replace(example, split="train") for example in examples]
        new_splits = ("val", "test")

    pairs = list(zip(examples, contents or [example.image_id for example in examples], strict=True))
    # A copy of a test photo must not be used for validation. It is left for the caller to take out of training.
    test_contents = {content for example, content in pairs if example.split == "test"} if contents else set()
    candidates = _shuffle_training_contents(pairs, test_contents, seed)

    split_size = round(len(candidates) * _HELD_OUT_FRACTION)
    split_size = min(max(split_size, MIN_SCORED_IMAGES), _MAX_HELD_OUT_IMAGES)
    split_by_content: dict[Hashable, Split] = {}
    for number, split in enumerate(new_splits):
        held_out = candidates[number * split_size : (number + 1) * split_size]
        split_by_content |= dict.fromkeys(held_out, split)

    return [
        replace(example, split=split_by_content.get(content, "train")) if example.split == "train" else example
        for example, content in pairs
    ]


def _shuffle_training_contents(
    pairs: Sequence[tuple[Example, Hashable]], excluded: set[Hashable], seed: int
) -> list[Hashable]:
    """Returns the distinct contents of the training examples, in a random order that the seed fixes."""
    # Sorting by a hash of the id makes the order independent of the order of the file's lines.
    sort_keys: dict[Hashable, bytes] = {}
    for example, content in sorted(pairs, key=lambda pair: str(pair[0].image_id)):
        if example.split == "train" and content not in excluded:
            sort_keys.setdefault(content, hashlib.sha256(f"{seed}:{example.image_id}".encode()).digest())
    return sorted(sort_keys, key=lambda content: sort_keys[content])
