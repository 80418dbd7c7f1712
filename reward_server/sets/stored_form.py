"""A set as it is stored: all that defines it. What its rewards read is rebuilt from this."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from capcritic.common.completions import bare_references
from capcritic.common.completions.markers import may_hold_markers
from capcritic.common.completions.setting import TAGS
from capcritic.common.errors import StorageError
from capcritic.common.files import parse_record
from capcritic.common.photos import Photo
from capcritic.reward_server.sets.caption_set import CaptionSet


class _Header(BaseModel, extra="allow"):
    """Any other field is the table of a reward's settings."""

    format_version: int = 3
    references: dict[str, list[str]]
    tokenizer: str
    ranked_as: str | None
    verbatim: bool = False
    """Its markers are meant to stay. Otherwise they go when it is read, as do blank references."""
    photos: dict[str, tuple[str, int]] = Field(default_factory=dict)
    """Each one's digest, and its size. That is 0 for a file of the operator's, which is not copied."""
    columns: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """The columns that rewards ask for, by name, and each one's values by image id."""


def to_bytes(data: CaptionSet) -> bytes:
    """A line of JSON, the vectors as little-endian float32, then the photos. The images' order changes nothing."""
    references = dict(zip(data.ids, data.references, strict=True)) if data.references else {}
    order = sorted(range(len(data.ids)), key=data.ids.__getitem__)
    photos = {data.ids[at]: data.photos[at] for at in order} if data.photos else {}
    listed = {image_id: (photo.digest, len(photo.content or b"")) for image_id, photo in photos.items()}
    # A set's name is the hash of these bytes, so one that needs nothing of version 2 is written as version 1.
    newer = {key: value for key, value in {"verbatim": bool(_cleaned(references)), "photos": listed}.items() if value}
    header = {"format_version": 2 if newer else 1, **newer, **data.settings, "references": references}
    if data.columns:
        header["format_version"] = 3
        header["columns"] = {name: dict(zip(data.ids, values, strict=True)) for name, values in data.columns.items()}
    header |= {"tokenizer": data.tokenizer, "ranked_as": data.ranked_as}
    line = json.dumps(header, sort_keys=True, separators=(",", ":")).encode() + b"\n"
    vectors = b"" if data.image_vectors is None else data.image_vectors[order].astype("<f4", copy=False).tobytes()
    return b"".join([line, vectors, *(photo.content or b"" for photo in photos.values())])


def from_bytes(name: str, stored: bytes, files: Mapping[str, Photo] | None = None) -> CaptionSet:
    """`files` are the operator's photos, by digest. A set that names others has no photos here."""
    if name_of(stored) != name:
        raise StorageError(f"Reference set {name} is damaged in its store. Create it again.")
    end = stored.index(b"\n")
    header = parse_record(_Header, stored[:end], Path(f"Reference set {name}"))
    ids, sizes = [*(header.references or header.photos)], [size for _, size in header.photos.values()]
    starts = [*accumulate(sizes, initial=len(stored) - sum(sizes))]
    vectors = np.frombuffer(stored[end + 1 : starts[0]], "<f4").reshape(len(ids), -1)
    photos = [
        Photo(digest, content=stored[start : start + size]) if size else (files or {}).get(digest)
        for (digest, size), start in zip(header.photos.values(), starts, strict=False)
    ]
    references = header.references if header.verbatim else header.references | _cleaned(header.references)
    columns = {}
    for column, value_by_id in header.columns.items():
        columns[column] = [value_by_id[image_id] for image_id in ids]
    return CaptionSet(
        ids,
        [*references.values()],
        [*filter(None, photos)] if all(photos) else (),
        header.tokenizer,
        image_vectors=vectors if vectors.size else None,
        columns=columns,
        settings=header.model_extra or {},
        ranked_as=header.ranked_as,
        name=name,
    )


def name_of(stored: bytes) -> str:
    return hashlib.sha256(stored).hexdigest()[:32]


def named(data: CaptionSet) -> CaptionSet:
    """By the hash of its content."""
    return replace(data, name=name_of(to_bytes(data)))


def _cleaned(references: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Only the images whose references have markers or blanks, and something else too.

    The stored format fixes what is cut here, so that a set has the same references in every release.
    """
    cleaned = {}
    for image_id, texts in references.items():
        if may_hold_markers("".join(texts)) or not all(map(str.strip, texts)):
            bare = bare_references(texts, TAGS)
            if bare and bare != list(texts):
                cleaned[image_id] = bare
    return cleaned
