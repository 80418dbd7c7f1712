"""A request for a reference set, checked and turned into the set."""

import base64
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from capcritic.common.deadline import check_deadline
from capcritic.common.errors import DataError, listed, needs_extra
from capcritic.common.photos import Photo
from capcritic.common.readers import read_references
from capcritic.common.readers.documents import table_of_pairs
from capcritic.common.tokenizer import tokenizer_for
from capcritic.embedder.serving.models import Vectors
from capcritic.reward_server.http import limits
from capcritic.reward_server.http.bodies import NewSet
from capcritic.reward_server.http.catalog import ServiceSettings
from capcritic.reward_server.rewards.registry import BUILT_IN, set_tables
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.reward_server.sets.reading import photos_of, set_of

# Fitting squares a vector's numbers in float32.
_LARGEST_NUMBER = 1e15


def set_asked_for(asked: NewSet, server: ServiceSettings) -> tuple[CaptionSet, list[str]]:
    """With notes on what was left out."""
    if not (asked.references or asked.images):
        raise DataError("references: Field required, unless the set has images.")
    characters = sum(len(text) + 1 for texts in asked.references.values() for text in texts)
    if characters > limits.CHARACTERS_PER_SET:
        raise limits.Refusal(413, f"The set has over {limits.CHARACTERS_PER_SET:,} characters of references.")
    vectors = None if asked.image_vectors is None else _matrix(asked.image_vectors, asked.references)
    tables = set_tables(server.rewards)
    given = asked.model_dump(include={*tables}, exclude_unset=True)
    for name in tables:
        tables[name] |= BUILT_IN[name].for_upload(given.get(name) or {}, vectors is not None)
    tokenizer = server.tokenizer if asked.tokenizer is None else asked.tokenizer
    photos = _checked_photos(asked.images or {}, asked.references)
    if not asked.references:
        return CaptionSet([*photos], (), [*photos.values()], tokenizer_for([], tokenizer), settings=tables), []
    told: list[str] = []
    rows = read_references(
        table_of_pairs(asked.references.items(), "references"), asked.reading(server.extract), told=told
    )
    data = set_of(rows, tokenizer, image_vectors=vectors, settings=tables, ranked_as=asked.ranked_as)
    return replace(data, photos=photos_of(rows, None, photos) if photos else ()), told[1:]


def _checked_photos(photos: Mapping[str, Photo], image_ids: Collection[str]) -> Mapping[str, Photo]:
    """Each is opened now, so that a damaged one does not stop a run later."""
    if photos and image_ids and (unmatched := sorted(photos.keys() ^ image_ids)):
        raise DataError(f"images and references must have the same ids, but only one has {listed(unmatched)}.")
    for image_id, photo in photos.items():
        with needs_extra("models"):
            from capcritic.embedder.images.files import count_pixels, open_image

        check_deadline()
        try:
            if count_pixels(photo) > limits.PIXELS_PER_PHOTO:
                raise limits.Refusal(413, f"images.{image_id:.80} has over {limits.PIXELS_PER_PHOTO:,} pixels.")
            open_image(photo)
        except DataError as error:
            raise DataError(f"images.{image_id:.80}{str(error).removeprefix('A photo')}.") from None
    return photos


def _matrix(vectors: Mapping[str, list[float] | str], image_ids: Collection[str]) -> Vectors:
    if unmatched := sorted(vectors.keys() ^ image_ids):
        raise DataError(f"image_vectors and references must have the same ids, but only one has {listed(unmatched)}.")
    rows: list[Vectors] = []
    for image_id in image_ids:
        given, place = vectors[image_id], f"image_vectors.{image_id}"
        try:
            row = np.frombuffer(base64.b64decode(given, validate=True), "<f4") if isinstance(given, str) else given
        except ValueError:
            raise DataError(f"{place} is not base64 of float32 numbers.") from None
        if not 0 < len(row) <= limits.IMAGE_VECTOR_SIZE:
            raise DataError(f"{place} has {len(row):,} numbers, and must have 1 to {limits.IMAGE_VECTOR_SIZE:,}.")
        if rows and len(row) != len(rows[0]):
            raise DataError(f"{place} has {len(row):,} numbers, and the first image has {len(rows[0]):,}.")
        if not (np.abs(row) <= _LARGEST_NUMBER).all():
            raise DataError(f"{place} holds a number that is not finite, or is beyond {_LARGEST_NUMBER:g}.")
        rows.append(np.asarray(row, np.float32))
    return np.stack(rows)
