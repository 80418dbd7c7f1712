"""Predictions with their references, ready for the metrics."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from capcritic.common.tokenizer import spacer
from capcritic.reward_server.candidates import Candidates
from capcritic.reward_server.reference_set import ReferenceSet


@dataclass(frozen=True)
class Corpus:
    candidates: Candidates
    references: ReferenceSet
    raw_references: Sequence[Sequence[str]]

    @classmethod
    def build(
        cls,
        captions: Sequence[str],
        references: Sequence[Sequence[str]],
        tokenizer: str,
        idf: ReferenceSet | None = None,
        for_chrf: bool = False,
    ) -> Self:
        """Caption `i` describes the image of `references[i]`."""
        return cls(_candidates(captions, tokenizer), numbered_set(references, tokenizer, idf, for_chrf), references)

    def with_captions(self, captions: Sequence[str]) -> Self:
        """Another system's, for the same images."""
        return replace(self, candidates=_candidates(captions, self.references.tokenizer))

    @cached_property
    def tokenized_references(self) -> list[list[str]]:
        return [[*map(spacer(self.references.tokenizer), texts)] for texts in self.raw_references]


def _candidates(captions: Sequence[str], tokenizer: str) -> Candidates:
    images, ended = np.arange(len(captions), dtype=np.int64), np.ones(len(captions), np.bool_)
    return Candidates(list(captions), images, ended, False, tokenizer)


def numbered_set(
    references: Sequence[Sequence[str]], tokenizer: str, idf: ReferenceSet | None = None, for_chrf: bool = False
) -> ReferenceSet:
    """A set whose images keep their order."""
    numbered = {f"{number:012d}": texts for number, texts in enumerate(references)}
    return ReferenceSet.build(numbered, tokenizer, idf, name="evaluation", for_chrf=for_chrf)
