"""A split's photos with their captions, after each has been checked."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from capcritic.common.console import progress, say
from capcritic.common.dataset import MIN_SCORED_IMAGES, SPLITS, Example, Split
from capcritic.common.errors import DataError, bulleted
from capcritic.common.tokenizer import TRAINING_TOKENIZER, tokenize
from capcritic.embedder.images import check_image


@dataclass(frozen=True)
class Photo:
    example: Example
    digest: bytes
    """Of the file, or of the features that stand in for it."""
    objects_digest: bytes = b""
    """Of precomputed objects, where they come as well."""


def check_photo(example: Example) -> bytes:
    return check_image(example.path)


def usable_photos(
    examples: Sequence[Example],
    max_skipped: float,
    checks: Sequence[Callable[[Example], bytes]] = (check_photo,),
    tokenizer: str = TRAINING_TOKENIZER,
) -> dict[Split, list[Photo]]:
    """Name the images that are missing, unreadable or uncaptioned, and go on without them if they are few."""
    photos, problems = [], []
    pool = ThreadPoolExecutor()
    try:
        with progress("Checking images", len(examples)) as advance:
            for outcome in pool.map(lambda example: _check(example, checks, tokenizer), examples):
                if isinstance(outcome, Photo):
                    photos.append(outcome)
                else:
                    problems.append(outcome)
                advance(1, "")
    finally:
        pool.shutdown(cancel_futures=True)

    share = len(problems) / len(examples)
    summary = f"{len(problems):,} of {len(examples):,} images ({share:.2%})"
    if share > max_skipped:
        raise DataError(
            f"{summary} cannot be used, and data.max_skipped allows {max_skipped:.2%}:{bulleted(problems)}\n"
            "Repair them, or raise the limit with --set data.max_skipped=SHARE (0 to 1)."
        )
    if problems:
        say(f"Skipping {summary}:{bulleted(problems, most=200)}")

    splits = {split: [photo for photo in photos if photo.example.split == split] for split in SPLITS}
    sizes = ", ".join(f"{len(members):,} {split}" for split, members in splits.items())
    unused = len(photos) - sum(map(len, splits.values()))
    say(f"Images: {sizes}" + (f"; {unused:,} are in no split and are not used." if unused else "."))
    for split, members in splits.items():
        if len(members) < MIN_SCORED_IMAGES and (members or split != "test"):
            raise DataError(
                f"The {split} split has {len(members)} usable image(s), and CIDEr needs at least {MIN_SCORED_IMAGES}."
            )
    return {split: members for split, members in splits.items() if members}


def _check(example: Example, checks: Sequence[Callable[[Example], bytes]], tokenizer: str) -> Photo | str:
    """The photo, or what is wrong with it."""
    try:
        digests = [check(example) for check in checks]
    except DataError as error:
        return str(error)
    captions = tuple(caption for caption in example.captions if tokenize(caption, tokenizer))
    if not captions:
        return f"{example.path}: no caption with a word in it"
    return Photo(replace(example, captions=captions), *digests)
