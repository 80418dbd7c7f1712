"""From `capcritic train`'s data arguments to checked images in their splits."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from capcritic.common.console import say
from capcritic.common.dataset import Example, Split
from capcritic.common.errors import DataError, SettingError, listed
from capcritic.common.photos import Photo
from capcritic.common.readers.examples import read_examples
from capcritic.common.readers.listing import visible_files
from capcritic.common.readers.options import GUESSED, Reading
from capcritic.common.readers.rows import kind_of_split
from capcritic.common.tokenizer import join_tokens, tokenize, unsplit_warning
from capcritic.embedder.images.files import images_in
from capcritic.learner.data.given_features import FLAGS, GivenFeatures
from capcritic.learner.data.photos import CaptionedPhoto, check_photo, further_training_photos, usable_photos
from capcritic.learner.policies.captioner import Source
from capcritic.learner.settings import ModelSettings
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.services.recipes import Recipe

_CAPTION_SUFFIXES = frozenset("arrow caption csv json jsonl ndjson parquet tab token tsv txt xls xlsx xml".split())


@dataclass(frozen=True)
class DataPaths:
    captions: Path | None
    """None for the built-in sample."""
    val: Path | None = None
    test: Path | None = None
    images: Path | None = None
    features: Path | None = None
    objects: Path | None = None
    reading: Reading = GUESSED

    def __post_init__(self) -> None:
        if self.captions is None and (self.val or self.test or self.images or self.features or self.objects):
            raise SettingError("--val, --test, --images, --features and --objects need DATA, the training captions.")

    def precomputed(self, model: ModelSettings) -> dict[Source, Path]:
        """The paths of precomputed features, once they are known to suit the model's streams."""
        paths: dict[Source, Path | None] = {"image": self.features, "objects": self.objects}
        if model.pretrained and (self.features or self.objects):
            raise SettingError("A pretrained model reads the photos itself, so it takes no --features or --objects.")
        if self.objects and "objects" not in model.sources:
            raise SettingError(
                "--objects feeds an object stream, and this model has none. Give the same path as --features, or "
                "--set model.kind=conv --set model.streams=both."
            )
        if self.features and "image" not in model.sources:
            raise SettingError("--features feeds the global stream, and this model has none. Use --objects.")
        if self.features and "objects" in model.sources and not self.objects:
            raise SettingError(
                "With --features there are no photos to detect objects in. Give --objects too, "
                "or --set model.streams=global."
            )
        return {source: path for source, path in paths.items() if path}


@dataclass(frozen=True)
class TrainingData:
    photos: dict[Split, list[CaptionedPhoto]]
    precomputed: dict[Source, GivenFeatures]
    uncaptioned: Sequence[CaptionedPhoto] = ()
    """Further training photos, for the rewards that need no references."""

    def references(self, split: Split) -> dict[str, tuple[str, ...]]:
        return {str(photo.example.image_id): photo.example.captions for photo in self.photos[split]}

    def is_captioned(self, split: Split) -> bool:
        return bool(self.photos[split][0].example.captions)

    def caption_set(self, split: Split, model: ModelSettings, whole: bool = False) -> CaptionSet:
        """If it is to be `whole`, it also has the photos, and the references as they are written."""
        spelt = written = self.references(split)
        if split == "train" and not model.pretrained:
            # chrF reads raw text, and must not reward capitals and punctuation that the captioner cannot write.
            spelt = {key: tuple(_as_tokens(text, model.tokenizer) for text in texts) for key, texts in written.items()}
        if not self.is_captioned(split):
            return _set_of_photos(self.photos[split], model)
        photos = [*map(_photo_for_rewards, self.photos[split])] if whole else []
        as_written = [*written.values()] if whole else ()
        columns = _columns_for_rewards(self.photos[split]) if whole else {}
        return CaptionSet.of(spelt, model.tokenizer, photos=photos, as_written=as_written, columns=columns)

    def uncaptioned_set(self, model: ModelSettings) -> CaptionSet:
        return _set_of_photos(self.uncaptioned, model)

    def digest(self) -> str:
        """Of the content alone, so that the data can be moved between starts."""
        digest = hashlib.sha256()
        for split, members in [*self.photos.items(), ("uncaptioned", self.uncaptioned)]:
            for photo in members:
                text = json.dumps([split, photo.example.image_id, photo.example.captions])
                digest.update(text.encode() + photo.digest + photo.objects_digest)
        return digest.hexdigest()


def _photo_for_rewards(photo: CaptionedPhoto) -> Photo:
    return Photo(photo.digest.hex(), str(photo.example.path.absolute()))


def _set_of_photos(photos: Sequence[CaptionedPhoto], model: ModelSettings) -> CaptionSet:
    """The set keeps its photos even if no reward looks at them, since without references only they name it."""
    ids = [str(photo.example.image_id) for photo in photos]
    return CaptionSet(
        ids, (), [*map(_photo_for_rewards, photos)], model.tokenizer, columns=_columns_for_rewards(photos)
    )


def _columns_for_rewards(photos: Sequence[CaptionedPhoto]) -> dict[str, list[Any]]:
    """Returns the columns that the rewards asked for, each with a value for each photo."""
    columns = {}
    for name in photos[0].example.columns if photos else ():
        columns[name] = [photo.example.columns.get(name) for photo in photos]
    return columns


def _as_tokens(text: str, tokenizer: str) -> str:
    return join_tokens(tokenize(text, tokenizer), tokenizer)


def load_data(
    examples: list[Example], captions: Path, paths: DataPaths, recipe: Recipe, uses_uncaptioned: bool = False
) -> TrainingData:
    """With `uses_uncaptioned`, RL has a reward for the training photos that have no captions."""
    feature_paths = paths.precomputed(recipe.model)
    uncaptioned: list[Example] = []
    # A run must go on with the photos that it began on. Those of version 1 skipped the uncaptioned as damaged.
    is_current = paths.reading.version >= 2
    if is_current:
        examples, uncaptioned = _without_uncaptioned(examples, uses_uncaptioned)
    tokenizer = recipe.model.tokenizer
    texts = [caption for example in examples for caption in example.captions]
    if warning := unsplit_warning(texts, tokenizer, "--set model.tokenizer=unicode"):
        say(f"Warning: {warning}")
    precomputed = {
        source: GivenFeatures(path, examples + uncaptioned, source) for source, path in feature_paths.items()
    }
    checks: list[Callable[[Example], bytes]] = [features.check for features in precomputed.values()]
    if from_photos := [FLAGS[source] for source in recipe.model.sources if source not in precomputed]:
        if not any(example.path.exists() for example in examples):
            raise DataError(
                f"None of the {len(examples):,} photos of {captions} was found, such as {examples[0].path}. "
                f"Give their folder as --images DIR, or precomputed features as {' PATH '.join(from_photos)} PATH."
            )
        checks.insert(0, check_photo)
    photos = usable_photos(examples, recipe.data, checks, tokenizer, separate_val_and_test=is_current)
    return TrainingData(photos, precomputed, further_training_photos(uncaptioned, photos, recipe.data, checks))


def _without_uncaptioned(examples: list[Example], uses_them: bool) -> tuple[list[Example], list[Example]]:
    """The images with captions, and those without that RL trains on. Validation and test images need captions."""
    captioned = [example for example in examples if example.captions or example.is_bare]
    uncaptioned = [example for example in examples if not (example.captions or example.is_bare)]
    if not (captioned and uncaptioned):
        return examples, []
    training_split = "train" if any(example.split for example in captioned) else None
    used = [replace(example, is_bare=True) for example in uncaptioned if uses_them and example.split == training_split]
    names = listed([example.image_id for example in uncaptioned])
    if uses_them:
        outcome = f"RL trains on {len(used):,} of them, by the rewards that need no references."
    else:
        outcome = "They are left out. RL would use them with a reward that needs no references, such as image_match."
    say(f"{len(uncaptioned):,} of {len(examples):,} images have no caption: {names}. {outcome}")
    return captioned, used


def _read(path: Path, paths: DataPaths, cache: Path, may_be_bare: bool) -> list[Example]:
    if not (may_be_bare and path.is_dir() and (photos := _photos_alone_in(path))):
        return read_examples(path, paths.images, paths.reading, cache)
    say(f"{path} has {len(photos):,} photos and no captions.")
    names = [photo.relative_to(path).as_posix() for photo in photos]
    splits = [kind_of_split(name.partition("/")[0]) if "/" in name else None for name in names]
    return [
        Example(name, photo, (), split if "train" in splits else None, True)
        for name, photo, split in zip(names, photos, splits, strict=True)
    ]


def _photos_alone_in(folder: Path) -> list[Path]:
    """None of them if a file there may hold captions, since to pass over it would train on the wrong reward."""
    others = (file for file in visible_files(folder) if not file.name.lower().startswith(("readme", "licen")))
    return (
        []
        if any(_CAPTION_SUFFIXES.intersection(file.name.lower().split(".")[1:]) for file in others)
        else images_in(folder)
    )


def read_all(captions: Path, paths: DataPaths, cache: Path, may_be_bare: bool = False) -> list[Example]:
    """With `may_be_bare`, a folder of photos needs no captions."""
    examples = _read(captions, paths, cache, may_be_bare)
    held_out: dict[Split, Path | None] = {"val": paths.val, "test": paths.test}
    for split, path in held_out.items():
        if path is None:
            continue
        if any(example.split == split for example in examples):
            raise DataError(f"{captions} has a {split} split of its own, so --{split} cannot be given too.")
        if not any(example.split for example in examples):
            examples = [replace(example, split="train") for example in examples]
        added = _read(path, replace(paths, reading=paths.reading.for_another_file()), cache, examples[0].is_bare)
        # Those that are in training too are left out of it later, with any other copies.
        scored = {example.path for example in examples if example.split in held_out}
        if twice := [example.image_id for example in added if example.path in scored]:
            raise DataError(f"{len(twice):,} image(s) of {path} are in another split too: {listed(twice)}.")
        examples += [replace(example, split=split) for example in added]
    return examples
