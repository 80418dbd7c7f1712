"""Computes CLIPScore and RefCLIPScore (Hessel et al., 2021)."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from pydantic import Field

from capcritic.common.photos import Photo
from capcritic.common.settings import Settings
from capcritic.common.tokenizer import normalize_nfc
from capcritic.embedder.judges import CuttingPhotoTextModel
from capcritic.embedder.serving.models import Input, Model
from capcritic.reward_server.rewards.base import FloatArray, Reward, combine_fingerprints
from capcritic.reward_server.rewards.batch import Batch
from capcritic.reward_server.rewards.traits import Traits
from capcritic.reward_server.sets.caption_set import CaptionSet

# The prefix and the scale come from the paper.
_PREFIX = "A photo depicts "
_SCALE = 2.5
_MAX_WORDS_READ = 55  # About this many words fit in CLIP's 77 tokens after the prefix.


class ClipScore(Reward):
    """CLIPScore measures how well a caption fits its photo, from 0 to 2.5. It needs no references.

    It is 2.5 times the cosine of the caption's and the photo's CLIP embeddings, or 0 if the cosine is negative. A long
    caption is truncated.
    """

    class Settings(Settings):
        model: str = Field(default="openai/clip-vit-base-patch32", min_length=1)
        """The name or path of a model of CLIP's family."""

    _title = "CLIPScore"
    needs: tuple[str, ...] = ("photo",)

    @property
    def models(self) -> list[CuttingPhotoTextModel]:
        return [CuttingPhotoTextModel(name=self.settings.model, setting=f"{self._title.lower()}.model")]

    @property
    def traits(self) -> Traits:
        return Traits(title=self._title, cited_model=self.settings.model, reads_tokens=False, needs_kl_penalty=True)

    def fingerprint(self, of_models: Sequence[str]) -> str:
        return combine_fingerprints([*of_models, f"{self._title} {_PREFIX} {_SCALE}"])

    def recurring(self, data: CaptionSet) -> list[tuple[Model, Sequence[Photo]]]:
        return [(self.models[0], data.photos)]

    def warnings(self, batch: Batch, state: None) -> list[str]:
        truncated_count = sum(len(text.split()) > _MAX_WORDS_READ for text in batch.captions)
        if not truncated_count:
            return []
        return [
            f"{truncated_count:,} prediction(s) have over {_MAX_WORDS_READ} words, and {self._title} reads only their "
            "start. image_match reads them whole."
        ]

    def score(self, batch: Batch, state: None) -> FloatArray:
        return _SCALE * self._best_cosines(batch, [[photo] for photo in batch.photos])

    def _best_cosines(self, batch: Batch, targets: Sequence[Sequence[Input]]) -> FloatArray:
        """Returns each caption's highest cosine with any of its `targets`, which are photos or texts.

        A negative cosine counts as 0, and so does an empty caption.
        """
        best_cosines = np.zeros(len(batch.captions))
        for rows in batch.slices():
            texts = [_model_input(batch.captions[row]) for row in rows]
            distinct_targets = list(dict.fromkeys(chain.from_iterable(targets[row] for row in rows)))

            # The last column of the model's output is a logit bias, which is no part of the embedding.
            embeddings = batch.models.encode(self.models[0], texts, distinct_targets)[:, :-1]
            unit_vectors = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
            caption_vectors = unit_vectors[: len(rows)]
            vector_by_target = dict(zip(distinct_targets, unit_vectors[len(rows) :], strict=True))

            for row, caption_vector in zip(rows, caption_vectors, strict=True):
                if batch.captions[row].strip():
                    cosines = [caption_vector @ vector_by_target[target] for target in targets[row]]
                    best_cosines[row] = max(0, *cosines)
        return best_cosines


class RefClipScore(ClipScore):
    """RefCLIPScore measures how well a caption fits both its photo and its references.

    It is the harmonic mean of CLIPScore and the caption's highest cosine with a reference, so it is from 0 to 1.43.
    """

    _title = "RefCLIPScore"
    needs = ("photo", "references")

    def score(self, batch: Batch, state: None) -> FloatArray:
        photo_scores = super().score(batch, state)

        reference_inputs = []
        for references in batch.references:
            reference_inputs.append([_model_input(reference) for reference in references])
        reference_scores = self._best_cosines(batch, reference_inputs)

        nonzero_sums = np.maximum(photo_scores + reference_scores, np.finfo(float).tiny)
        return 2 * photo_scores * reference_scores / nonzero_sums


def _model_input(caption: str) -> str:
    """Returns the text that the model reads for a caption: with the prefix, and in lower case.

    CLIP's tokenizer lowers the case itself. SigLIP 2 was trained on lower case too, but its tokenizer keeps capitals.
    """
    return normalize_nfc(_PREFIX + caption).lower()
