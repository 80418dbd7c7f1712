"""The captions that a reward is asked to score."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from capcritic.common.tokenizer import spacer

if TYPE_CHECKING:  # `evaluate` would otherwise wait for pydantic, which it does not use.
    from capcritic.embedder.sentences import Embedder


@dataclass(frozen=True)
class Candidates:
    """A request's captions in one flat list, each with the number of its image in the reference set."""

    captions: list[str]
    images: NDArray[np.int64]
    ended: NDArray[np.bool_]
    end_token: bool
    tokenizer: str
    embedder: "Embedder | None" = None
    bad_endings: list[str] | None = None

    @cached_property
    def tokenized(self) -> list[str]:
        return [*map(spacer(self.tokenizer), self.captions)]

    @cached_property
    def with_end_token(self) -> NDArray[np.bool_]:
        """Which captions get it. One with no words does not, or it would earn something for nothing."""
        return self.ended & self.end_token & np.array([bool(text.strip()) for text in self.tokenized], np.bool_)
