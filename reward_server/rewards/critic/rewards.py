"""The three rewards. Each is from 0 to 1, and needs nothing but the caption's own references."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np
from pydantic import Field

from capcritic.common.explanations import Explanation
from capcritic.common.sentences import sentences_in
from capcritic.common.settings import Settings
from capcritic.embedder.judges import InferenceModel, WordModel
from capcritic.embedder.serving.models import Model, Precision
from capcritic.reward_server.rewards.base import Batch, Reward, Table, combined
from capcritic.reward_server.rewards.critic.evidence import Amounts, Evidence, amounts_of, gather
from capcritic.reward_server.rewards.critic.explaining import explanation_of
from capcritic.reward_server.rewards.critic.formula import EVEN, Constants, Judgment, support
from capcritic.reward_server.sets.caption_set import CaptionSet


class _Balance(Settings):
    coverage_weight: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="How much `critic`, `soft_match` and `entailment` weigh coverage, and not faithfulness. "
        f"Left out: {EVEN}.",
    )


class SoftMatch(Reward):
    class Settings(Settings):
        encoder: str = Field(default="sentence-transformers/all-MiniLM-L6-v2", min_length=1)
        precision: Precision = "float32"
        own_pooling: bool = True

    Options = _Balance
    # At an even balance, a captioner that is unsure drops true details with the false. Above this, filler can pay.
    options_in_training: ClassVar = {"coverage_weight": 0.65}
    needs = ("references",)
    reads_tokens = False
    reads_sentences = True
    holds_the_text = False  # A weak captioner learns that it is safest to say little, and its grammar slips.
    _table, _constants = "soft_match", Constants()

    @property
    def models(self) -> list[Model]:
        return [self._encoder, *filter(None, [self._classifier])]

    @property
    def _encoder(self) -> WordModel:
        return WordModel(
            name=self.settings.encoder,
            precision=self.settings.precision,
            own_pooling=self.settings.own_pooling,
            setting=f"{self._table}.encoder",
        )

    @property
    def _classifier(self) -> InferenceModel | None:
        return None

    def fingerprint(self, of_models: Sequence[str]) -> str:
        return combined([*of_models, f"{self._table} {self._constants}"])

    def recurring(self, data: CaptionSet) -> list[tuple[Model, Iterator[tuple[str, ...]]]]:
        texts = (text for own in data.references for text in own)
        return [(self._encoder, (sentence.pieces for text in texts for sentence in sentences_in(text)))]

    def score(self, batch: Batch, state: None) -> Table:
        weight = getattr(batch.request, "coverage_weight", None)
        return Judgment.of(self.amounts(batch), self._constants).score(EVEN if weight is None else weight)

    def parts(self, batch: Batch, state: None) -> dict[str, Table]:
        judgment = Judgment.of(self.amounts(batch), self._constants)
        return {"faithfulness": judgment.faithfulness, "coverage": judgment.coverage}

    def explain(self, batch: Batch, state: None) -> list[Explanation]:
        references = ([*filter(sentences_in, batch.data.references[number])] for number in batch.numbers.tolist())
        return [*map(explanation_of, batch.captions, _evidence(batch, self._encoder, self._classifier), references)]

    def amounts(self, batch: Batch) -> Amounts:
        return batch.derived(_amounts, self._encoder, self._classifier)


class Critic(SoftMatch):
    class Settings(SoftMatch.Settings):
        classifier: str = Field(default="cross-encoder/nli-deberta-v3-xsmall", min_length=1)

    _table = "critic"

    @property
    def _classifier(self) -> InferenceModel:
        settings = self.settings
        return InferenceModel(
            name=settings.classifier, precision=settings.precision, setting=f"{self._table}.classifier"
        )


class Entailment(Critic):
    """The critic with the verdicts in the lead. By themselves, they would pay most for "someone is outside"."""

    _table, _constants = "entailment", Constants(words=0.25, phrases=0.1, contradicted=1.5, left_open=0.3)

    def parts(self, batch: Batch, state: None) -> dict[str, Table]:
        return {"support": support(self.amounts(batch))}


def _evidence(batch: Batch, encoder: WordModel, classifier: InferenceModel | None) -> Iterator[Evidence | None]:
    for rows in batch.slices():
        yield from gather(batch, rows, encoder, classifier)


def _amounts(batch: Batch, encoder: WordModel, classifier: InferenceModel | None) -> Amounts:
    rows = [*map(amounts_of, _evidence(batch, encoder, classifier))]
    return Amounts(*np.reshape(rows, (-1, len(Amounts._fields))).T)
