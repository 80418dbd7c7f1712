"""A request for a reference set, checked and turned into the set."""

import base64
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from capcritic.common.deadline import check_deadline
from capcritic.common.errors import DataError, listed, needs_extra
from capcritic.common.photos import Photo
from capcritic.common.readers import read_references
from capcritic.common.readers.documents import table_of_pairs
from capcritic.common.settings import validated
from capcritic.common.tokenizer import tokenizer_for
from capcritic.embedder.serving.models import Vectors
from capcritic.reward_server.http import limits
from capcritic.reward_server.http.bodies import NewSet
from capcritic.reward_server.http.catalog import ServiceSettings
from capcritic.reward_server.rewards import calls
from capcritic.reward_server.rewards.own import is_own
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
    tables = _set_settings(asked, server, has_image_vectors=vectors is not None)
    tokenizer = server.tokenizer if asked.tokenizer is None else asked.tokenizer
    photos = _checked_photos(asked.images or {}, asked.references)
    if not asked.references:
        data = CaptionSet([*photos], (), [*photos.values()], tokenizer_for([], tokenizer), settings=tables)
        return _with_columns(data, asked.columns or {}), []
    told: list[str] = []
    rows = read_references(
        table_of_pairs(asked.references.items(), "references"), asked.reading(server.extract), told=told
    )
    data = set_of(rows, tokenizer, image_vectors=vectors, settings=tables, ranked_as=asked.ranked_as)
    data = replace(data, photos=photos_of(rows, None, photos) if photos else ())
    return _with_columns(data, asked.columns or {}), told[1:]


def _set_settings(request: NewSet, server: ServiceSettings, has_image_vectors: bool) -> dict[str, dict[str, Any]]:
    """Returns the per-set settings by reward: the server's, with those that the request chooses in their place."""
    tables = set_tables(server.rewards)
    requested = request.model_dump(include=set(tables), exclude_unset=True)
    for name, table in (request.reward_settings or {}).items():
        if name not in tables or not is_own(name):
            raise DataError(
                f"reward_settings: the operator serves no reward {name!r} with settings that a set chooses."
            )
        unknown = sorted(table.keys() - tables[name].keys())
        if unknown:
            raise DataError(
                f"reward_settings: a set chooses {listed(list(tables[name]))} of {name}, not {listed(unknown)}."
            )
        requested[name] = table

    rewards = {**BUILT_IN, **server.rewards}
    for name, table in tables.items():
        table.update(calls.settings_for_upload(rewards[name], requested.get(name) or {}, has_image_vectors))
        if is_own(name):
            # A wrong value must fail now, and not in each later request for the stored set.
            validated(rewards[name].Settings, {**dict(rewards[name].settings), **table}, name)
    return tables


def _with_columns(data: CaptionSet, columns: Mapping[str, Mapping[str, Any]]) -> CaptionSet:
    values_by_column = {}
    for name, value_by_id in columns.items():
        unmatched = sorted(value_by_id.keys() ^ data.ids)
        if unmatched:
            raise DataError(f"columns.{name} must have the set's ids, but only one of them has {listed(unmatched)}.")
        values_by_column[name] = [value_by_id[image_id] for image_id in data.ids]
    return replace(data, columns=values_by_column)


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
