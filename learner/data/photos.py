"""Checks a data set's photos and captions, divides them into splits, and keeps copies of a photo in one split."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from capcritic.common.console import progress, say
from capcritic.common.dataset import MIN_SCORED_IMAGES, SPLITS, Example, Split, hold_out_missing_splits
from capcritic.common.errors import DataError, format_indented_list, format_name_list
from capcritic.common.settings import DataSettings
from capcritic.common.tokenizer import TRAINING_TOKENIZER, tokenize
from capcritic.embedder.images.files import check_image

Check = Callable[[Example], bytes]
"""A function that returns a digest of an image's photo or features, and raises `DataError` if it cannot read them."""


@dataclass(frozen=True)
class CaptionedPhoto:
    """An image that has passed its checks, with digests that identify its content."""

    example: Example
    digest: bytes
    """The digest of the photo's file, or of the precomputed features that stand in for it."""
    objects_digest: bytes = b""
    """The digest of its precomputed objects, if it has those as well."""


Splits = dict[Split, list[CaptionedPhoto]]


def check_photo(example: Example) -> bytes:
    """Returns the digest of the image's file. Raises `DataError` if it is missing or cannot be decoded."""
    return check_image(example.path)


def usable_photos(
    examples: list[Example],
    settings: DataSettings,
    checks: Sequence[Check] = (check_photo,),
    tokenizer: str = TRAINING_TOKENIZER,
    separate_val_and_test: bool = True,
) -> Splits:
    """Returns the usable images of each split that has any.

    Images that are missing, unreadable or uncaptioned are listed and left out. Raises `DataError` if they are more than
    `data.max_skipped` allows, or if a split is too small.
    """
    outcomes = _check_all(examples, settings.max_skipped, checks, tokenizer)
    photos = _assign_splits(examples, outcomes, settings)
    splits: Splits = {}
    for split in SPLITS:
        splits[split] = [photo for photo in photos if photo.example.split == split]
    unused_count = len(photos) - sum(len(members) for members in splits.values())

    splits["train"] = _drop_held_out_copies(splits["train"], splits, drop=settings.separate_copies)
    _drop_val_test_overlap(splits, drop=separate_val_and_test and settings.separate_copies)

    sizes = ", ".join(f"{len(members):,} {split}" for split, members in splits.items())
    unused_note = f"; {unused_count:,} are in no split and are not used" if unused_count else ""
    say(f"Images: {sizes}{unused_note}.")

    if not splits["test"]:  # Only the test split is optional.
        del splits["test"]
    for split, members in splits.items():
        if len(members) < MIN_SCORED_IMAGES:
            raise DataError(
                f"The {split} split has {len(members)} usable image(s), and needs at least {MIN_SCORED_IMAGES}."
            )
    return splits


def usable_uncaptioned_photos(
    examples: list[Example], splits: Splits, settings: DataSettings, checks: Sequence[Check]
) -> list[CaptionedPhoto]:
    """Returns the usable images among some that have no captions, without any copies of validation or test photos."""
    if not examples:
        return []
    outcomes = _check_all(examples, settings.max_skipped, checks, TRAINING_TOKENIZER)
    photos = [outcome for outcome in outcomes if isinstance(outcome, CaptionedPhoto)]
    return _drop_held_out_copies(photos, splits, drop=settings.separate_copies)


def _assign_splits(
    examples: list[Example], outcomes: list[CaptionedPhoto | str], settings: DataSettings
) -> list[CaptionedPhoto]:
    """Returns the usable photos, after drawing any splits that the data does not have."""
    content_keys = None
    if settings.separate_copies:
        # Copies of a photo have the same key, and so go to the same split. An unusable image has a key of its own.
        content_keys = [
            outcome.digest if isinstance(outcome, CaptionedPhoto) else index for index, outcome in enumerate(outcomes)
        ]
    split_examples = hold_out_missing_splits(examples, settings.split_seed, content_keys)

    photos = []
    for outcome, split_example in zip(outcomes, split_examples, strict=True):
        if isinstance(outcome, CaptionedPhoto):
            example = replace(outcome.example, split=split_example.split)
            photos.append(replace(outcome, example=example))
    return photos


def _drop_val_test_overlap(splits: Splits, *, drop: bool) -> None:
    """Warns of photos that are in both val and test, and if `drop` is set, removes them from one of the two in place.

    Models are chosen on val, so such photos inflate the test scores. The test split stays whole if val can spare them.
    """
    shared = {photo.digest for photo in splits["val"]} & {photo.digest for photo in splits["test"]}
    if not shared:
        return

    consequence = "Models are chosen on val, so test errs high"
    if drop:
        left_in_val = sum(photo.digest not in shared for photo in splits["val"])
        reduced_split: Split = "val" if left_in_val >= MIN_SCORED_IMAGES else "test"
        splits[reduced_split] = [photo for photo in splits[reduced_split] if photo.digest not in shared]
        consequence = f"They are left out of {reduced_split}"
    say(f"Warning: {len(shared):,} photo(s) are in both val and test. {consequence}.")


def _drop_held_out_copies(photos: list[CaptionedPhoto], splits: Splits, *, drop: bool) -> list[CaptionedPhoto]:
    """Warns of training photos that are also in val or test. Returns `photos`, without those if `drop` is set."""
    held_out = {photo.digest for photo in splits["val"] + splits.get("test", [])}
    copies = [photo.example.image_id for photo in photos if photo.digest in held_out]
    if copies:
        consequence = "They are left out of training" if drop else "With data.separate_copies off, scores err high"
        say(
            f"Warning: {len(copies):,} training photo(s) are in val or test too: {format_name_list(copies)}. "
            f"{consequence}."
        )
    if not drop:
        return photos
    return [photo for photo in photos if photo.digest not in held_out]


def _check_all(
    examples: Sequence[Example], max_skipped: float, checks: Sequence[Check], tokenizer: str
) -> list[CaptionedPhoto | str]:
    """Returns `_check_example` of each example. Raises `DataError` if the fraction that fail is above `max_skipped`."""
    outcomes = []
    pool = ThreadPoolExecutor()
    try:
        with progress("Checking images", len(examples)) as advance:
            for outcome in pool.map(lambda example: _check_example(example, checks, tokenizer), examples):
                outcomes.append(outcome)
                advance(1, "")
    finally:
        pool.shutdown(cancel_futures=True)  # After Ctrl-C, a `with` block would wait for all the remaining checks.

    problems = [outcome for outcome in outcomes if isinstance(outcome, str)]
    failed_fraction = len(problems) / len(examples)
    summary = f"{len(problems):,} of {len(examples):,} images ({failed_fraction:.2%})"
    if failed_fraction > max_skipped:
        raise DataError(
            f"{summary} cannot be used, and data.max_skipped allows {max_skipped:.2%}:"
            f"{format_indented_list(problems)}\n"
            "Repair them, or raise the limit with --set data.max_skipped=SHARE (0 to 1)."
        )
    if problems:
        say(f"Skipping {summary}:{format_indented_list(problems, max_lines=200)}")
    return outcomes


def _check_example(example: Example, checks: Sequence[Check], tokenizer: str) -> CaptionedPhoto | str:
    """Returns the photo without any captions that have no words, or else a message that says what is wrong with it."""
    try:
        digests = [check(example) for check in checks]
    except DataError as error:
        return str(error)

    captions = tuple(caption for caption in example.captions if tokenize(caption, tokenizer))
    if not captions and not example.is_photo_only:
        return f"{example.path}: no caption with a word in it"
    return CaptionedPhoto(replace(example, captions=captions), *digests)
