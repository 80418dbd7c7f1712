"""A request for a reference set, checked and turned into its definition."""

import base64
from collections.abc import Collection, Mapping

import numpy as np

from capcritic.common.completions import Extract
from capcritic.common.errors import DataError, listed
from capcritic.common.readers import read_references
from capcritic.common.readers.documents import table_of_pairs
from capcritic.reward_server.hinge.settings import RankingSettings
from capcritic.reward_server.hinge.space import ImageVectors
from capcritic.reward_server.service import limits
from capcritic.reward_server.service.messages import NewSet
from capcritic.reward_server.sets.definition import SetDefinition, references_of, suited_tokenizer

# Fitting squares a vector's numbers in float32.
_LARGEST_NUMBER = 1e15


def definition_of(
    asked: NewSet, tokenizer: str, hinge: RankingSettings, extract: Extract
) -> tuple[SetDefinition, list[str]]:
    """With notes on what was left out. The other arguments are the server's defaults."""
    characters = sum(len(text) + 1 for texts in asked.references.values() for text in texts)
    if characters > limits.CHARACTERS_PER_SET:
        raise limits.Refusal(413, f"The set has over {limits.CHARACTERS_PER_SET:,} characters of references.")
    vectors = None if asked.image_vectors is None else _matrix(asked.image_vectors, asked.references)
    given = asked.hinge.model_dump(exclude_unset=True) if asked.hinge else {}
    if given.get("bank", 0) > limits.HINGE_BANK or given.get("sample", 0) > limits.HINGE_SAMPLE:
        raise DataError(f"hinge.bank is at most {limits.HINGE_BANK:,}, and hinge.sample {limits.HINGE_SAMPLE:,}.")
    hinge = hinge.model_copy(update={"variant": "text" if vectors is None else "similarity"} | given)
    if hinge.uses_images != (vectors is not None):
        raise DataError("image_vectors go with hinge.variant 'similarity'. Give both or neither.")
    told: list[str] = []
    table = table_of_pairs(asked.references.items(), "references")
    references = references_of(read_references(table, asked.reading(extract), told=told))
    if blank := [image_id for image_id, texts in references.items() if not texts]:
        raise DataError(f"Image(s) {listed(blank)} have no reference with a word in it.")
    chosen = suited_tokenizer(references, tokenizer if asked.tokenizer is None else asked.tokenizer)
    return SetDefinition(references, chosen, hinge, vectors, asked.ranked_as), told[1:]


def _matrix(vectors: Mapping[str, list[float] | str], image_ids: Collection[str]) -> ImageVectors:
    if unmatched := sorted(vectors.keys() ^ image_ids):
        raise DataError(f"image_vectors and references must have the same ids, but only one has {listed(unmatched)}.")
    rows: list[ImageVectors] = []
    for image_id in image_ids:
        given, place = vectors[image_id], f"image_vectors.{image_id}"
        try:
            row = np.frombuffer(base64.b64decode(given, validate=True), "<f4") if isinstance(given, str) else given
        except ValueError:
            raise DataError(f"{place} is not base64 of float32 numbers.") from None
        if not 0 < len(row) <= limits.IMAGE_VECTOR_SIZE:
            raise DataError(f"{place} has {len(row):,} numbers, and must have 1 to {limits.IMAGE_VECTOR_SIZE:,}.")
        if rows and len(row) != len(rows[0]):
            raise DataError(f"{place} has {len(row):,} numbers, and the first image has {len(rows[0]):,}.")
        if not (np.abs(row) <= _LARGEST_NUMBER).all():
            raise DataError(f"{place} holds a number that is not finite, or is beyond {_LARGEST_NUMBER:g}.")
        rows.append(np.asarray(row, np.float32))
    return np.stack(rows)
