"""The `image_match` reward, which compares a caption with its photo by a model of CLIP's family."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from pydantic import Field

from capcritic.common.explanations import Excerpt, Explanation
from capcritic.common.photos import Photo
from capcritic.common.sentences import Sentence, count_repetitions, sentences_to_judge
from capcritic.common.settings import Settings
from capcritic.embedder.judges import PhotoTextModel
from capcritic.embedder.serving.models import Model, Precision
from capcritic.reward_server.rewards.base import FloatArray, Reward, combine_fingerprints
from capcritic.reward_server.rewards.batch import Batch
from capcritic.reward_server.rewards.traits import Traits
from capcritic.reward_server.sets.caption_set import CaptionSet

# The model's own probabilities are 0 or 1 for most captions, which would leave nothing to rank them by.
_TEMPERATURE = 6
_REPEAT_COST = 4
# When the end token is scored, a caption that was cut off at the length limit keeps this fraction of its score.
_CUT_OFF_FACTOR = 0.8
# An explanation lists the sentences whose match probability is below this.
_MIN_SUPPORTED_PROBABILITY = 0.25


class _EmbeddedCaption(NamedTuple):
    """A caption's sentences, with the sentences' embeddings and the photo's embedding."""

    sentences: list[Sentence]
    sentence_vectors: FloatArray
    photo_vector: FloatArray
    """The photo's embedding times the model's logit scale, followed by the model's logit bias."""

    def match_probability(self, text_vectors: FloatArray) -> FloatArray:
        """Returns how well the photo fits one text vector, or each of several, from 0 to 1."""
        scaled_cosines = text_vectors @ self.photo_vector[:-1] / np.linalg.norm(text_vectors, axis=-1)
        logits = scaled_cosines + self.photo_vector[-1]
        return 1 / (1 + np.exp(-logits / _TEMPERATURE))


class ImageMatch(Reward):
    """`image_match` measures how well a caption fits its photo, from 0 to 1. It needs no references.

    It embeds one sentence at a time, so a long caption is never truncated. Repetition lowers the score.
    """

    class Settings(Settings):
        model: str = Field(default="google/siglip-base-patch16-224", min_length=1)
        """The name or path of a model of CLIP's family."""
        precision: Precision = "float32"
        """The number format that the model runs in."""

    needs = ("photo",)
    traits = Traits(reads_tokens=False, reads_sentences=True)

    @property
    def models(self) -> list[PhotoTextModel]:
        return [
            PhotoTextModel(name=self.settings.model, precision=self.settings.precision, setting="image_match.model")
        ]

    def fingerprint(self, of_models: Sequence[str]) -> str:
        return combine_fingerprints([*of_models, f"image_match {_TEMPERATURE} {_REPEAT_COST} {_CUT_OFF_FACTOR}"])

    def recurring(self, data: CaptionSet) -> list[tuple[Model, Sequence[Photo]]]:
        return [(self.models[0], data.photos)]

    def score(self, batch: Batch, state: None) -> FloatArray:
        scores = np.zeros(len(batch.captions))
        for row, caption in enumerate(self._embed(batch)):
            if not caption.sentences:
                continue
            # The sentences' vectors are added up, so that true details raise the score and invented details lower it.
            word_counts = [len(sentence.words) for sentence in caption.sentences]
            caption_vector = word_counts @ caption.sentence_vectors
            repeated_fraction = count_repetitions(caption.sentences) / sum(word_counts)
            scores[row] = caption.match_probability(caption_vector) / (1 + _REPEAT_COST * repeated_fraction)

        is_cut_off = batch.end_token & ~batch.ended
        return np.where(is_cut_off, _CUT_OFF_FACTOR * scores, scores)

    def explain(self, batch: Batch, state: None) -> list[Explanation]:
        """Lists the sentences of each caption that fit the photo poorly."""
        explanations = []
        for text, caption in zip(batch.captions, self._embed(batch), strict=True):
            probabilities = caption.match_probability(caption.sentence_vectors)
            unsupported = []
            for sentence, probability in zip(caption.sentences, probabilities, strict=True):
                if probability < _MIN_SUPPORTED_PROBABILITY:
                    unsupported.append(Excerpt.from_span(text, sentence.span, probability))
            explanations.append(Explanation(caption=text, unsupported_sentences=unsupported))
        return explanations

    def _embed(self, batch: Batch) -> Iterator[_EmbeddedCaption]:
        """Yields each caption of the batch with its embeddings."""
        for rows in batch.slices():
            sentences_by_caption = [sentences_to_judge(batch.captions[row]) for row in rows]
            texts = [sentence.text for sentence in chain.from_iterable(sentences_by_caption)]
            photo_by_digest = {batch.photos[row].digest: batch.photos[row] for row in rows}

            # The result has a row for each sentence, and then one for each photo.
            vectors = batch.models.encode(self.models[0], texts, list(photo_by_digest.values())).astype(np.float64)
            caption_ends = np.cumsum([len(sentences) for sentences in sentences_by_caption])
            *vectors_by_caption, photo_vectors = np.split(vectors, caption_ends)
            vector_by_digest = dict(zip(photo_by_digest, photo_vectors, strict=True))

            for row, sentences, sentence_vectors in zip(rows, sentences_by_caption, vectors_by_caption, strict=True):
                yield _EmbeddedCaption(
                    sentences=sentences,
                    sentence_vectors=sentence_vectors[:, :-1],  # Only a photo's last column is used.
                    photo_vector=vector_by_digest[batch.photos[row].digest],
                )
