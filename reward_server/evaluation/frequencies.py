"""Another corpus's document frequencies, for the CIDEr of a few images."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from capcritic.reward_server.evaluation.corpus import numbered_set
from capcritic.reward_server.reference_set import ReferenceSet


@dataclass(frozen=True)
class Frequencies:
    references: ReferenceSet
    digest: str

    @classmethod
    def of(cls, captions: Sequence[Sequence[str]], tokenizer: str, built: ReferenceSet | None = None) -> Self:
        """`built` is the set of these very captions, where there is one already."""
        return cls(built or numbered_set(captions, tokenizer), digest_of(captions))


def digest_of(references: Iterable[Sequence[str]]) -> str:
    """The same for the same captions, whatever the file's format, ids and order."""
    images = sorted("\0".join(sorted(texts)) for texts in references)
    return hashlib.sha256("\0\0".join(images).encode(errors="surrogatepass")).hexdigest()[:12]
