"""Giving each prediction its references, and saying what does not fit."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from capcritic.common.errors import DataError, SettingError, listed, suggest
from capcritic.common.matching import Names, match_images
from capcritic.common.readers.rows import SPLIT_NAMES, ImageId, Row


@dataclass(frozen=True)
class Source:
    """Predictions or references, with the name that messages call them by."""

    name: str
    rows: Sequence[Row]


@dataclass(frozen=True)
class Pair:
    image_id: ImageId
    """As the predictions have it."""
    candidate: str
    references: Row


def images_of_split(references: Source, split: str | None) -> list[Row]:
    if split is None:
        return list(references.rows)
    if split.strip().lower() not in SPLIT_NAMES:
        raise SettingError(f"There is no split '{split}'. {suggest(split, SPLIT_NAMES)}")
    chosen = [row for row in references.rows if row.split == SPLIT_NAMES[split.strip().lower()]]
    if not chosen:
        present = sorted({row.split for row in references.rows if row.split})
        raise DataError(f"{references.name} has no {split} split. It has {listed(present) or 'no splits at all'}.")
    return chosen


def pair_up(
    predictions: Source, references: Source, split: str | None, skip_unknown: bool, notes: list[str]
) -> list[Pair]:
    """In the order of the references, so that the order of the predictions changes nothing."""
    known = images_of_split(references, split)
    matches = match_images([*map(_names, predictions.rows)], [*map(_names, known)])
    matched = [(at, row) for at, row in zip(matches.found, predictions.rows, strict=True) if at is not None]
    unmatched = [row for at, row in zip(matches.found, predictions.rows, strict=True) if at is None]
    if unmatched and split:
        unmatched = _without_other_splits(unmatched, predictions, references, known, notes)

    problems = _repeats(matched)
    if unmatched:
        unknown = (
            f"{len(unmatched):,} of {len(predictions.rows):,} ids are not in {references.name}: "
            f"{listed([row.label for row in unmatched])}."
        )
        if skip_unknown and matched:
            notes.append(f"{predictions.name}: {unknown} They are left out.")
        else:
            advice = " To score the rest, give --skip-unknown (skip_unknown=True)." if matched else ""
            problems.append(f"{unknown} The references have ids such as {listed([known[0].label])}.{advice}")
    if not problems and not matched:
        problems.append(f"No prediction is for an image of the {split} split." if split else "There is no prediction.")
    if problems:
        raise DataError("\n".join(f"{predictions.name}: {problem}" for problem in problems))

    if not matches.by_id:
        at, row = matched[0]
        notes.append(f"Images were matched by name: {row.label!r} is {known[at].image or known[at].label!r}.")
    matched.sort(key=lambda each: each[0])
    if len(matched) < len(known):
        notes.append(_partial_note({at for at, _ in matched}, known, predictions.name))
    return [Pair(row.label, row.captions[0], known[at]) for at, row in matched]


def _names(row: Row) -> Names:
    return Names(str(row.label), row.image or str(row.label))


def _without_other_splits(
    unmatched: list[Row], predictions: Source, references: Source, known: list[Row], notes: list[str]
) -> list[Row]:
    others = [row for row in references.rows if row.split != known[0].split]
    found = match_images([*map(_names, unmatched)], [*map(_names, others)]).found
    if elsewhere := len(found) - found.count(None):
        notes.append(
            f"{predictions.name}: {elsewhere:,} predictions are outside the {known[0].split} split, and are left out."
        )
    return [row for at, row in zip(found, unmatched, strict=True) if at is None]


def _repeats(matched: list[tuple[int, Row]]) -> list[str]:
    counts: Counter[int] = Counter()
    for at, row in matched:
        counts[at] += len(row.captions)
    last = dict(matched)
    problems = []
    if repeated := [last[at] for at, count in counts.items() if count > 1]:
        problems.append(
            f"{len(repeated):,} id(s) have more than one prediction (duplicates): "
            f"{listed([row.label for row in repeated])}. See {repeated[0].place}. Are the two arguments swapped?"
        )
    if without := [last[at].label for at, count in counts.items() if count == 0]:
        problems.append(f"{len(without):,} id(s) have an empty list for a prediction: {listed(without)}.")
    return problems


def _partial_note(scored: set[int], known: list[Row], name: str) -> str:
    start = f"{name} covers {len(scored):,} of the {len(known):,} reference images, and only those are scored."
    split = known[min(scored)].split
    if split and scored == {at for at, row in enumerate(known) if row.split == split}:
        return f"{start} They are the {split} split."
    missing = [row.label for at, row in enumerate(known) if at not in scored]
    return f"{start} Missing ({len(missing):,}): {listed(missing)}."
