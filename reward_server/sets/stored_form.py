"""A set as it is stored: all that defines it. What its rewards read is rebuilt from this."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from capcritic.common.completions import bare_references, may_hold_tags
from capcritic.common.errors import StorageError
from capcritic.common.files import parse_record
from capcritic.reward_server.sets.caption_set import CaptionSet


class _Header(BaseModel, extra="allow"):
    """Any other field is the table of a reward's settings."""

    format_version: int = 2
    references: dict[str, list[str]]
    tokenizer: str
    ranked_as: str | None
    verbatim: bool = False
    """Its markers are meant to stay. Otherwise they go when it is read, as do blank references."""


def to_bytes(data: CaptionSet) -> bytes:
    """A line of JSON, then the vectors as little-endian float32. The order of the images changes nothing."""
    references = dict(zip(data.ids, data.references, strict=True))
    # A set's name is the hash of these bytes, so one that needs nothing of version 2 is written as version 1.
    version = {"format_version": 2, "verbatim": True} if _cleaned(references) else {"format_version": 1}
    header = {**version, **data.settings, "references": references, "tokenizer": data.tokenizer}
    line = json.dumps(header | {"ranked_as": data.ranked_as}, sort_keys=True, separators=(",", ":")).encode() + b"\n"
    if data.image_vectors is None:
        return line
    order = sorted(range(len(data.ids)), key=data.ids.__getitem__)
    return line + data.image_vectors[order].astype("<f4", copy=False).tobytes()


def from_bytes(name: str, stored: bytes) -> CaptionSet:
    if name_of(stored) != name:
        raise StorageError(f"Reference set {name} is damaged in its store. Create it again.")
    end = stored.index(b"\n")
    header = parse_record(_Header, stored[:end], Path(f"Reference set {name}"))
    vectors = np.frombuffer(stored[end + 1 :], "<f4").reshape(len(header.references), -1)
    return CaptionSet.of(
        header.references if header.verbatim else header.references | _cleaned(header.references),
        header.tokenizer,
        image_vectors=vectors if vectors.size else None,
        settings=header.model_extra,
        ranked_as=header.ranked_as,
        name=name,
    )


def name_of(stored: bytes) -> str:
    return hashlib.sha256(stored).hexdigest()[:32]


def named(data: CaptionSet) -> CaptionSet:
    """By the hash of its content. Photos are not stored, but they tell two sets apart."""
    return replace(data, name=name_of(to_bytes(data) + "".join(photo.digest for photo in data.photos).encode()))


def _cleaned(references: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Only the images whose references have markers or blanks, and something else too."""
    suspect = {
        key: texts
        for key, texts in references.items()
        if may_hold_tags("".join(texts)) or not all(map(str.strip, texts))
    }
    return {key: bare for key, texts in suspect.items() if (bare := bare_references(texts)) and bare != list(texts)}
