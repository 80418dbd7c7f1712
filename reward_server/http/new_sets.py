"""Checks a request to create a reference set, and builds the set from it."""

import base64
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from capcritic.common.deadline import check_deadline
from capcritic.common.errors import DataError, format_name_list, needs_extra
from capcritic.common.photos import Photo
from capcritic.common.readers import read_references
from capcritic.common.readers.documents import table_from_pairs
from capcritic.common.settings import validate_settings
from capcritic.common.tokenizer import choose_tokenizer
from capcritic.embedder.serving.models import Vectors
from capcritic.reward_server.http import limits
from capcritic.reward_server.http.bodies import NewSet
from capcritic.reward_server.http.catalog import ServiceSettings
from capcritic.reward_server.http.limits import HttpError
from capcritic.reward_server.rewards import calls
from capcritic.reward_server.rewards.registry import BUILT_IN, per_set_settings
from capcritic.reward_server.rewards.user_rewards import is_user_reward
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.reward_server.sets.reading import build_caption_set, find_row_photos

# Fitting the hinge reward squares the numbers of an image vector in float32, which must not overflow.
_MAX_VECTOR_VALUE = 1e15


def build_uploaded_set(request: NewSet, server: ServiceSettings) -> tuple[CaptionSet, list[str]]:
    """Returns the set that a request describes, and warnings about anything that was left out of it."""
    _check_size(request)
    image_vectors = None
    if request.image_vectors is not None:
        image_vectors = _stack_image_vectors(request.image_vectors, request.references)
    settings = _set_settings(request, server, has_image_vectors=image_vectors is not None)
    tokenizer = server.tokenizer if request.tokenizer is None else request.tokenizer
    photos = request.images or {}
    _check_photos(photos, request.references)

    # The reader adds a line about what it read, and then any warnings.
    reader_messages: list[str] = []
    if request.references:
        table = table_from_pairs(request.references.items(), "references")
        rows = read_references(table, request.reading_options(server.extract), messages=reader_messages)
        data = build_caption_set(
            rows, tokenizer, image_vectors=image_vectors, settings=settings, ranked_as=request.ranked_as
        )
        data = replace(data, photos=find_row_photos(rows, None, photos) if photos else ())
    else:
        data = CaptionSet(
            ids=list(photos), photos=list(photos.values()), tokenizer=choose_tokenizer([], tokenizer), settings=settings
        )
    return _with_columns(data, request.columns or {}), reader_messages[1:]


def _check_size(request: NewSet) -> None:
    """Raises an error if the set would be empty, or if its references have too many characters."""
    if not (request.references or request.images):
        raise DataError("references: Field required, unless the set has images.")

    characters = 0
    for references in request.references.values():
        # Each reference counts for one more than its length, so that empty ones count too.
        characters += sum(map(len, references)) + len(references)
    if characters > limits.MAX_CHARACTERS_PER_SET:
        raise HttpError(413, f"The set has over {limits.MAX_CHARACTERS_PER_SET:,} characters of references.")


def _set_settings(request: NewSet, server: ServiceSettings, has_image_vectors: bool) -> dict[str, dict[str, Any]]:
    """Returns the per-set settings by reward.

    They are the server's settings, overridden by any that the request chooses.
    """
    tables = per_set_settings(server.rewards)
    requested = request.model_dump(include=set(tables), exclude_unset=True)
    for name, table in (request.reward_settings or {}).items():
        if name not in tables or not is_user_reward(name):
            raise DataError(
                f"reward_settings: the operator serves no reward {name!r} with settings that a set chooses."
            )
        unknown = sorted(table.keys() - tables[name].keys())
        if unknown:
            raise DataError(
                f"reward_settings: a set chooses {format_name_list(list(tables[name]))} of {name}, "
                f"not {format_name_list(unknown)}."
            )
        requested[name] = table

    rewards = {**BUILT_IN, **server.rewards}
    for name, table in tables.items():
        table.update(calls.settings_for_upload(rewards[name], requested.get(name) or {}, has_image_vectors))
        if is_user_reward(name):
            # A wrong value must fail now, and not in each later request for the stored set.
            validate_settings(rewards[name].Settings, {**dict(rewards[name].settings), **table}, name)
    return tables


def _with_columns(data: CaptionSet, columns: Mapping[str, Mapping[str, Any]]) -> CaptionSet:
    """Returns the set with these columns, each of which must have a value for exactly the set's images."""
    values_by_column = {}
    for name, value_by_id in columns.items():
        unmatched = sorted(value_by_id.keys() ^ data.ids)
        if unmatched:
            raise DataError(
                f"columns.{name} must have the set's ids, but only one of them has {format_name_list(unmatched)}."
            )
        values_by_column[name] = [value_by_id[image_id] for image_id in data.ids]
    return replace(data, columns=values_by_column)


def _require_same_ids(field_name: str, by_image_id: Mapping[str, object], reference_ids: Collection[str]) -> None:
    unmatched = sorted(by_image_id.keys() ^ reference_ids)
    if unmatched:
        raise DataError(
            f"{field_name} and references must have the same ids, but only one has {format_name_list(unmatched)}."
        )


def _check_photos(photos: Mapping[str, Photo], reference_ids: Collection[str]) -> None:
    """Decodes every photo, so that a damaged or oversized one fails the upload, and not a training run later."""
    if not photos:
        return
    if reference_ids:
        _require_same_ids("images", photos, reference_ids)
    with needs_extra("models"):
        from capcritic.embedder.images.files import count_pixels, open_image

    for image_id, photo in photos.items():
        check_deadline()
        field_path = f"images.{image_id:.80}"
        try:
            if count_pixels(photo) > limits.MAX_PIXELS_PER_PHOTO:
                raise HttpError(413, f"{field_path} has over {limits.MAX_PIXELS_PER_PHOTO:,} pixels.")
            open_image(photo)
        except DataError as error:
            # The decoder's message starts with "A photo", and the field's path takes the place of those words.
            problem = str(error).removeprefix("A photo")
            raise DataError(f"{field_path}{problem}.") from None


def _stack_image_vectors(vectors: Mapping[str, list[float] | str], reference_ids: Collection[str]) -> Vectors:
    """Returns the vectors as a float32 matrix, with a row for each image in the order of `reference_ids`."""
    _require_same_ids("image_vectors", vectors, reference_ids)

    max_size = limits.MAX_IMAGE_VECTOR_SIZE
    rows: list[Vectors] = []
    for image_id in reference_ids:
        field_path = f"image_vectors.{image_id}"
        row = _decode_vector(vectors[image_id], field_path)
        if not 0 < len(row) <= max_size:
            raise DataError(f"{field_path} has {len(row):,} numbers, and must have 1 to {max_size:,}.")
        if rows and len(row) != len(rows[0]):
            raise DataError(f"{field_path} has {len(row):,} numbers, and the first image has {len(rows[0]):,}.")
        # NaN fails this comparison too.
        if not (np.abs(row) <= _MAX_VECTOR_VALUE).all():
            raise DataError(f"{field_path} holds a number that is not finite, or is beyond {_MAX_VECTOR_VALUE:g}.")
        rows.append(np.asarray(row, np.float32))
    return np.stack(rows)


def _decode_vector(vector: list[float] | str, field_path: str) -> list[float] | Vectors:
    """Returns a vector's numbers, whether it came as a list or as base64 of little-endian float32."""
    if not isinstance(vector, str):
        return vector
    try:
        return np.frombuffer(base64.b64decode(vector, validate=True), "<f4")
    except ValueError:
        raise DataError(f"{field_path} is not base64 of float32 numbers.") from None
