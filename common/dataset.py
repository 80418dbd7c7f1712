"""Captioned images, and their division into training, validation and test splits."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")

# CIDEr weighs n-grams by how few images have them, so on a single image it is always 0, and on few unreliable.
MIN_SCORED_IMAGES, FEW_IMAGES = 2, 100
_HELD_OUT_SHARE = 0.1
_MOST_HELD_OUT = 5000


@dataclass(frozen=True)
class Example:
    image_id: str | int
    path: Path
    captions: tuple[str, ...]
    split: Split | None
    is_bare: bool = False
    """It is from a folder of photos alone, so it is not meant to have captions."""
    columns: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The image's values of the columns that rewards ask for. They play no part in equality or hashing."""


def fill_splits(examples: list[Example], seed: int, contents: Sequence[Hashable] | None = None) -> list[Example]:
    """Hold out what the data does not: validation and test images if it has no splits, else validation if missing.

    Images with equal `contents` are drawn as one, and so stay on one side.
    """
    present = {example.split for example in examples}
    if "val" in present:
        return examples
    wanted: tuple[Split, ...] = ("val",)
    if present == {None}:
        examples, wanted = [replace(example, split="train") for example in examples], ("val", "test")

    pairs = list(zip(examples, contents or [example.image_id for example in examples], strict=True))
    # A copy of a test photo would make a poor choice, and is left for the caller to take out of training.
    tested = {content for example, content in pairs if example.split == "test" and contents}
    # Ordering by a hash makes the choice independent of the order of the file's lines.
    lots: dict[Hashable, bytes] = {}
    for example, content in sorted(pairs, key=lambda pair: str(pair[0].image_id)):
        if example.split == "train" and content not in tested:
            lots.setdefault(content, hashlib.sha256(f"{seed}:{example.image_id}".encode()).digest())
    pool = sorted(lots, key=lots.__getitem__)
    size = min(max(round(len(pool) * _HELD_OUT_SHARE), MIN_SCORED_IMAGES), _MOST_HELD_OUT)
    moved = {content: split for n, split in enumerate(wanted) for content in pool[n * size : (n + 1) * size]}
    return [
        replace(example, split=moved.get(content, "train")) if example.split == "train" else example
        for example, content in pairs
    ]
