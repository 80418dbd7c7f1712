"""BERTScore (Zhang et al., 2020): each token is matched with the nearest token of the other text."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from capcritic.common.settings import Settings
from capcritic.common.tokenizer import with_accents_joined
from capcritic.embedder.judges import TokenModel
from capcritic.embedder.serving.models import Model, Vectors
from capcritic.reward_server.rewards.base import Batch, Reward, Scores, Table, combined
from capcritic.reward_server.rewards.traits import Traits
from capcritic.reward_server.sets.caption_set import CaptionSet

# Those that the paper's authors chose on WMT16.
_LAYERS = {
    "roberta-large": 17,
    "roberta-base": 10,
    "bert-base-uncased": 9,
    "bert-base-multilingual-cased": 9,
    "distilbert-base-uncased": 5,
    "xlm-roberta-base": 9,
}


class BertScore(Reward):
    class Settings(Settings):
        model: str = Field(default="FacebookAI/roberta-large", min_length=1)
        layer: int | None = Field(default=None, ge=1)

        @property
        def chosen_layer(self) -> int:
            return self.layer or _LAYERS.get(self.model.partition("@")[0].rpartition("/")[2], 0)

        @model_validator(mode="after")
        def _has_a_layer(self) -> Self:
            if not self.chosen_layer:
                raise ValueError(f"give bertscore.layer too. It is known only for {', '.join(_LAYERS)}")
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
        return combined([*of_models, "bertscore 1"])

    def recurring(self, data: CaptionSet) -> list[tuple[Model, Iterator[str]]]:
        references = chain.from_iterable(data.as_written or data.references)
        return [(self.models[0], map(with_accents_joined, references))]

    def score(self, batch: Batch, state: None) -> Scores:
        precision, recall, f_measure = _best_scores(batch, self.models[0]).T
        return Scores(f_measure, parts={"precision": precision, "recall": recall})


def _best_scores(batch: Batch, model: TokenModel) -> Table:
    """Precision, recall and F. As in the authors' package, each is the highest that any reference gives."""
    scores = np.zeros((len(batch.captions), 3))
    for rows in batch.slices():
        references = [*dict.fromkeys(text for row in rows for text in batch.references[row])]
        captions = [with_accents_joined(batch.captions[row]) for row in rows]
        vectors = batch.models.encode(model, captions, [*map(with_accents_joined, references)])
        by_text = dict(zip(references, vectors[len(rows) :], strict=True))
        for row, own in zip(rows, vectors, strict=False):
            scores[row] = np.max([_scores(own, by_text[text]) for text in batch.references[row]], axis=0)
    return scores


def _scores(caption: Vectors, reference: Vectors) -> tuple[float, float, float]:
    """The start and end tokens can be matched with, but do not count themselves."""
    if min(len(caption), len(reference)) <= 2:
        return 0, 0, 0
    cosines = caption @ reference.T
    precision, recall = float(cosines[1:-1].max(1).mean()), float(cosines[:, 1:-1].max(0).mean())
    return precision, recall, 2 * precision * recall / (precision + recall) if min(precision, recall) > 0 else 0
