"""Converts a reference set to and from the bytes that are stored, and names it by their hash.

The bytes are a header of one line of JSON, then any image vectors as little-endian float32, then any photos' files. The
bytes hold all that defines the set, and the arrays that rewards read are rebuilt from the bytes.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from capcritic.common.completions import extract_reference_captions
from capcritic.common.completions.markers import may_contain_markers
from capcritic.common.completions.setting import TAGS
from capcritic.common.errors import StorageError
from capcritic.common.files import parse_record
from capcritic.common.photos import Photo
from capcritic.reward_server.sets.caption_set import CaptionSet

_VECTOR_DTYPE = "<f4"
_NAME_LENGTH = 32


class _Header(BaseModel, extra="allow"):
    """The first line of a stored set. Any other field is a table of settings, under its reward's name."""

    format_version: int = 3
    references: dict[str, list[str]]
    tokenizer: str
    ranked_as: str | None
    verbatim: bool = False
    """Whether the references are read as they are stored. Otherwise markers and blank references are removed."""
    photos: dict[str, tuple[str, int]] = Field(default_factory=dict)
    """The digest and size in bytes of each photo, by image id. A server's own file is not copied, and has size 0."""
    columns: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """The values of each column that rewards ask for, by column name and then by image id."""


def to_bytes(data: CaptionSet) -> bytes:
    """Returns the set's stored form. The images are sorted by id, so their order in `data` does not change it."""
    order = sorted(range(len(data.ids)), key=data.ids.__getitem__)
    photo_by_id = {data.ids[image]: data.photos[image] for image in order} if data.photos else {}

    header = _make_header(data, photo_by_id)
    sections = [json.dumps(header, sort_keys=True, separators=(",", ":")).encode() + b"\n"]
    if data.image_vectors is not None:
        sections.append(data.image_vectors[order].astype(_VECTOR_DTYPE, copy=False).tobytes())
    for photo in photo_by_id.values():
        sections.append(photo.content or b"")
    return b"".join(sections)


def from_bytes(name: str, stored: bytes, files: Mapping[str, Photo] | None = None) -> CaptionSet:
    """Returns the set that is stored in these bytes. Raises `StorageError` if they do not hash to `name`.

    `files` are the server's own photos, by digest. If the set needs a photo that is not in `files`, the set gets no
    photos at all.
    """
    if content_hash_name(stored) != name:
        raise StorageError(f"Reference set {name} is damaged in its store. Create it again.")

    header_end = stored.index(b"\n")
    header = parse_record(_Header, stored[:header_end], Path(f"Reference set {name}"))
    ids = list(header.references or header.photos)

    photos_start = len(stored) - sum(size for _, size in header.photos.values())
    vectors = np.frombuffer(stored[header_end + 1 : photos_start], _VECTOR_DTYPE).reshape(len(ids), -1)
    photos = _read_photos(header, stored, photos_start, files or {})

    references = header.references
    if not header.verbatim:
        references = references | _cleaned_references(references)

    columns = {}
    for column, value_by_id in header.columns.items():
        columns[column] = [value_by_id[image_id] for image_id in ids]

    return CaptionSet(
        ids=ids,
        references=list(references.values()),
        photos=photos,
        tokenizer=header.tokenizer,
        image_vectors=vectors if vectors.size else None,
        columns=columns,
        settings=header.model_extra or {},
        ranked_as=header.ranked_as,
        name=name,
    )


def content_hash_name(stored: bytes) -> str:
    """Returns the name of a stored set, which is the start of its bytes' SHA-256."""
    return hashlib.sha256(stored).hexdigest()[:_NAME_LENGTH]


def with_content_name(data: CaptionSet) -> CaptionSet:
    """Returns the same set, with the hash of its content as its name."""
    return replace(data, name=content_hash_name(to_bytes(data)))


def _make_header(data: CaptionSet, photo_by_id: Mapping[str, Photo]) -> dict[str, Any]:
    """Returns the header in the oldest format version that can hold the set.

    A set's name is the hash of its bytes, so writing a newer version than it needs would rename it.
    """
    references = dict(zip(data.ids, data.references, strict=True)) if data.references else {}

    header: dict[str, Any] = {"format_version": 1}
    if _cleaned_references(references):
        header["format_version"] = 2
        header["verbatim"] = True
    if photo_by_id:
        header["format_version"] = 2
        header["photos"] = {
            image_id: (photo.digest, len(photo.content or b"")) for image_id, photo in photo_by_id.items()
        }
    header.update(data.settings)
    if data.columns:
        header["format_version"] = 3
        header["columns"] = {name: dict(zip(data.ids, values, strict=True)) for name, values in data.columns.items()}

    header.update(references=references, tokenizer=data.tokenizer, ranked_as=data.ranked_as)
    return header


def _read_photos(header: _Header, stored: bytes, start: int, files: Mapping[str, Photo]) -> Sequence[Photo]:
    """Returns the set's photos, whose stored files begin at `start`.

    Returns no photos if one of the server's own photos is missing from `files`.
    """
    photos = []
    for digest, size in header.photos.values():
        if size:
            photos.append(Photo(digest, content=stored[start : start + size]))
            start += size
        elif digest in files:
            photos.append(files[digest])
        else:
            return ()
    return photos


def _cleaned_references(references: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Removes markers and blank references, and returns only the images that this changes and does not leave empty.

    What is removed here is part of the stored format, so that a set has the same references in every release.
    """
    cleaned = {}
    for image_id, texts in references.items():
        has_a_blank = not all(map(str.strip, texts))
        if has_a_blank or may_contain_markers("".join(texts)):
            cleaned_texts = extract_reference_captions(texts, TAGS)
            if cleaned_texts and cleaned_texts != list(texts):
                cleaned[image_id] = cleaned_texts
    return cleaned
