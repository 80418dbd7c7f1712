"""From `capcritic train`'s data arguments to checked images in their splits."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path

from capcritic.common.console import say
from capcritic.common.dataset import Example, Split, fill_splits
from capcritic.common.errors import DataError, SettingError, listed
from capcritic.common.readers import read_examples
from capcritic.common.tokenizer import unsplit_warning
from capcritic.learner.given_features import GivenFeatures
from capcritic.learner.photos import Photo, check_photo, usable_photos
from capcritic.services.recipes import Recipe


@dataclass(frozen=True)
class DataPaths:
    captions: Path | None
    """None for the built-in sample."""
    val: Path | None = None
    test: Path | None = None
    images: Path | None = None
    features: Path | None = None

    def __post_init__(self) -> None:
        if self.captions is None and (self.val or self.test or self.images or self.features):
            raise SettingError("--val, --test, --images and --features need DATA, the training captions.")


@dataclass(frozen=True)
class TrainingData:
    photos: dict[Split, list[Photo]]
    features: GivenFeatures | None

    def digest(self) -> str:
        """Of the content alone, so that the data can be moved between starts."""
        digest = hashlib.sha256()
        for split, members in self.photos.items():
            for photo in members:
                digest.update(
                    json.dumps([split, photo.example.image_id, photo.example.captions]).encode() + photo.digest
                )
        return digest.hexdigest()


def load_data(captions: Path, paths: DataPaths, recipe: Recipe) -> TrainingData:
    examples = fill_splits(_read_all(captions, paths), recipe.data.split_seed)
    tokenizer = recipe.model.tokenizer
    texts = [caption for example in examples for caption in example.captions]
    if warning := unsplit_warning(texts, tokenizer, "--set model.tokenizer=unicode"):
        say(f"Warning: {warning}")
    if paths.features:
        features = GivenFeatures(paths.features, examples)
        return TrainingData(usable_photos(examples, recipe.data.max_skipped, features.check, tokenizer), features)
    if not any(example.path.exists() for example in examples):
        raise DataError(
            f"None of the {len(examples):,} photos of {captions} was found, such as {examples[0].path}. "
            "Give their folder as --images DIR, or precomputed features as --features PATH."
        )
    return TrainingData(usable_photos(examples, recipe.data.max_skipped, check_photo, tokenizer), None)


def _read_all(captions: Path, paths: DataPaths) -> list[Example]:
    examples = read_examples(captions, paths.images)
    held_out: dict[Split, Path | None] = {"val": paths.val, "test": paths.test}
    for split, path in held_out.items():
        if path is None:
            continue
        if any(example.split == split for example in examples):
            raise DataError(f"{captions} has a {split} split of its own, so --{split} cannot be given too.")
        if not any(example.split for example in examples):
            examples = [replace(example, split="train") for example in examples]
        added = read_examples(path, paths.images)
        taken = {example.path for example in examples if example.split}
        if twice := [example.image_id for example in added if example.path in taken]:
            raise DataError(f"{len(twice):,} image(s) of {path} are in another split too: {listed(twice)}.")
        examples += [replace(example, split=split) for example in added]
    return examples
