"""Chooses how to join the predictions with the references: which column of each identifies the same images.

Every key of the predictions is tried against every key of the references, and the join that matches best is taken.
If two plausible joins disagree, the user is asked to choose.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from capcritic.common.errors import DataError, format_indented_list
from capcritic.common.matching import match_names
from capcritic.common.readers.kept_columns import attach_kept_columns
from capcritic.common.readers.keys import Key, KeyKind, position_key
from capcritic.common.readers.merging import MergedImages, has_image_key, merge_records
from capcritic.common.readers.names import is_row_number_name, normalize_column_name
from capcritic.common.readers.options import format_option
from capcritic.common.readers.rows import normalize_split_name
from capcritic.common.readers.source import CaptionSource
from capcritic.common.readers.table import KEY_COLUMN

# Keys of these kinds are known to identify images, and not captions or rows.
_IMAGE_KEY_KINDS = (KeyKind.FILE, KeyKind.IMAGE_ID)


class References:
    """The references, with their records merged into images on demand.

    Each way of merging is cached, so that all systems get the very same `Row` objects.
    """

    def __init__(self, source: CaptionSource, kept_columns: Sequence[str] = ()) -> None:
        self.source = source
        self._kept_columns = kept_columns
        self._images_by_key: dict[Key | None, MergedImages] = {}

    def images(self, key: Key) -> MergedImages:
        """Returns the records merged by `key`, unless the source itself says which records belong to one image."""
        grouping_key = None if has_image_key(self.source) else key
        if grouping_key not in self._images_by_key:
            images = merge_records(self.source, grouping_key)
            attach_kept_columns([(self.source, images)], self._kept_columns)
            self._images_by_key[grouping_key] = images
        return self._images_by_key[grouping_key]


@dataclass(frozen=True)
class Join:
    """One way to match the predictions' records with the references' images, by a key of each."""

    predictions: CaptionSource
    prediction_key: Key
    reference_key: Key
    images: MergedImages
    """The references, merged into one row for each image."""
    matched_images: Sequence[int | None]
    """The index in `images.rows` for each record of the predictions, or None if the record matches no image."""
    is_exact: bool = True
    """Whether the ids are equal as they are written, and were not matched by their file names."""

    @cached_property
    def match_count(self) -> int:
        """The number of the predictions' records that match an image."""
        return len(self.matched_images) - self.matched_images.count(None)

    @cached_property
    def is_one_to_one(self) -> bool:
        """Whether no image gets two different predictions."""
        first_captions: dict[int, list[str]] = {}
        for image, captions in zip(self.matched_images, self.predictions.captions, strict=True):
            if image is not None and first_captions.setdefault(image, captions) != captions:
                return False
        return True

    @property
    def has_row_number_key(self) -> bool:
        """Whether either key is declared to be a row number."""
        return _is_row_number(self.prediction_key) or _is_row_number(self.reference_key)

    @property
    def is_by_row_number(self) -> bool:
        """Whether either key is declared to be a row number, or the values suggest that they are only row numbers."""
        keys = (self.prediction_key, self.reference_key)
        if self.has_row_number_key or all(key.is_row_counter for key in keys):
            return True
        return any(key.is_row_counter and key.kind not in _IMAGE_KEY_KINDS for key in keys)

    @property
    def has_matching_image_keys(self) -> bool:
        """Whether both keys are file names, or both are image ids."""
        return self.prediction_key.kind is self.reference_key.kind and self.prediction_key.kind in _IMAGE_KEY_KINDS

    def contradicts(self, other: "Join") -> bool:
        """Returns whether the two joins give some prediction different references."""
        for image, other_image in zip(self.matched_images, other.matched_images, strict=True):
            if image is None or other_image is None:
                continue
            if self.images.rows[image].captions != other.images.rows[other_image].captions:
                return True
        return False


def choose_join(predictions: CaptionSource, references: References, split: str | None) -> Join:
    """Returns the join that matches best. Raises `DataError` if there is none, or if two good joins disagree."""
    if predictions.table is references.source.table:
        return _join_within_table(predictions, references)

    candidates = _candidate_joins(predictions, references, split)
    if not candidates:
        raise _no_join_error(predictions, references.source)

    candidates = [join for join in candidates if not _is_superseded(join, candidates)]
    max_match_count = max(join.match_count for join in candidates)
    candidates = [join for join in candidates if join.match_count >= max_match_count / 2]

    best = max(candidates, key=lambda join: (join.is_one_to_one, join.match_count))
    conflicting = [join for join in candidates if join is not best and join.is_one_to_one and join.contradicts(best)]
    if conflicting:
        raise _conflicting_joins_error([best, *conflicting], predictions, references.source)
    return best


def _join_within_table(predictions: CaptionSource, references: References) -> Join:
    """Joins a table that holds both sides.

    Each record has its own references, so a key only says which records belong to one image. The first key that gives
    no image two different predictions is taken.
    """
    joins = []
    for key in _grouping_keys(references.source):
        images = references.images(key)
        join = Join(
            predictions,
            prediction_key=images.id_key,
            reference_key=images.id_key,
            images=images,
            matched_images=images.image_indices,
        )
        if join.is_one_to_one:
            return join
        joins.append(join)
    # The caller reports this join's duplicate predictions.
    return joins[0]


def _grouping_keys(source: CaptionSource) -> list[Key]:
    """Returns the keys that may say which of a table's records belong to one image, likeliest first."""
    keys = source.keys.candidates
    if has_image_key(source):
        return keys[:1]

    id_keys = []
    for key in keys:
        if key.kind is not KeyKind.UNNAMED and not _is_row_number(key) and None not in key.values:
            id_keys.append(key)
    if id_keys:
        return id_keys
    return [*keys, position_key(len(source.table))]


def _candidate_joins(predictions: CaptionSource, references: References, split: str | None) -> list[Join]:
    joins = []
    for prediction_key in predictions.keys.candidates:
        for reference_key in _most_similar_first(references.source.keys.candidates, prediction_key):
            join = _try_join(predictions, prediction_key, references, reference_key, split)
            if join is None:
                continue
            joins.append(join)

            # After a perfect match of image keys, the references' other ids mean something else, as in COCO's and
            # Karpathy's files.
            matches_all = join.match_count == len(join.matched_images)
            if join.is_exact and matches_all and join.has_matching_image_keys:
                break
    return joins


def _most_similar_first(keys: Sequence[Key], target: Key) -> list[Key]:
    """Sorts the keys so that those with the target's name come first, and then those of its kind."""
    return sorted(keys, key=lambda key: (not _have_same_name(key, target), key.kind is not target.kind))


def _have_same_name(first: Key, second: Key) -> bool:
    return normalize_column_name(first.name) == normalize_column_name(second.name)


def _is_row_number(key: Key) -> bool:
    """Returns whether the key is the records' position, or a column whose name says that it numbers the rows."""
    return key.kind is KeyKind.POSITION or (key.kind is KeyKind.ID and is_row_number_name(key.name))


def _is_consecutive_row_number(key: Key) -> bool:
    """Returns whether the key is a row number that counts up without gaps, and so says no more than the order."""
    return _is_row_number(key) and key.is_row_counter


def _try_join(
    predictions: CaptionSource, prediction_key: Key, references: References, reference_key: Key, split: str | None
) -> Join | None:
    """Returns the join on these two keys, or None if they cannot be identifying the same things."""
    if not has_image_key(references.source) and None in reference_key.values:
        return None
    images = references.images(reference_key)
    if split:
        split = normalize_split_name(split)

    predictions_are_numbered = _is_consecutive_row_number(prediction_key)
    references_are_numbered = _is_consecutive_row_number(reference_key)
    if predictions_are_numbered and references_are_numbered:
        return _join_by_position(predictions, prediction_key, images, reference_key, split)

    if predictions_are_numbered or references_are_numbered:
        other_key = reference_key if predictions_are_numbered else prediction_key
        if KeyKind.POSITION in (prediction_key.kind, reference_key.kind):
            if other_key.is_row_counter and _may_be_row_number(other_key):
                return _join_by_position(predictions, prediction_key, images, reference_key, split)
            return None
        # The keys of a dict or a Series may be an index into the other side's rows.
        if other_key.name != KEY_COLUMN and not _may_be_row_number(other_key):
            return None

    return _join_by_value(predictions, prediction_key, images, reference_key, split)


def _may_be_row_number(key: Key) -> bool:
    """Returns whether the key may be matched with row numbers. Real ids may not, since they can be equal by chance."""
    counts_from_zero = key.is_row_counter and str(key.values[0]) == "0"
    return _is_row_number(key) or counts_from_zero


def _join_by_position(
    predictions: CaptionSource, prediction_key: Key, images: MergedImages, reference_key: Key, split: str | None
) -> Join | None:
    """Matches the nth prediction with the nth record of the references, or returns None if that would be unsafe."""
    # If the references have real ids, their order means nothing, unless both sides have the same numbering column.
    if images.id_key is not reference_key and not _have_same_name(prediction_key, reference_key):
        return None

    matched_images = [image for image in images.image_indices if not split or images.rows[image].split == split]
    if len(matched_images) != len(prediction_key.values):
        return None
    return Join(predictions, prediction_key, reference_key, images, matched_images)


def _join_by_value(
    predictions: CaptionSource, prediction_key: Key, images: MergedImages, reference_key: Key, split: str | None
) -> Join | None:
    """Matches records whose keys have the same value, or returns None if the references' key identifies captions."""
    image_by_id = _index_images(images, reference_key, split)
    has_more_ids_than_images = len(image_by_id) > len(images.rows)
    is_image_key = reference_key.kind in _IMAGE_KEY_KINDS
    if has_more_ids_than_images and not is_image_key and not _have_same_name(prediction_key, reference_key):
        return None

    prediction_ids = [None if value is None else str(value) for value in prediction_key.values]
    matches = match_names(prediction_ids, image_by_id)
    return Join(
        predictions, prediction_key, reference_key, images, matched_images=matches.positions, is_exact=matches.by_id
    )


def _index_images(images: MergedImages, key: Key, split: str | None) -> dict[str, int | None]:
    """Maps each of the key's values in the split to its image's index, or to None if two images share the value."""
    image_by_id: dict[str, int | None] = {}
    distinct_records = dict.fromkeys(zip(key.values, images.image_indices, strict=True))
    for value, image in distinct_records:
        if value is None or (split and images.rows[image].split != split):
            continue
        image_id = str(value)
        if image_by_id.setdefault(image_id, image) != image:
            image_by_id[image_id] = None
    return image_by_id


def _is_superseded(join: Join, candidates: Sequence[Join]) -> bool:
    """Returns whether this is a join by row number, and a join by real ids should be used instead.

    Row numbers match whatever the order of the images, so they count only where nothing else identifies the images.
    """
    if not join.is_by_row_number:
        return False

    id_joins = [other for other in candidates if not other.is_by_row_number]
    if join.has_row_number_key:
        return any(other.match_count > 0 or other.has_matching_image_keys for other in id_joins)

    # These keys only look like row numbers and may be real ids, so it takes a good join on two other keys.
    for other in id_joins:
        if other.prediction_key is join.prediction_key or other.reference_key is join.reference_key:
            continue
        if other.match_count >= join.match_count / 2 or other.has_matching_image_keys:
            return True
    return False


def _conflicting_joins_error(joins: Sequence[Join], predictions: CaptionSource, references: CaptionSource) -> DataError:
    descriptions = []
    for join in joins:
        records = zip(join.prediction_key.values, join.matched_images, strict=True)
        example = next(value for value, image in records if image is not None)
        descriptions.append(
            f"{join.prediction_key} with {join.reference_key}, such as {example!r:.80}: {join.match_count:,} match"
        )
    return DataError(
        f"{predictions.name} and {references.name} can be paired in ways that contradict each other:"
        f"{format_indented_list(descriptions)}\n"
        f"Say which column names the image with {format_option('id-column')}, twice if the files differ."
    )


def _no_join_error(predictions: CaptionSource, references: CaptionSource) -> DataError:
    if _has_no_ids(predictions) and _has_no_ids(references):
        return DataError(
            f"There are {len(predictions.table):,} predictions and {len(references.table):,} lists of references, and "
            "no ids. Give one list of references for each prediction, "
            f"or name a column with {format_option('id-column')}."
        )

    if _has_no_ids(predictions) or _has_no_ids(references):
        cause = "A plain list of captions has no ids."
    else:
        cause = "No column of ids is in both."
    descriptions = [_describe_keys(predictions), _describe_keys(references)]
    return DataError(
        f"{cause} Give predictions and references both without ids, or both with:{format_indented_list(descriptions)}\n"
        f"To name a column of ids, give {format_option('id-column')}."
    )


def _has_no_ids(source: CaptionSource) -> bool:
    return all(_is_row_number(key) for key in source.keys.candidates)


def _describe_keys(source: CaptionSource) -> str:
    keys = [f"{key}, such as {key.values[0]!r:.60}" for key in source.keys.candidates]
    return f"{source.name} has {', '.join(keys)}"
