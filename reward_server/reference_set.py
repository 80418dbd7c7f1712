"""An immutable set of reference captions, named by the hash of its content."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from capcritic.common.errors import DataError, RewardError
from capcritic.common.tokenizer import TOKENIZER_NAME
from capcritic.reward_server.cider import CiderIndex, build_index


@dataclass(frozen=True)
class ReferenceSet:
    name: str
    image_numbers: dict[str, int]
    cider: CiderIndex

    @classmethod
    def build(cls, references: Mapping[str, Sequence[str]]) -> Self:
        if not references:
            raise DataError("A reference set needs at least one image.")
        image_ids = sorted(references)
        content = hashlib.sha256(TOKENIZER_NAME.encode())
        for image_id in image_ids:
            if not references[image_id]:
                raise DataError(f"Image {image_id} has no references.")
            content.update(json.dumps([image_id, *references[image_id]]).encode())
        return cls(
            name=content.hexdigest()[:32],
            image_numbers={image_id: number for number, image_id in enumerate(image_ids)},
            cider=build_index([references[image_id] for image_id in image_ids]),
        )

    @property
    def nbytes(self) -> int:
        """The size of the flat arrays."""
        index = self.cider
        return sum(array.nbytes for array in (*index.references, index.image_starts, *index.idf, index.inverse_norms))

    def numbers_of(self, image_ids: Sequence[str]) -> NDArray[np.int64]:
        try:
            return np.array([self.image_numbers[image_id] for image_id in image_ids], np.int64)
        except KeyError as error:
            raise RewardError(f"Image {error.args[0]} is not in reference set {self.name}.") from None
