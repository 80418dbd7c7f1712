"""An immutable set of reference captions, named by the hash of its content."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from capcritic.common.errors import DataError, RequestError
from capcritic.common.tokenizer import TRAINING_TOKENIZER, spacer
from capcritic.reward_server.cider import CiderIndex, build_index
from capcritic.reward_server.image_ids import ImageIds
from capcritic.reward_server.sequences import Sequences, characters_of, words_of

if TYPE_CHECKING:
    from capcritic.reward_server.hinge.ranking import Ranking
    from capcritic.reward_server.own_rewards import OwnRewards


@dataclass(frozen=True)
class ReferenceSet:
    name: str
    tokenizer: str
    image_ids: ImageIds
    cider: CiderIndex
    """BLEU reads its n-grams too, and every metric its `image_starts`."""
    words: Sequences
    characters: Sequences | None
    """For chrF."""
    ranking: "Ranking | None" = None
    """For the hinge reward."""
    own: "OwnRewards | None" = None
    """Only a run gives its sets these, in its own pool."""

    @classmethod
    def build(
        cls,
        references: Mapping[str, Sequence[str]],
        tokenizer: str = TRAINING_TOKENIZER,
        idf: Self | None = None,
        *,
        name: str | None = None,
        for_chrf: bool = True,
    ) -> Self:
        """From raw text. CIDEr-D takes its document frequencies from the set `idf`, or else from this one.

        A set that is used once is built sooner with any `name`, in place of its content's hash.
        """
        if not references:
            raise DataError("A reference set needs at least one image.")
        image_ids = sorted(references)
        for image_id in image_ids:
            if not references[image_id]:
                raise DataError(f"Image {image_id} has no references.")
        raw = [references[image_id] for image_id in image_ids]
        name = (
            name or hashlib.sha256(json.dumps([tokenizer, idf and idf.name, image_ids, raw]).encode()).hexdigest()[:32]
        )
        spaced = [[*map(spacer(tokenizer), captions)] for captions in raw]
        ended = np.ones(sum(map(len, raw)), np.bool_)
        return cls(
            name=name,
            tokenizer=tokenizer,
            image_ids=ImageIds(image_ids),
            cider=build_index(spaced, idf.cider.idf if idf else None),
            words=words_of([*chain.from_iterable(spaced)], ended),
            characters=characters_of([*chain.from_iterable(raw)], ended) if for_chrf else None,
        )

    def with_ranking(self, ranking: "Ranking") -> Self:
        return replace(self, name=hashlib.sha256((self.name + ranking.name).encode()).hexdigest()[:32], ranking=ranking)

    @property
    def nbytes(self) -> int:
        """The size of the n-gram rewards' flat arrays."""
        index = self.cider
        arrays = (
            *index.references,
            index.image_starts,
            *index.idf,
            index.inverse_norms,
            *self.words,
        )
        return sum(array.nbytes for array in arrays) + sum(array.nbytes for array in self.characters or ())

    def numbers_of(self, image_ids: Sequence[str]) -> NDArray[np.int64]:
        try:
            return self.image_ids.numbers_of(image_ids)
        except KeyError as error:
            raise RequestError(
                f"Image {error.args[0]} is not in reference set {self.name}, "
                f"which has ids such as {self.image_ids.first!r}."
            ) from None
