"""Gives each of a system's predictions its references, and reports unknown, repeated and missing images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from capcritic.common.errors import DataError, format_name_list
from capcritic.common.readers import filter_by_split, require_split
from capcritic.common.readers.keys import Key, KeyKind
from capcritic.common.readers.mixed_rows import require_no_mixed_rows
from capcritic.common.readers.names import normalize_column_name
from capcritic.common.readers.options import format_option
from capcritic.common.readers.rows import ImageId, Row, normalize_split_name
from capcritic.common.readers.source import CaptionSource
from capcritic.reward_server.evaluation.joining import Join, References, choose_join


@dataclass(frozen=True)
class Pair:
    """One image's prediction and its references."""

    image_id: ImageId
    """The image's id, as the predictions write it."""
    candidate: str
    """The predicted caption."""
    references: Row


@dataclass(frozen=True)
class Pairing:
    """One system's pairs, and the join that they came from."""

    pairs: list[Pair]
    """The pairs, in the order of the references, so that the order of the predictions changes nothing."""
    join: Join


@dataclass(frozen=True)
class _RecordGroups:
    """The predictions' records, sorted by what they match. A record is its index in the predictions' table."""

    by_image: dict[int, list[int]]
    """The records for each image that is scored, under the image's index in `Join.images.rows`."""
    unknown: list[int]
    """The records that match no image of any split."""
    other_split_count: int
    """The number of records for images outside the split that is scored."""


def pair_predictions(
    predictions: CaptionSource, references: References, split: str | None, skip_unknown: bool, notes: list[str]
) -> Pairing:
    """Pairs one system's predictions with their references. Warnings for the user are appended to `notes`.

    Raises `DataError` if an image has conflicting predictions, or if an id is unknown and `skip_unknown` is off.
    """
    reference_source = references.source
    if split and predictions.table is not reference_source.table:
        predictions = _select_split(predictions, normalize_split_name(split))
    require_split(reference_source.splits or (), split, reference_source.name)

    join = choose_join(predictions, references, split)
    _require_unmixed_tables(join, reference_source)
    image_ids = _prediction_ids(join)
    split_rows = filter_by_split(join.images.rows, split, reference_source.name)

    split_name = split_rows[0].split if split else None
    records = _group_records(join, references, split_name)
    if records.other_split_count:
        notes.append(
            f"{predictions.name}: {records.other_split_count:,} predictions are outside the {split_name} split, "
            "and are left out."
        )

    problems = _check_one_prediction_per_image(predictions, records, image_ids, notes)
    if records.unknown:
        message = _describe_unknown_ids(join, records, reference_source)
        if skip_unknown and records.by_image:
            notes.append(f"{predictions.name}: {message} They are left out.")
        else:
            problems.append(f"{message} {_unknown_ids_advice(join, records, reference_source, split)}")
    if not problems and not records.by_image:
        problems.append(f"No prediction is for an image of the {split} split.")
    if problems:
        raise DataError("\n".join(f"{predictions.name}: {problem}" for problem in problems))

    pairs = _build_pairs(join, records, image_ids)
    if not join.is_exact:
        notes.append(_matched_by_name_note(join, records))
    if len(pairs) < len(split_rows):
        notes.append(_partial_coverage_note(pairs, split_rows, predictions.name))
    return Pairing(_make_ids_distinct(pairs), join)


def _select_split(predictions: CaptionSource, split: str) -> CaptionSource:
    """Returns only the predictions for `split`, if they have splits. Each split may number its images from 0."""
    splits = predictions.table.splits or ()
    if split not in splits:
        return predictions
    return predictions.take_rows([record for record, record_split in enumerate(splits) if record_split == split])


def _require_unmixed_tables(join: Join, references: CaptionSource) -> None:
    """Raises `DataError` if either table mixes rows of several kinds, such as those of several models."""
    predictions = join.predictions
    if predictions.table is references.table:
        # One table's rows are chosen for both sides at once.
        require_no_mixed_rows(predictions, join.matched_images, None)
        require_no_mixed_rows(references, join.images.image_indices, None)
    else:
        # Two tables may each have their own `model` column.
        require_no_mixed_rows(predictions, join.matched_images, references)
        require_no_mixed_rows(references, join.images.image_indices, predictions)


def _prediction_ids(join: Join) -> list[ImageId]:
    """Returns the id to report for each record. It is the record's own id, even if the join was by file name."""
    values = join.prediction_key.values
    id_key = _find_id_key(join.predictions)
    if id_key and join.prediction_key.kind is KeyKind.FILE and None not in id_key.values:
        has_one_id_per_file = len(set(id_key.values)) == len(set(values))
        if has_one_id_per_file:
            values = id_key.values
    return ["" if value is None else value for value in values]


def _find_id_key(source: CaptionSource) -> Key | None:
    if source.keys.image_id:
        return source.keys.image_id
    for key in source.keys.candidates:
        if normalize_column_name(key.name) == "id":
            return key
    return None


def _group_records(join: Join, references: References, split: str | None) -> _RecordGroups:
    rows = join.images.rows
    by_image: dict[int, list[int]] = {}
    unmatched = []
    other_split_count = 0
    for record, image in enumerate(join.matched_images):
        if image is None:
            unmatched.append(record)
        elif split and rows[image].split != split:
            other_split_count += 1
        else:
            by_image.setdefault(image, []).append(record)

    unknown = unmatched
    if unmatched and split:
        # A record that matches nothing in this split is not an error if its image is in another.
        matches_in_any_split = choose_join(join.predictions, references, split=None).matched_images
        unknown = [record for record in unmatched if matches_in_any_split[record] is None]
        other_split_count += len(unmatched) - len(unknown)
    return _RecordGroups(by_image, unknown, other_split_count)


def _check_one_prediction_per_image(
    predictions: CaptionSource, records: _RecordGroups, image_ids: Sequence[ImageId], notes: list[str]
) -> list[str]:
    """Returns error messages about images that have no prediction, or several different ones.

    Identical copies only get a note, since distributed samplers pad their last batch with copies.
    """
    copy_count = 0
    conflicting_records = []
    empty_records = []
    for image_records in records.by_image.values():
        captions = []
        for record in image_records:
            captions.extend(predictions.captions[record])

        if not captions:
            empty_records.append(image_records[-1])
        elif len(set(captions)) > 1:
            conflicting_records.append(image_records[-1])
        else:
            copy_count += len(captions) - 1

    problems = []
    if conflicting_records:
        ids = format_name_list([image_ids[record] for record in conflicting_records])
        problems.append(
            f"{len(conflicting_records):,} id(s) have more than one prediction (duplicates): {ids}. "
            f"See {predictions.table.place(conflicting_records[0])}. "
            "Are the two arguments swapped, or are these lists of words or of beams?"
        )
    if empty_records:
        ids = format_name_list([image_ids[record] for record in empty_records])
        problems.append(f"{len(empty_records):,} id(s) have an empty list for a prediction: {ids}.")
    if copy_count:
        notes.append(f"{predictions.name}: {copy_count:,} identical repeat(s) of a prediction count once.")
    return problems


def _describe_unknown_ids(join: Join, records: _RecordGroups, references: CaptionSource) -> str:
    all_ids = join.prediction_key.values
    unknown_ids = [all_ids[record] for record in records.unknown]
    return (
        f"{len(unknown_ids):,} of {len(all_ids):,} ids are not in {references.name}: {format_name_list(unknown_ids)}."
    )


def _unknown_ids_advice(join: Join, records: _RecordGroups, references: CaptionSource, split: str | None) -> str:
    example_id = next((value for value in join.reference_key.values if value is not None), None)
    advice = f"The references have ids such as {example_id!r:.80} (their {join.reference_key})."

    has_several_splits = len(set(references.splits or ())) > 1
    if has_several_splits and not split:
        advice += " If each of their splits has its own numbers, give --split."
    has_other_keys = len(join.predictions.keys.candidates) + len(references.keys.candidates) > 2
    if has_other_keys:
        advice += f" To pair by another column, give {format_option('id-column')}."
    if records.by_image:
        advice += " To score the rest, give --skip-unknown (skip_unknown=True)."
    return advice


def _build_pairs(join: Join, records: _RecordGroups, image_ids: Sequence[ImageId]) -> list[Pair]:
    captions = join.predictions.captions
    rows = join.images.rows
    pairs = []
    for image in sorted(records.by_image):
        record = records.by_image[image][0]
        pairs.append(Pair(image_ids[record], captions[record][0], rows[image]))
    return pairs


def _matched_by_name_note(join: Join, records: _RecordGroups) -> str:
    image, image_records = next(iter(records.by_image.items()))
    prediction_id = join.prediction_key.values[image_records[0]]
    reference_record = join.images.image_indices.index(image)
    reference_id = join.reference_key.values[reference_record]
    return f"Images were matched by name: {prediction_id!r} is {reference_id!r}."


def _partial_coverage_note(pairs: Sequence[Pair], rows: Sequence[Row], system: str) -> str:
    """Returns the note for a system that has predictions for only some of `rows`."""
    coverage = f"{system} covers {len(pairs):,} of the {len(rows):,} reference images, and only those are scored."
    scored_rows = {id(pair.references) for pair in pairs}

    split = pairs[0].references.split
    if split and scored_rows == {id(row) for row in rows if row.split == split}:
        return f"{coverage} They are the {split} split."

    missing = [row.label for row in rows if id(row) not in scored_rows]
    return f"{coverage} Missing ({len(missing):,}): {format_name_list(missing)}."


def _make_ids_distinct(pairs: list[Pair]) -> list[Pair]:
    """If two images have the same id, puts each image's split, or else its position, in front of every id."""
    if len({pair.image_id for pair in pairs}) == len(pairs):
        return pairs

    renamed_pairs = []
    for position, pair in enumerate(pairs):
        prefix = pair.references.split or position
        renamed_pairs.append(replace(pair, image_id=f"{prefix}/{pair.image_id}"))
    return renamed_pairs
