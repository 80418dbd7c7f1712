"""A split's photos with their captions, after each has been checked."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from capcritic.common.console import progress, say
from capcritic.common.dataset import MIN_SCORED_IMAGES, SPLITS, Example, Split, fill_splits
from capcritic.common.errors import DataError, bulleted, listed
from capcritic.common.settings import DataSettings
from capcritic.common.tokenizer import TRAINING_TOKENIZER, tokenize
from capcritic.embedder.images.files import check_image


@dataclass(frozen=True)
class CaptionedPhoto:
    example: Example
    digest: bytes
    """Of the file, or of the features that stand in for it."""
    objects_digest: bytes = b""
    """Of precomputed objects, where they come as well."""


def check_photo(example: Example) -> bytes:
    return check_image(example.path)


def usable_photos(
    examples: list[Example],
    settings: DataSettings,
    checks: Sequence[Callable[[Example], bytes]] = (check_photo,),
    tokenizer: str = TRAINING_TOKENIZER,
    separate_val_and_test: bool = True,
) -> dict[Split, list[CaptionedPhoto]]:
    """By split. Images that are missing, unreadable or uncaptioned are named, and left out if they are few."""
    outcomes = _checked(examples, settings.max_skipped, checks, tokenizer)
    contents = [each.digest if isinstance(each, CaptionedPhoto) else number for number, each in enumerate(outcomes)]
    drawn = fill_splits(examples, settings.split_seed, contents if settings.separate_copies else None)
    photos = [
        replace(photo, example=replace(photo.example, split=example.split))
        for photo, example in zip(outcomes, drawn, strict=True)
        if isinstance(photo, CaptionedPhoto)
    ]
    splits = {split: [photo for photo in photos if photo.example.split == split] for split in SPLITS}
    unused = len(photos) - sum(map(len, splits.values()))
    splits["train"] = _without_held_out(splits["train"], splits, settings.separate_copies)
    splits |= _val_and_test_apart(splits["val"], splits["test"], separate_val_and_test and settings.separate_copies)
    sizes = ", ".join(f"{len(members):,} {split}" for split, members in splits.items())
    say(f"Images: {sizes}" + (f"; {unused:,} are in no split and are not used." if unused else "."))
    for split, members in splits.items():
        if len(members) < MIN_SCORED_IMAGES and (members or split != "test"):
            raise DataError(
                f"The {split} split has {len(members)} usable image(s), and needs at least {MIN_SCORED_IMAGES}."
            )
    return {split: members for split, members in splits.items() if members}


def further_training_photos(
    examples: list[Example],
    splits: dict[Split, list[CaptionedPhoto]],
    settings: DataSettings,
    checks: Sequence[Callable[[Example], bytes]],
) -> list[CaptionedPhoto]:
    """The usable ones of some images without captions, less any copies of the validation and test photos."""
    if not examples:
        return []
    outcomes = _checked(examples, settings.max_skipped, checks, TRAINING_TOKENIZER)
    photos = [photo for photo in outcomes if isinstance(photo, CaptionedPhoto)]
    return _without_held_out(photos, splits, settings.separate_copies)


def _val_and_test_apart(
    val: list[CaptionedPhoto], test: list[CaptionedPhoto], separate: bool
) -> dict[Split, list[CaptionedPhoto]]:
    """Models are chosen on val, so a photo in both makes test err high. Test stays whole if val can spare them."""
    shared = {photo.digest for photo in val} & {photo.digest for photo in test}
    splits: dict[Split, list[CaptionedPhoto]] = {"val": val, "test": test}
    if not shared:
        return splits
    outcome = "Models are chosen on val, so test errs high"
    if separate:
        val_can_spare_them = sum(photo.digest not in shared for photo in val) >= MIN_SCORED_IMAGES
        giver: Split = "val" if val_can_spare_them else "test"
        splits[giver] = [photo for photo in splits[giver] if photo.digest not in shared]
        outcome = f"They are left out of {giver}"
    say(f"Warning: {len(shared):,} photo(s) are in both val and test. {outcome}.")
    return splits


def _without_held_out(
    photos: list[CaptionedPhoto], splits: dict[Split, list[CaptionedPhoto]], separate: bool
) -> list[CaptionedPhoto]:
    held_out = {photo.digest for photo in [*splits["val"], *splits.get("test", ())]}
    copies = [photo.example.image_id for photo in photos if photo.digest in held_out]
    if copies:
        outcome = "They are left out of training" if separate else "With data.separate_copies off, scores err high"
        say(f"Warning: {len(copies):,} training photo(s) are in val or test too: {listed(copies)}. {outcome}.")
    return [photo for photo in photos if not (separate and photo.digest in held_out)]


def _checked(
    examples: Sequence[Example], max_skipped: float, checks: Sequence[Callable[[Example], bytes]], tokenizer: str
) -> list[CaptionedPhoto | str]:
    outcomes = []
    pool = ThreadPoolExecutor()
    try:
        with progress("Checking images", len(examples)) as advance:
            for outcome in pool.map(lambda example: _check(example, checks, tokenizer), examples):
                outcomes.append(outcome)
                advance(1, "")
    finally:
        pool.shutdown(cancel_futures=True)

    problems = [outcome for outcome in outcomes if isinstance(outcome, str)]
    share = len(problems) / len(examples)
    summary = f"{len(problems):,} of {len(examples):,} images ({share:.2%})"
    if share > max_skipped:
        raise DataError(
            f"{summary} cannot be used, and data.max_skipped allows {max_skipped:.2%}:{bulleted(problems)}\n"
            "Repair them, or raise the limit with --set data.max_skipped=SHARE (0 to 1)."
        )
    if problems:
        say(f"Skipping {summary}:{bulleted(problems, most=200)}")
    return outcomes


def _check(example: Example, checks: Sequence[Callable[[Example], bytes]], tokenizer: str) -> CaptionedPhoto | str:
    """The photo, or what is wrong with it."""
    try:
        digests = [check(example) for check in checks]
    except DataError as error:
        return str(error)
    captions = tuple(caption for caption in example.captions if tokenize(caption, tokenizer))
    if not captions and not example.is_bare:
        return f"{example.path}: no caption with a word in it"
    return CaptionedPhoto(replace(example, captions=captions), *digests)
