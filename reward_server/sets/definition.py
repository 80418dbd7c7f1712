"""All that defines a reference set, and its stored form. Everything else is rebuilt from this."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel

from capcritic.common.completions import bare_references, may_hold_tags
from capcritic.common.errors import DataError, StorageError
from capcritic.common.files import parse_record
from capcritic.common.readers.rows import Row
from capcritic.common.tokenizer import tokenizer_for
from capcritic.reward_server.hinge.settings import RankingSettings
from capcritic.reward_server.hinge.space import ImageVectors


class _Header(BaseModel):
    format_version: int = 2
    references: dict[str, list[str]]
    tokenizer: str
    hinge: RankingSettings
    ranked_as: str | None
    verbatim: bool = False
    """Its markers are meant to stay. Otherwise they go when it is read, as do blank references."""


@dataclass(frozen=True)
class SetDefinition:
    references: Mapping[str, Sequence[str]]
    tokenizer: str
    hinge: RankingSettings = field(default_factory=RankingSettings)
    image_vectors: ImageVectors | None = None
    """In the order of `references`."""
    ranked_as: str | None = None
    """The set whose space and bank the hinge reward uses, as a validation split uses the training split's."""

    def to_bytes(self) -> bytes:
        """A line of JSON, then the vectors as little-endian float32. The order of the images changes nothing."""
        # A set's name is the hash of these bytes, so one that needs nothing of version 2 is written as version 1.
        header: dict[str, object] = {"format_version": 1}
        if _cleaned(self.references):
            header = {"format_version": 2, "verbatim": True}
        header |= {
            "references": dict(self.references),
            "tokenizer": self.tokenizer,
            "hinge": self.hinge.model_dump(),
            "ranked_as": self.ranked_as,
        }
        line = json.dumps(header, sort_keys=True, separators=(",", ":")).encode() + b"\n"
        if self.image_vectors is None:
            return line
        image_ids = list(self.references)
        order = sorted(range(len(image_ids)), key=image_ids.__getitem__)
        return line + self.image_vectors[order].astype("<f4", copy=False).tobytes()

    @classmethod
    def from_bytes(cls, name: str, stored: bytes) -> Self:
        if name_of(stored) != name:
            raise StorageError(f"Reference set {name} is damaged in its store. Create it again.")
        end = stored.index(b"\n")
        header = parse_record(_Header, stored[:end], Path(f"Reference set {name}"))
        vectors = np.frombuffer(stored[end + 1 :], "<f4").reshape(len(header.references), -1)
        images = vectors if vectors.size else None
        references = header.references if header.verbatim else header.references | _cleaned(header.references)
        return cls(references, header.tokenizer, header.hinge, images, header.ranked_as)


def name_of(stored: bytes) -> str:
    return hashlib.sha256(stored).hexdigest()[:32]


def references_of(rows: Iterable[Row]) -> dict[str, list[str]]:
    references: dict[str, list[str]] = {}
    for row in rows:
        if references.setdefault(str(row.label), row.captions) is not row.captions:
            raise DataError(
                f"{row.place}: id {row.label} is in several splits. Take one of them, with --split (split=)."
            )
    return references


def suited_tokenizer(references: Mapping[str, Sequence[str]], asked: str) -> str:
    return tokenizer_for(chain.from_iterable(references.values()), asked)


def _cleaned(references: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Only the images whose references have markers or blanks, and something else too."""
    suspect = {
        key: texts
        for key, texts in references.items()
        if may_hold_tags("".join(texts)) or not all(map(str.strip, texts))
    }
    return {key: bare for key, texts in suspect.items() if (bare := bare_references(texts)) and bare != list(texts)}
