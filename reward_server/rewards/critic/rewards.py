"""The rewards `soft_match`, `critic` and `entailment`. Each needs nothing but the caption's own references."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
from pydantic import Field

from capcritic.common.explanations import Explanation
from capcritic.common.sentences import split_sentences
from capcritic.common.settings import Settings as BaseSettings
from capcritic.embedder.judges import InferenceModel, WordModel
from capcritic.embedder.serving.models import Model, Precision
from capcritic.reward_server.rewards.base import FloatArray, Reward, Scores, Span, combine_fingerprints
from capcritic.reward_server.rewards.batch import Batch
from capcritic.reward_server.rewards.critic.credit import sentence_credits
from capcritic.reward_server.rewards.critic.evidence import Amounts, Evidence, compute_amounts, gather_evidence
from capcritic.reward_server.rewards.critic.explaining import explain_caption
from capcritic.reward_server.rewards.critic.formula import EVEN_COVERAGE_WEIGHT, Constants, Judgment, entailment_support
from capcritic.reward_server.rewards.traits import Traits
from capcritic.reward_server.sets.caption_set import CaptionSet


class SoftMatch(Reward):
    """`soft_match` measures how much of the references a caption covers, and how little else it says, from 0 to 1.

    It matches words, bigrams and sentences by their embeddings, so a paraphrase counts. The value is the weighted
    harmonic mean of `coverage` and `faithfulness`, which are reported as parts.
    """

    class Settings(BaseSettings):
        encoder: str = Field(default="sentence-transformers/all-MiniLM-L6-v2", min_length=1)
        """The name or path of a transformers text encoder."""
        precision: Precision = "float32"
        """The number format that the models run in."""
        own_pooling: bool = True
        """Whether to use the pooling and the prompt that the encoder was published with, instead of a plain mean."""

    needs = ("references",)
    # Without a KL penalty, a weak captioner learns that it is safest to say little, and its grammar slips.
    traits = Traits(reads_tokens=False, reads_sentences=True, needs_kl_penalty=True)
    _reward_name = "soft_match"
    _constants = Constants()

    @property
    def models(self) -> list[Model]:
        classifier = self._classifier
        if classifier is None:
            return [self._encoder]
        return [self._encoder, classifier]

    @property
    def _encoder(self) -> WordModel:
        return WordModel(
            name=self.settings.encoder,
            precision=self.settings.precision,
            own_pooling=self.settings.own_pooling,
            setting=f"{self._reward_name}.encoder",
        )

    @property
    def _classifier(self) -> InferenceModel | None:
        return None

    def fingerprint(self, of_models: Sequence[str]) -> str:
        return combine_fingerprints([*of_models, f"{self._reward_name} {self._constants}"])

    def recurring(self, data: CaptionSet) -> list[tuple[Model, Iterator[tuple[str, ...]]]]:
        return [(self._encoder, _reference_encoder_inputs(data))]

    def score(self, batch: Batch, state: None) -> Scores:
        coverage_weight = getattr(batch.request, "coverage_weight", None)
        if coverage_weight is None:
            coverage_weight = EVEN_COVERAGE_WEIGHT

        spans = None
        if getattr(batch.request, "credit", None) == "clause":
            amounts, spans = self._amounts_and_spans(batch, coverage_weight)
        else:
            amounts = self.amounts(batch)
        judgment = Judgment.from_amounts(amounts, self._constants)
        return Scores(judgment.score(coverage_weight), self._parts(amounts, judgment), spans)

    def _amounts_and_spans(self, batch: Batch, coverage_weight: float) -> tuple[Amounts, list[list[Span]]]:
        """Returns the formula's inputs and each sentence's credit, which takes a second pass of matching."""
        rows = []
        spans = []
        for evidence in _gather_batch_evidence(batch, self._encoder, self._classifier):
            rows.append(compute_amounts(evidence))
            spans.append(sentence_credits(evidence, self._constants, coverage_weight))
        return _stack_amounts(rows), spans

    def _parts(self, amounts: Amounts, judgment: Judgment) -> dict[str, FloatArray]:
        return {"faithfulness": judgment.faithfulness, "coverage": judgment.coverage}

    def explain(self, batch: Batch, state: None) -> list[Explanation]:
        """Returns an explanation for each caption: what its references do not support, and what it leaves out."""
        all_evidence = _gather_batch_evidence(batch, self._encoder, self._classifier)
        explanations = []
        for caption, image, evidence in zip(batch.captions, batch.numbers.tolist(), all_evidence, strict=True):
            # The evidence leaves out any reference that has no sentence.
            references = [text for text in batch.data.references[image] if split_sentences(text)]
            explanations.append(explain_caption(caption, evidence, references))
        return explanations

    def amounts(self, batch: Batch) -> Amounts:
        """Returns the formula's inputs for each caption. Rewards with the same models compute them only once."""
        return batch.derived(_compute_batch_amounts, self._encoder, self._classifier)


class Critic(SoftMatch):
    """`critic` is `soft_match` with a penalty for sentences that the references contradict. It is from 0 to 1.

    A natural language inference (NLI) classifier finds those sentences, so it also notices wrong counts and negation.
    """

    class Settings(SoftMatch.Settings):
        classifier: str = Field(default="cross-encoder/nli-deberta-v3-xsmall", min_length=1)
        """The name or path of an NLI classifier."""

    _reward_name = "critic"

    @property
    def _classifier(self) -> InferenceModel:
        return InferenceModel(
            name=self.settings.classifier,
            precision=self.settings.precision,
            setting=f"{self._reward_name}.classifier",
        )


class Entailment(Critic):
    """`entailment` is `critic` with most of the weight on the NLI classifier's verdicts. It is from 0 to 1.

    The verdicts alone are reported as the part `support`. `support` alone would be a poor reward, because it is highest
    for a vague caption such as "someone is outside".
    """

    _reward_name = "entailment"
    _constants = Constants(words=0.25, phrases=0.1, contradicted=1.5, left_open=0.3)

    def _parts(self, amounts: Amounts, judgment: Judgment) -> dict[str, FloatArray]:
        return {"support": entailment_support(amounts)}


def _reference_encoder_inputs(data: CaptionSet) -> Iterator[tuple[str, ...]]:
    """Yields every sentence of every reference, in the form that the encoder takes."""
    for reference in chain.from_iterable(data.references):
        for sentence in split_sentences(reference):
            yield sentence.pieces


def _gather_batch_evidence(
    batch: Batch, encoder: WordModel, classifier: InferenceModel | None
) -> Iterator[Evidence | None]:
    """Yields the evidence for each caption. It runs the models on one slice at a time, to limit memory."""
    for rows in batch.slices():
        yield from gather_evidence(batch, rows, encoder, classifier)


def _compute_batch_amounts(batch: Batch, encoder: WordModel, classifier: InferenceModel | None) -> Amounts:
    rows = [compute_amounts(evidence) for evidence in _gather_batch_evidence(batch, encoder, classifier)]
    return _stack_amounts(rows)


def _stack_amounts(rows: list[list[float]]) -> Amounts:
    """Returns an `Amounts` in which each field is an array, with one number for each caption."""
    columns = np.reshape(rows, (-1, len(Amounts._fields))).T
    return Amounts(*columns)
