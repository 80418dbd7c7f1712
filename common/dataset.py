"""Captioned images, and their division into training, validation and test splits."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")

# CIDEr weighs n-grams by how few images have them, so on a single image it is always 0.
MIN_SCORED_IMAGES = 2
_HELD_OUT_SHARE = 0.1
_MOST_HELD_OUT = 5000


@dataclass(frozen=True)
class Example:
    image_id: str | int
    path: Path
    captions: tuple[str, ...]
    split: Split | None


def fill_splits(examples: list[Example], seed: int) -> list[Example]:
    """Hold out what the data does not: validation and test images if it has no splits, else validation if missing."""
    present = {example.split for example in examples}
    if "val" in present:
        return examples
    wanted: tuple[Split, ...] = ("val",)
    if present == {None}:
        examples, wanted = [replace(example, split="train") for example in examples], ("val", "test")

    # Ordering by a hash makes the choice independent of the order of the file's lines.
    pool = sorted(
        (example.image_id for example in examples if example.split == "train"),
        key=lambda image_id: hashlib.sha256(f"{seed}:{image_id}".encode()).digest(),
    )
    size = min(max(round(len(pool) * _HELD_OUT_SHARE), MIN_SCORED_IMAGES), _MOST_HELD_OUT)
    moved = {image_id: split for n, split in enumerate(wanted) for image_id in pool[n * size : (n + 1) * size]}
    return [
        replace(example, split=moved.get(example.image_id, "train")) if example.split == "train" else example
        for example in examples
    ]
