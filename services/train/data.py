"""Reads the data that `capcritic train` is given, checks its photos, and divides the photos into splits."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from capcritic.common.console import say
from capcritic.common.dataset import Example, Split
from capcritic.common.errors import DataError, SettingError, format_name_list
from capcritic.common.photos import Photo
from capcritic.common.readers.examples import read_examples
from capcritic.common.readers.listing import visible_files
from capcritic.common.readers.options import DEFAULT_READ_OPTIONS, ReadOptions
from capcritic.common.readers.rows import standard_split
from capcritic.common.tokenizer import join_tokens, tokenize, unsuitable_tokenizer_warning
from capcritic.embedder.images.files import find_image_files
from capcritic.learner.data.photos import CaptionedPhoto, check_photo, usable_photos, usable_uncaptioned_photos
from capcritic.learner.data.precomputed_features import PRECOMPUTED_FEATURE_FLAGS, PrecomputedFeatures
from capcritic.learner.policies.captioner import Source
from capcritic.learner.settings import ModelSettings
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.services.recipes import Recipe

_CAPTION_SUFFIXES = frozenset("arrow caption csv json jsonl ndjson parquet tab token tsv txt xls xlsx xml".split())


@dataclass(frozen=True)
class DataPaths:
    """The paths that `capcritic train` was given, and the options for reading them."""

    captions: Path | None
    """The training captions, or None for the built-in sample."""
    val: Path | None = None
    test: Path | None = None
    images: Path | None = None
    features: Path | None = None
    objects: Path | None = None
    reading: ReadOptions = DEFAULT_READ_OPTIONS

    def __post_init__(self) -> None:
        if self.captions is None and (self.val or self.test or self.images or self.features or self.objects):
            raise SettingError("--val, --test, --images, --features and --objects need DATA, the training captions.")

    def precomputed_feature_paths(self, model: ModelSettings) -> dict[Source, Path]:
        """Returns the paths of any precomputed features. Raises if they do not suit the model's streams."""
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
    """The checked photos of each split, and any precomputed features."""

    photos: dict[Split, list[CaptionedPhoto]]
    precomputed: dict[Source, PrecomputedFeatures]
    uncaptioned: Sequence[CaptionedPhoto] = ()
    """Further training photos, for the rewards that need no references."""

    def references(self, split: Split) -> dict[str, tuple[str, ...]]:
        return {str(photo.example.image_id): photo.example.captions for photo in self.photos[split]}

    def is_captioned(self, split: Split) -> bool:
        return bool(self.photos[split][0].example.captions)

    def caption_set(self, split: Split, model: ModelSettings, whole: bool = False) -> CaptionSet:
        """Returns one split as a `CaptionSet` for the rewards.

        With `whole`, the set also has the photos, the columns and the references as they were written.
        """
        photos = self.photos[split]
        if not self.is_captioned(split):
            return _set_of_photos(photos, model)

        as_written = self.references(split)
        references = as_written
        if split == "train" and not model.pretrained:
            # chrF reads raw text, and must not reward capitals and punctuation that the captioner cannot write.
            references = {image_id: _respelt(texts, model.tokenizer) for image_id, texts in as_written.items()}
        if not whole:
            return CaptionSet.from_references(references, model.tokenizer)
        return CaptionSet.from_references(
            references,
            model.tokenizer,
            photos=[_photo_for_rewards(photo) for photo in photos],
            as_written=list(as_written.values()),
            columns=_columns_for_rewards(photos),
        )

    def uncaptioned_set(self, model: ModelSettings) -> CaptionSet:
        return _set_of_photos(self.uncaptioned, model)

    def digest(self) -> str:
        """Returns a hash of the data's content. It leaves out the paths, so a run resumes after the data has moved."""
        digest = hashlib.sha256()
        for split, members in [*self.photos.items(), ("uncaptioned", self.uncaptioned)]:
            for photo in members:
                text = json.dumps([split, photo.example.image_id, photo.example.captions])
                digest.update(text.encode() + photo.digest + photo.objects_digest)
        return digest.hexdigest()


def _photo_for_rewards(photo: CaptionedPhoto) -> Photo:
    return Photo(photo.digest.hex(), str(photo.example.path.absolute()))


def _set_of_photos(photos: Sequence[CaptionedPhoto], model: ModelSettings) -> CaptionSet:
    """Returns a set without references. The set always has the photos, since its name is a hash of the photos."""
    ids = [str(photo.example.image_id) for photo in photos]
    return CaptionSet(
        ids, (), [_photo_for_rewards(photo) for photo in photos], model.tokenizer, columns=_columns_for_rewards(photos)
    )


def _columns_for_rewards(photos: Sequence[CaptionedPhoto]) -> dict[str, list[Any]]:
    """Returns the columns that the rewards asked for, each with a value for each photo."""
    columns = {}
    names = photos[0].example.columns if photos else {}
    for name in names:
        columns[name] = [photo.example.columns.get(name) for photo in photos]
    return columns


def _respelt(texts: Sequence[str], tokenizer: str) -> tuple[str, ...]:
    """Returns the texts as a captioner with this tokenizer would write them."""
    return tuple(join_tokens(tokenize(text, tokenizer), tokenizer) for text in texts)


def load_data(
    examples: list[Example], captions: Path, paths: DataPaths, recipe: Recipe, uses_uncaptioned: bool = False
) -> TrainingData:
    """Checks the examples' photos and features, and divides them into splits.

    `uses_uncaptioned` says that RL has a reward for the training photos that have no captions.
    """
    feature_paths = paths.precomputed_feature_paths(recipe.model)
    # A run must go on with the photos that it began on. Reading version 1 skipped the uncaptioned ones as damaged.
    has_current_reading = paths.reading.version >= 2
    uncaptioned: list[Example] = []
    if has_current_reading:
        examples, uncaptioned = _set_uncaptioned_apart(examples, uses_uncaptioned)

    tokenizer = recipe.model.tokenizer
    texts = list(chain.from_iterable(example.captions for example in examples))
    warning = unsuitable_tokenizer_warning(texts, tokenizer, "--set model.tokenizer=unicode")
    if warning:
        say(f"Warning: {warning}")

    precomputed = {
        source: PrecomputedFeatures(path, examples + uncaptioned, source) for source, path in feature_paths.items()
    }
    checks: list[Callable[[Example], bytes]] = [features.check for features in precomputed.values()]
    missing_feature_flags = [
        PRECOMPUTED_FEATURE_FLAGS[source] for source in recipe.model.sources if source not in precomputed
    ]
    if missing_feature_flags:
        # These features must be computed from the photos themselves.
        if not any(example.path.exists() for example in examples):
            raise DataError(
                f"None of the {len(examples):,} photos of {captions} was found, such as {examples[0].path}. Give "
                f"their folder as --images DIR, or precomputed features as {' PATH '.join(missing_feature_flags)} PATH."
            )
        checks.insert(0, check_photo)

    photos = usable_photos(examples, recipe.data, checks, tokenizer, separate_val_and_test=has_current_reading)
    return TrainingData(photos, precomputed, usable_uncaptioned_photos(uncaptioned, photos, recipe.data, checks))


def _set_uncaptioned_apart(examples: list[Example], trains_on_them: bool) -> tuple[list[Example], list[Example]]:
    """Returns the images with captions, and the uncaptioned images that RL trains on.

    Uncaptioned images of the validation and test splits are left out.
    """
    captioned = [example for example in examples if example.captions or example.is_photo_only]
    uncaptioned = [example for example in examples if not (example.captions or example.is_photo_only)]
    if not (captioned and uncaptioned):
        return examples, []

    if trains_on_them:
        training_split = "train" if any(example.split for example in captioned) else None
        used = [replace(example, is_photo_only=True) for example in uncaptioned if example.split == training_split]
        outcome = f"RL trains on {len(used):,} of them, by the rewards that need no references."
    else:
        used = []
        outcome = "They are left out. RL would use them with a reward that needs no references, such as fact_check."
    names = format_name_list([example.image_id for example in uncaptioned])
    say(f"{len(uncaptioned):,} of {len(examples):,} images have no caption: {names}. {outcome}")
    return captioned, used


def read_all(
    captions: Path, paths: DataPaths, cache: Path, allow_photos_alone: bool = False, reward_columns: Sequence[str] = ()
) -> list[Example]:
    """Reads the training data and any `--val` and `--test`.

    `allow_photos_alone` allows a folder of photos alone, or a table of photos with nothing but `reward_columns`, which
    are the columns that the built-in rewards read.
    """
    examples = _read_one(captions, paths, cache, allow_photos_alone, reward_columns)
    held_out_paths: dict[Split, Path | None] = {"val": paths.val, "test": paths.test}
    for split, path in held_out_paths.items():
        if path is None:
            continue
        if any(example.split == split for example in examples):
            raise DataError(f"{captions} has a {split} split of its own, so --{split} cannot be given too.")
        if not any(example.split for example in examples):
            examples = [replace(example, split="train") for example in examples]

        paths_for_split = replace(paths, reading=paths.reading.for_secondary_file())
        added = _read_one(path, paths_for_split, cache, examples[0].is_photo_only, reward_columns)
        # A photo that is also in training is no error: it is left out of training later, as any other copy is.
        held_out_photos = {example.path for example in examples if example.split in held_out_paths}
        in_both = [example.image_id for example in added if example.path in held_out_photos]
        if in_both:
            raise DataError(
                f"{len(in_both):,} image(s) of {path} are in another split too: {format_name_list(in_both)}."
            )
        examples += [replace(example, split=split) for example in added]
    return examples


def _read_one(
    path: Path, paths: DataPaths, cache: Path, allow_photos_alone: bool, reward_columns: Sequence[str]
) -> list[Example]:
    """Reads one file or folder."""
    photos = _photos_without_captions(path) if allow_photos_alone and path.is_dir() else []
    if not photos:
        return read_examples(path, paths.images, paths.reading, cache, reward_columns if allow_photos_alone else ())

    say(f"{path} has {len(photos):,} photos and no captions.")
    names = [photo.relative_to(path).as_posix() for photo in photos]
    splits = [_split_of_subfolder(name) for name in names]
    has_splits = "train" in splits
    return [
        Example(name, photo, captions=(), split=split if has_splits else None, is_photo_only=True)
        for name, photo, split in zip(names, photos, splits, strict=True)
    ]


def _split_of_subfolder(relative_path: str) -> Split | None:
    subfolder, slash, _ = relative_path.partition("/")
    return standard_split(subfolder) if slash else None


def _photos_without_captions(folder: Path) -> list[Path]:
    """Returns the folder's photos, or no photos if any file in the folder may hold captions.

    If such a file were overlooked, the run would train on the wrong reward.
    """
    for file in visible_files(folder):
        name = file.name.lower()
        suffixes = name.split(".")[1:]
        if not name.startswith(("readme", "licen")) and _CAPTION_SUFFIXES.intersection(suffixes):
            return []
    return find_image_files(folder)
