"""Asks the models about each claim of each caption, and adds up the claims' credit."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, field_validator

from capcritic.common.errors import RequestError
from capcritic.common.explanations import Excerpt, Explanation
from capcritic.common.photos import Photo
from capcritic.embedder.judges import PhotoTextModel
from capcritic.embedder.questions.models import JudgeSettings
from capcritic.embedder.questions.question import YES_OR_NO, Question
from capcritic.embedder.serving.models import Model
from capcritic.reward_server.rewards.base import FloatArray, Reward, Scores, combine_fingerprints, ratio_of_counts
from capcritic.reward_server.rewards.batch import Batch
from capcritic.reward_server.rewards.default import references_seem_english
from capcritic.reward_server.rewards.fact_check import credit
from capcritic.reward_server.rewards.fact_check.claims import Claim, Kind, split_into_claims
from capcritic.reward_server.rewards.fact_check.credit import FILLER_EXAMPLES, Evidence
from capcritic.reward_server.rewards.traits import Traits
from capcritic.reward_server.sets.caption_set import CaptionSet

DEFAULT_MATCHER = "google/siglip2-base-patch16-224"
MAX_CLAIMS = 200
"""The claims of one caption that are checked. Each further one counts as false. Long descriptions have about 40."""

_QUESTION_START = "Does this image show"
_QUESTION_END = ' "{claim}"? Answer yes or no.'
_UNSUPPORTED = Evidence(support=0.0)
_MIN_IMAGES_TO_TELL_A_LANGUAGE = 20
_ENGLISH_ONLY = "fact_check splits captions into claims by the rules of English"


class CheckedClaim(NamedTuple):
    """A claim, and what the models say of it."""

    claim: Claim
    evidence: Evidence

    @property
    def is_false(self) -> bool:
        return credit.is_false(self.evidence)

    @property
    def is_new_and_true(self) -> bool:
        return not self.is_false and credit.novelty(self.claim, self.evidence) > 0


class FactCheck(Reward):
    """`fact_check` pays for each new claim that the photo shows, and charges for each that it does not.

    It needs no references. A vision-language model, the judge, says whether each claim is true. A model of CLIP's
    family, the matcher, says how well the claim fits this photo in particular.
    """

    class Settings(JudgeSettings):
        matcher: str = Field(default="auto", min_length=1)
        """A model of CLIP's family, or `none`. `auto` is SigLIP 2 beside a local judge, and none beside a server."""

        @field_validator("matcher", mode="before")
        @classmethod
        def _spell_out_none(cls, matcher: Any) -> Any:
            return "none" if matcher is None else matcher

    needs = ("photo",)
    traits = Traits(reads_tokens=False, reads_sentences=True, lower_is_better=("hallucination",))

    @property
    def models(self) -> list[Model]:
        return [self._judge, self._matcher] if self._matcher else [self._judge]

    @property
    def _judge(self) -> Model:
        return self.settings.judge("fact_check", sees_photos=True)

    @property
    def _matcher(self) -> PhotoTextModel | None:
        name = self.settings.matcher
        if name == "auto":
            name = "none" if self.settings.url else DEFAULT_MATCHER
        if name == "none":
            return None
        return PhotoTextModel(name=name, precision=self.settings.precision, setting="fact_check.matcher")

    def fingerprint(self, of_models: Sequence[str]) -> str:
        return combine_fingerprints(
            [*of_models, repr((_QUESTION_START, _QUESTION_END, credit.CONSTANTS, FILLER_EXAMPLES))]
        )

    def recurring(self, data: CaptionSet) -> list[tuple[Model, Sequence[Photo]]]:
        return [(self._matcher, data.photos)] if self._matcher else []

    def check(self, data: CaptionSet, corpus: CaptionSet) -> None:
        if data.references and not _may_be_english(data.references):
            raise RequestError(
                f"{_ENGLISH_ONLY}, and these captions are in another language. Use rubric or image_match."
            )

    def warnings(self, batch: Batch, state: None) -> list[str]:
        if _may_be_english([[caption] for caption in batch.captions]):
            return []
        return [f"{_ENGLISH_ONLY}, and the predictions seem to be in another language, so its scores mean little."]

    def score(self, batch: Batch, state: None) -> Scores:
        checked_by_row = batch.derived(self.check_claims)
        spans = []
        for checked_claims in checked_by_row:
            spans.append([(*claim.span, credit.claim_credit(claim, evidence)) for claim, evidence in checked_claims])

        values = [sum(claim_credit for _, _, claim_credit in caption_spans) for caption_spans in spans]
        parts: dict[str, ArrayLike] = {
            "hallucination": ratio_of_counts(self.part_ratios(batch, state)["hallucination"]),
            "true_claims": [sum(checked.is_new_and_true for checked in row) for row in checked_by_row],
        }
        return Scores(values, parts, spans)

    def part_ratios(self, batch: Batch, state: None) -> dict[str, FloatArray]:
        """Returns each caption's false claims, and its false and new true claims. Filler cannot lower that ratio."""
        counts = []
        for checked_claims in batch.derived(self.check_claims):
            false_count = sum(checked.is_false for checked in checked_claims)
            true_count = sum(checked.is_new_and_true for checked in checked_claims)
            counts.append((false_count, false_count + true_count))
        return {"hallucination": np.array(counts, np.float64).reshape(-1, 2)}

    def explain(self, batch: Batch, state: None) -> list[Explanation]:
        """Lists each caption's false claims, and those of their words that none of its true claims has."""
        rows = zip(batch.captions, batch.derived(self.check_claims), strict=True)
        return [_explain(caption, checked_claims) for caption, checked_claims in rows]

    def check_claims(self, batch: Batch) -> list[list[CheckedClaim]]:
        """Returns the claims of each caption, with what the models say of them."""
        checked_by_row = []
        for rows in batch.slices():
            claims_by_row = [_claims_of_row(batch, row) for row in rows]
            photos = [batch.photos[row] for row in rows]
            asked_by_row = [[claim for claim in claims[:MAX_CLAIMS] if _is_asked(claim)] for claims in claims_by_row]

            evidence_by_row = self._ask_judge(batch, asked_by_row, photos)
            if self._matcher:
                evidence_by_row = _add_matches(batch, self._matcher, asked_by_row, photos, evidence_by_row)

            for claims, asked, evidence in zip(claims_by_row, asked_by_row, evidence_by_row, strict=True):
                evidence_by_span = {claim.span: found for claim, found in zip(asked, evidence, strict=True)}
                checked_by_row.append(
                    [CheckedClaim(claim, evidence_by_span.get(claim.span, _UNSUPPORTED)) for claim in claims]
                )
        return checked_by_row

    def _ask_judge(self, batch: Batch, claims_by_row: list[list[Claim]], photos: list[Photo]) -> list[list[Evidence]]:
        questions = []
        for claims, photo in zip(claims_by_row, photos, strict=True):
            for claim in claims:
                questions.append(Question(_QUESTION_END.format(claim=claim.text), YES_OR_NO, photo, _QUESTION_START))

        answers = iter(batch.models.encode(self._judge, questions))
        return [[Evidence(support=float(next(answers)[0])) for _ in claims] for claims in claims_by_row]


def _claims_of_row(batch: Batch, row: int) -> list[Claim]:
    claims = split_into_claims(batch.captions[row])
    was_cut_off = batch.end_token and not batch.ended[row]
    if was_cut_off and claims and claims[-1].kind is Kind.STATEMENT:
        claims[-1] = claims[-1]._replace(kind=Kind.UNFINISHED)
    return claims


def _is_asked(claim: Claim) -> bool:
    """Returns False for a note to the judge or a photo credit. The judge never reads those, and they count as false."""
    return claim.kind is not Kind.NOT_ABOUT_THE_SCENE


def _add_matches(
    batch: Batch,
    matcher: PhotoTextModel,
    claims_by_row: list[list[Claim]],
    photos: list[Photo],
    judged: list[list[Evidence]],
) -> list[list[Evidence]]:
    """Returns the judge's evidence for each claim, together with the matcher's."""
    texts = [claim.text for claim in chain.from_iterable(claims_by_row)]
    photo_by_digest = {photo.digest: photo for photo in photos}
    vectors = batch.models.encode(matcher, texts, [*FILLER_EXAMPLES, *photo_by_digest.values()]).astype(np.float64)

    ends = np.cumsum([*map(len, claims_by_row), len(FILLER_EXAMPLES)])
    *text_vectors_by_row, filler_vectors, photo_vectors = np.split(vectors, ends)
    vector_by_digest = dict(zip(photo_by_digest, photo_vectors, strict=True))
    # The limits on cosines were chosen for SigLIP 2. Another model's cosines are on another scale.
    compares_texts = "siglip2" in matcher.name.lower()

    evidence_by_row = []
    for text_vectors, photo, verdicts in zip(text_vectors_by_row, photos, judged, strict=True):
        photo_vector = vector_by_digest[photo.digest]
        evidence = []
        for position, (vector, verdict) in enumerate(zip(text_vectors, verdicts, strict=True)):
            found = verdict._replace(match_logit=float(vector @ photo_vector + photo_vector[-1]))
            if compares_texts:
                found = found._replace(
                    nearest_cosine=float((text_vectors[:position] @ vector).max(initial=0)),
                    filler_cosine=float((filler_vectors @ vector).max()),
                )
            evidence.append(found)
        evidence_by_row.append(evidence)
    return evidence_by_row


def _explain(caption: str, checked_claims: list[CheckedClaim]) -> Explanation:
    true_stems: set[str] = set()
    for checked in checked_claims:
        if not checked.is_false:
            true_stems.update(stem for stem, _ in checked.claim.specific_words)

    explanation = Explanation(caption=caption)
    for claim, evidence in checked_claims:
        if not credit.is_false(evidence):
            continue
        explanation.unsupported_sentences.append(Excerpt.from_span(caption, claim.span, evidence.support))
        for stem, span in claim.specific_words:
            if stem not in true_stems:
                explanation.unsupported_words.append(Excerpt.from_span(caption, span, evidence.support))
    return explanation


def _may_be_english(texts_by_image: Sequence[Sequence[str]]) -> bool:
    """Returns False only if there is enough text to tell, and it has few of English's commonest words."""
    return len(texts_by_image) < _MIN_IMAGES_TO_TELL_A_LANGUAGE or references_seem_english(texts_by_image)
