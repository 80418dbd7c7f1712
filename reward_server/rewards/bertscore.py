"""Computes BERTScore (Zhang et al., 2020)."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from capcritic.common.settings import Settings
from capcritic.common.tokenizer import normalize_nfc
from capcritic.embedder.judges import TokenModel
from capcritic.embedder.serving.models import Model, Vectors
from capcritic.reward_server.rewards.base import FloatArray, Reward, Scores, combine_fingerprints
from capcritic.reward_server.rewards.batch import Batch
from capcritic.reward_server.rewards.traits import Traits
from capcritic.reward_server.sets.caption_set import CaptionSet

# The paper's authors chose these layers on WMT16.
_DEFAULT_LAYER_BY_MODEL = {
    "roberta-large": 17,
    "roberta-base": 10,
    "bert-base-uncased": 9,
    "bert-base-multilingual-cased": 9,
    "distilbert-base-uncased": 5,
    "xlm-roberta-base": 9,
}
_SPECIAL_TOKENS_PER_TEXT = 2  # Every text has a start token and an end token.


class BertScore(Reward):
    """BERTScore measures how close a caption's tokens are in meaning to a reference's, from 0 to 1.

    Each token is matched with the other text's nearest token, by the cosine of their contextual embeddings. The value
    is the F-score of those cosines, and `precision` and `recall` are reported as parts.
    """

    class Settings(Settings):
        model: str = Field(default="FacebookAI/roberta-large", min_length=1)
        """The name or path of a transformers text encoder."""
        layer: int | None = Field(default=None, ge=1)
        """The layer whose hidden states are compared. The default is the layer that the paper chose for the model."""

        @property
        def chosen_layer(self) -> int:
            """The layer that was set, or else the model's default layer, or 0 if the model has no default."""
            if self.layer:
                return self.layer
            without_revision = self.model.partition("@")[0]
            without_owner = without_revision.rpartition("/")[2]
            return _DEFAULT_LAYER_BY_MODEL.get(without_owner, 0)

        @model_validator(mode="after")
        def _require_layer(self) -> Self:
            if not self.chosen_layer:
                raise ValueError(f"give bertscore.layer too. It is known only for {', '.join(_DEFAULT_LAYER_BY_MODEL)}")
            return self

    needs = ("references",)

    @property
    def models(self) -> list[TokenModel]:
        return [TokenModel(name=self.settings.model, layer=self.settings.chosen_layer, setting="bertscore.model")]

    @property
    def traits(self) -> Traits:
        cited_model = f"{self.settings.model}_L{self.settings.chosen_layer}"
        return Traits(title="BERTScore", cited_model=cited_model, reads_tokens=False, needs_kl_penalty=True)

    def fingerprint(self, of_models: Sequence[str]) -> str:
        return combine_fingerprints([*of_models, "bertscore 1"])

    def recurring(self, data: CaptionSet) -> list[tuple[Model, Iterator[str]]]:
        references = chain.from_iterable(data.as_written or data.references)
        return [(self.models[0], map(normalize_nfc, references))]

    def score(self, batch: Batch, state: None) -> Scores:
        precision, recall, f_score = _best_scores(batch, self.models[0]).T
        return Scores(f_score, parts={"precision": precision, "recall": recall})


def _best_scores(batch: Batch, model: TokenModel) -> FloatArray:
    """Returns a row of precision, recall and F-score for each caption.

    As in the authors' package, each of the three is the highest that any reference gives.
    """
    scores = np.zeros((len(batch.captions), 3))
    for rows in batch.slices():
        distinct_references = list(dict.fromkeys(chain.from_iterable(batch.references[row] for row in rows)))
        caption_inputs = [normalize_nfc(batch.captions[row]) for row in rows]
        reference_inputs = [normalize_nfc(reference) for reference in distinct_references]

        vectors = batch.models.encode(model, caption_inputs, reference_inputs)
        vectors_by_reference = dict(zip(distinct_references, vectors[len(rows) :], strict=True))

        for row, caption_vectors in zip(rows, vectors[: len(rows)], strict=True):
            pair_scores = [_score_pair(caption_vectors, vectors_by_reference[text]) for text in batch.references[row]]
            scores[row] = np.max(pair_scores, axis=0)
    return scores


def _score_pair(caption: Vectors, reference: Vectors) -> tuple[float, float, float]:
    """Returns precision, recall and F-score, from the unit vectors of two texts' tokens.

    A token can be matched with the other text's start or end token, but those two are left out of the means.
    """
    if min(len(caption), len(reference)) <= _SPECIAL_TOKENS_PER_TEXT:
        return 0, 0, 0

    cosines = caption @ reference.T
    precision = float(cosines[1:-1].max(axis=1).mean())
    recall = float(cosines[:, 1:-1].max(axis=0).mean())
    f_score = 2 * precision * recall / (precision + recall) if min(precision, recall) > 0 else 0
    return precision, recall, f_score
