"""What users of sentence vectors need to know: which encoder, and how to ask. No torch, so reward actors stay light."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from capcritic.common.settings import Settings

# [texts, layers, size]
Vectors = NDArray[np.float32]


class SentenceSettings(Settings):
    encoder: str = Field(default="sentence-transformers/all-MiniLM-L6-v2", min_length=1)
    layers: int = Field(default=1, ge=1, le=128)
    word_vectors: str | None = Field(default=None, min_length=1)
    infersent_version: Literal[1, 2] | None = None

    @model_validator(mode="after")
    def _infersent_is_whole(self) -> Self:
        is_state_dict = Path(self.encoder).suffix.lower() in (".pkl", ".pickle", ".pt", ".pth")
        if is_state_dict or self.word_vectors or self.infersent_version:
            if not (self.word_vectors and self.infersent_version):
                raise ValueError("InferSent needs encoder (its state dict), word_vectors and infersent_version")
            if self.layers != 1:
                raise ValueError("InferSent has one layer, so layers must be 1")
        return self


@dataclass(frozen=True)
class ServerPlan:
    """All that it takes to start an embedding server, or to start it again."""

    settings: SentenceSettings
    fingerprint: str
    """Of the encoder. A server that would load other weights refuses to start."""
    device: str
    replicas: int
    cache_mib: int
    """Of all replicas together."""
    shared: Path | str | None = field(default=None, repr=False)
    """A folder, or Redis's URL, where up to as much again of references' vectors is kept for other servers."""


class Embedder(Protocol):
    def embed(self, samples: Sequence[str], references: Sequence[str] = ()) -> Vectors:
        """A row for each sample, then for each reference. References come again, so they are cached for longest."""
