"""The three rewards. Each is from 0 to 1, and needs nothing but the caption's own references."""

from collections.abc import Iterator, Sequence

import numpy as np
from pydantic import Field

from capcritic.common.explanations import Explanation
from capcritic.common.sentences import sentences_in
from capcritic.common.settings import Settings as BaseSettings
from capcritic.embedder.judges import InferenceModel, WordModel
from capcritic.embedder.serving.models import Model, Precision
from capcritic.reward_server.rewards.base import Batch, Reward, Scores, Table, combined
from capcritic.reward_server.rewards.critic.evidence import Amounts, Evidence, amounts_of, gather
from capcritic.reward_server.rewards.critic.explaining import explanation_of
from capcritic.reward_server.rewards.critic.formula import EVEN, Constants, Judgment, support
from capcritic.reward_server.rewards.traits import Traits
from capcritic.reward_server.sets.caption_set import CaptionSet


class SoftMatch(Reward):
    class Settings(BaseSettings):
        encoder: str = Field(default="sentence-transformers/all-MiniLM-L6-v2", min_length=1)
        precision: Precision = "float32"
        own_pooling: bool = True

    needs = ("references",)
    # Without a KL penalty, a weak captioner learns that it is safest to say little, and its grammar slips.
    traits = Traits(reads_tokens=False, reads_sentences=True, needs_kl_penalty=True)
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

    def score(self, batch: Batch, state: None) -> Scores:
        coverage_weight = getattr(batch.request, "coverage_weight", None)
        amounts = self.amounts(batch)
        judgment = Judgment.of(amounts, self._constants)
        values = judgment.score(EVEN if coverage_weight is None else coverage_weight)
        return Scores(values, self._parts(amounts, judgment))

    def _parts(self, amounts: Amounts, judgment: Judgment) -> dict[str, Table]:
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

    def _parts(self, amounts: Amounts, judgment: Judgment) -> dict[str, Table]:
        return {"support": support(amounts)}


def _evidence(batch: Batch, encoder: WordModel, classifier: InferenceModel | None) -> Iterator[Evidence | None]:
    for rows in batch.slices():
        yield from gather(batch, rows, encoder, classifier)


def _amounts(batch: Batch, encoder: WordModel, classifier: InferenceModel | None) -> Amounts:
    rows = [*map(amounts_of, _evidence(batch, encoder, classifier))]
    return Amounts(*np.reshape(rows, (-1, len(Amounts._fields))).T)
