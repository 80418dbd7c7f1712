"""Giving each prediction its references, and saying what does not fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from capcritic.common.console import excerpt
from capcritic.common.errors import DataError, listed
from capcritic.common.readers import of_split, require_split
from capcritic.common.readers.keys import Kind
from capcritic.common.readers.mixed_rows import require_one_kind_of_row
from capcritic.common.readers.names import plain
from capcritic.common.readers.options import option
from capcritic.common.readers.rows import ImageId, Row, split_named
from capcritic.common.readers.source import Source
from capcritic.reward_server.evaluation.linking import Link, References, link_up


@dataclass(frozen=True)
class Pair:
    image_id: ImageId
    """As the predictions have it."""
    candidate: str
    references: Row


class Paired(NamedTuple):
    pairs: list[Pair]
    """In the order of the references, so that the order of the predictions changes nothing."""
    link: Link


def pair_up(
    predictions: Source, references: References, split: str | None, skip_unknown: bool, notes: list[str]
) -> Paired:
    name = references.source.name
    if split and predictions.table is not references.source.table:
        predictions = _own_split(predictions, split_named(split))
    require_split(references.source.splits or (), split, name)
    link = link_up(predictions, references, split)
    # One table's rows are chosen for both sides at once. Two tables may each have their own `model` column.
    is_one_table = predictions.table is references.source.table
    require_one_kind_of_row(predictions, link.found, None if is_one_table else references.source)
    require_one_kind_of_row(references.source, link.images.owners, None if is_one_table else predictions)
    rows, labels = link.images.rows, _labels(link)
    known = of_split(rows, split, name)
    records: dict[int, list[int]] = {}
    unmatched, elsewhere = [], 0
    for record, at in enumerate(link.found):
        if at is None:
            unmatched.append(record)
        elif split and rows[at].split != known[0].split:
            elsewhere += 1
        else:
            records.setdefault(at, []).append(record)
    if unmatched and split:
        in_any_split = link_up(predictions, references, None).found
        elsewhere += sum(in_any_split[record] is not None for record in unmatched)
        unmatched = [record for record in unmatched if in_any_split[record] is None]
    if elsewhere:
        notes.append(
            f"{predictions.name}: {elsewhere:,} predictions are outside the {known[0].split} split, and are left out."
        )

    problems = _repeats(predictions, records, labels, notes)
    if unmatched:
        unknown = (
            f"{len(unmatched):,} of {len(labels):,} ids are not in {name}: "
            f"{listed([link.ours.values[record] for record in unmatched])}."
        )
        if skip_unknown and records:
            notes.append(f"{predictions.name}: {unknown} They are left out.")
        else:
            problems.append(f"{unknown} {_advice(link, references.source, bool(records), split)}")
    if not problems and not records:
        problems.append(f"No prediction is for an image of the {split} split.")
    if problems:
        raise DataError("\n".join(f"{predictions.name}: {problem}" for problem in problems))

    if not link.exact:
        at, (record, *_) = next(iter(records.items()))
        theirs = link.theirs.values[link.images.owners.index(at)]
        notes.append(f"Images were matched by name: {link.ours.values[record]!r} is {theirs!r}.")
    pairs = [
        Pair(labels[first], predictions.captions[first][0], rows[at]) for at, (first, *_) in sorted(records.items())
    ]
    if len(pairs) < len(known):
        notes.append(_partial_note(pairs, known, predictions.name))
    return Paired(_with_distinct_ids(pairs), link)


def example_of(systems: Sequence[Sequence[Pair]]) -> str:
    """Lines that show one image as it is scored: each system's prediction, and a reference."""
    first = systems[0][0]
    lines = [f"As scored, for image {first.image_id!r:.80}:"]
    for number, pairs in enumerate(systems, start=1):
        label = f"system {number}" if len(systems) > 1 else "prediction"
        lines += [f"  {label:10}  {excerpt(pair.candidate)}" for pair in pairs if pair.references is first.references]
    lines += [f"  {'reference':10}  {excerpt(reference)}" for reference in first.references.captions[:1]]
    return "\n".join(lines)


def _own_split(predictions: Source, split: str) -> Source:
    """Predictions that are kept by split may number each from 0."""
    splits = predictions.table.splits or ()
    return predictions.only([row for row, own in enumerate(splits) if own == split]) if split in splits else predictions


def _labels(link: Link) -> list[ImageId]:
    """What the predictions call each image: by its id if they have one, even where file names were matched."""
    keys = link.predictions.keys
    own = keys.image_id or next((key for key in keys.all if plain(key.name) == "id"), None)
    fits = own and link.ours.kind is Kind.FILE and None not in own.values
    values = own.values if own and fits and len(set(own.values)) == len(set(link.ours.values)) else link.ours.values
    return ["" if value is None else value for value in values]


def _with_distinct_ids(pairs: list[Pair]) -> list[Pair]:
    if len({pair.image_id for pair in pairs}) == len(pairs):
        return pairs
    return [replace(pair, image_id=f"{pair.references.split or at}/{pair.image_id}") for at, pair in enumerate(pairs)]


def _advice(link: Link, references: Source, some_match: bool, split: str | None) -> str:
    theirs = next((value for value in link.theirs.values if value is not None), None)
    advice = f"The references have ids such as {theirs!r:.80} (their {link.theirs})."
    if not split and len(set(references.splits or ())) > 1:
        advice += " If each of their splits has its own numbers, give --split."
    if len(link.predictions.keys.all) + len(references.keys.all) > 2:
        advice += f" To pair by another column, give {option('id-column')}."
    return advice + (" To score the rest, give --skip-unknown (skip_unknown=True)." if some_match else "")


def _repeats(
    predictions: Source, records: dict[int, list[int]], labels: Sequence[ImageId], notes: list[str]
) -> list[str]:
    """Distributed samplers pad the last batch with copies, so those count once."""
    copies, different, without = 0, [], []
    for group in records.values():
        texts = [text for record in group for text in predictions.captions[record]]
        if not texts:
            without.append(group[-1])
        elif len(set(texts)) > 1:
            different.append(group[-1])
        else:
            copies += len(texts) - 1
    problems = []
    if different:
        problems.append(
            f"{len(different):,} id(s) have more than one prediction (duplicates): "
            f"{listed([labels[record] for record in different])}. See {predictions.table.place(different[0])}. "
            "Are the two arguments swapped, or are these lists of words or of beams?"
        )
    if without:
        ids = listed([labels[record] for record in without])
        problems.append(f"{len(without):,} id(s) have an empty list for a prediction: {ids}.")
    if copies:
        notes.append(f"{predictions.name}: {copies:,} identical repeat(s) of a prediction count once.")
    return problems


def _partial_note(pairs: Sequence[Pair], known: Sequence[Row], name: str) -> str:
    start = f"{name} covers {len(pairs):,} of the {len(known):,} reference images, and only those are scored."
    scored, split = {id(pair.references) for pair in pairs}, pairs[0].references.split
    if split and scored == {id(row) for row in known if row.split == split}:
        return f"{start} They are the {split} split."
    missing = [row.label for row in known if id(row) not in scored]
    return f"{start} Missing ({len(missing):,}): {listed(missing)}."
