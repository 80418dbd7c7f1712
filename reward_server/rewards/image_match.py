"""The caption against the photo, by a model of CLIP's family. It needs no references."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from pydantic import Field

from capcritic.common.explanations import Excerpt, Explanation
from capcritic.common.photos import Photo
from capcritic.common.sentences import Sentence, repeats_in, sentences_to_judge
from capcritic.common.settings import Settings
from capcritic.embedder.judges import PhotoTextModel
from capcritic.embedder.serving.models import Model, Precision
from capcritic.reward_server.rewards.base import Batch, Reward, Table, combined
from capcritic.reward_server.rewards.traits import Traits
from capcritic.reward_server.sets.caption_set import CaptionSet

# The model's own odds are 0 or 1 for most captions, which would leave nothing to rank them by.
_TEMPERATURE = 6
_REPEAT_COST, _CUT_OFF_SHARE = 4, 0.8
_ENOUGH_FOR_A_SENTENCE = 0.25


class _Seen(NamedTuple):
    sentences: list[Sentence]
    vectors: Table
    photo: Table

    def chances(self, vectors: Table) -> Table:
        """How well the photo fits each of these directions, from 0 to 1."""
        cosines = vectors @ self.photo[:-1] / np.linalg.norm(vectors, axis=-1)
        return 1 / (1 + np.exp(-(cosines + self.photo[-1]) / _TEMPERATURE))


class ImageMatch(Reward):
    class Settings(Settings):
        model: str = Field(default="google/siglip-base-patch16-224", min_length=1)
        precision: Precision = "float32"

    needs = ("photo",)
    traits = Traits(reads_tokens=False, reads_sentences=True)

    @property
    def models(self) -> list[PhotoTextModel]:
        return [
            PhotoTextModel(name=self.settings.model, precision=self.settings.precision, setting="image_match.model")
        ]

    def fingerprint(self, of_models: Sequence[str]) -> str:
        return combined([*of_models, f"image_match {_TEMPERATURE} {_REPEAT_COST} {_CUT_OFF_SHARE}"])

    def recurring(self, data: CaptionSet) -> list[tuple[Model, Sequence[Photo]]]:
        return [(self.models[0], data.photos)]

    def score(self, batch: Batch, state: None) -> Table:
        """The sentences' vectors are added up, so that true details raise the score and invented ones lower it."""
        scores = np.zeros(len(batch.captions))
        for row, seen in enumerate(self._seen(batch)):
            if words := [len(sentence.words) for sentence in seen.sentences]:
                repeated = repeats_in(seen.sentences) / sum(words)
                scores[row] = seen.chances(words @ seen.vectors) / (1 + _REPEAT_COST * repeated)
        return np.where(batch.end_token & ~batch.ended, _CUT_OFF_SHARE * scores, scores)

    def explain(self, batch: Batch, state: None) -> list[Explanation]:
        def explanation(text: str, seen: _Seen) -> Explanation:
            judged = zip(seen.sentences, seen.chances(seen.vectors), strict=True)
            lacking = [Excerpt.of(text, each.span, fit) for each, fit in judged if fit < _ENOUGH_FOR_A_SENTENCE]
            return Explanation(caption=text, unsupported_sentences=lacking)

        return [*map(explanation, batch.captions, self._seen(batch))]

    def _seen(self, batch: Batch) -> Iterator[_Seen]:
        for rows in batch.slices():
            captions = [sentences_to_judge(batch.captions[row]) for row in rows]
            texts = [sentence.text for sentences in captions for sentence in sentences]
            photos = {batch.photos[row].digest: batch.photos[row] for row in rows}
            vectors = batch.models.encode(self.models[0], texts, [*photos.values()]).astype(np.float64)
            *by_caption, of_photos = np.split(vectors, np.cumsum([*map(len, captions)]))
            by_digest = dict(zip(photos, of_photos, strict=True))
            for row, sentences, own in zip(rows, captions, by_caption, strict=True):
                yield _Seen(sentences, own[:, :-1], by_digest[batch.photos[row].digest])
