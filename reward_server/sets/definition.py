"""All that defines a reference set, and its stored form. Everything else is rebuilt from this."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel

from capcritic.common.errors import StorageError
from capcritic.common.files import parse_record
from capcritic.reward_server.evaluation.pairing import Source, images_of_split
from capcritic.reward_server.hinge.settings import RankingSettings
from capcritic.reward_server.hinge.space import ImageVectors


class _Header(BaseModel):
    format_version: int = 1
    references: dict[str, list[str]]
    tokenizer: str
    hinge: RankingSettings
    ranked_as: str | None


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
        header = {
            "format_version": _Header.model_fields["format_version"].default,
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
        return cls(header.references, header.tokenizer, header.hinge, images, header.ranked_as)


def name_of(stored: bytes) -> str:
    return hashlib.sha256(stored).hexdigest()[:32]


def references_of(source: Source, split: str | None) -> dict[str, list[str]]:
    return {str(row.label): row.captions for row in images_of_split(source, split)}
