"""CLIPScore and RefCLIPScore (Hessel et al., 2021)."""

from collections.abc import Sequence

import numpy as np
from pydantic import Field

from capcritic.common.photos import Photo
from capcritic.common.settings import Settings
from capcritic.common.tokenizer import with_accents_joined
from capcritic.embedder.judges import CuttingPhotoTextModel
from capcritic.embedder.serving.models import Input, Model
from capcritic.reward_server.rewards.base import Batch, Reward, Table, combined
from capcritic.reward_server.rewards.traits import Traits
from capcritic.reward_server.sets.caption_set import CaptionSet

_PREFIX, _SCALE = "A photo depicts ", 2.5
_WORDS_THAT_FIT = 55  # About as many as CLIP's 77 tokens hold after the prefix.


def _as_read(caption: str) -> str:
    """CLIP's tokenizer lowers the case itself. SigLIP 2 was trained on lower case too, but its tokenizer keeps it."""
    return with_accents_joined(_PREFIX + caption).lower()


class _Settings(Settings):
    model: str = Field(default="openai/clip-vit-base-patch32", min_length=1)


class ClipScore(Reward):
    Settings = _Settings
    _title = "CLIPScore"
    needs: tuple[str, ...] = ("photo",)

    @property
    def models(self) -> list[CuttingPhotoTextModel]:
        return [CuttingPhotoTextModel(name=self.settings.model, setting=f"{self._title.lower()}.model")]

    @property
    def traits(self) -> Traits:
        return Traits(title=self._title, cited_model=self.settings.model, reads_tokens=False, needs_kl_penalty=True)

    def fingerprint(self, of_models: Sequence[str]) -> str:
        return combined([*of_models, f"{self._title} {_PREFIX} {_SCALE}"])

    def recurring(self, data: CaptionSet) -> list[tuple[Model, Sequence[Photo]]]:
        return [(self.models[0], data.photos)]

    def warnings(self, batch: Batch, state: None) -> list[str]:
        long = sum(len(text.split()) > _WORDS_THAT_FIT for text in batch.captions)
        advice = f"and {self._title} reads only their start. image_match reads them whole."
        return [f"{long:,} prediction(s) have over {_WORDS_THAT_FIT} words, {advice}"] if long else []

    def score(self, batch: Batch, state: None) -> Table:
        return _SCALE * self._best_cosines(batch, [[photo] for photo in batch.photos])

    def _best_cosines(self, batch: Batch, others: Sequence[Sequence[Input]]) -> Table:
        """Of each caption with any of its `others`, and no less than 0. One that says nothing has 0."""
        best = np.zeros(len(batch.captions))
        texts = [*map(_as_read, batch.captions)]
        for rows in batch.slices():
            distinct = [*dict.fromkeys(each for row in rows for each in others[row])]
            vectors = batch.models.encode(self.models[0], [texts[row] for row in rows], distinct)
            vectors = vectors[:, :-1] / np.linalg.norm(vectors[:, :-1], axis=1, keepdims=True)
            by_input = dict(zip(distinct, vectors[len(rows) :], strict=True))
            for row, own in zip(rows, vectors, strict=False):
                best[row] = (
                    max(0, *(own @ by_input[each] for each in others[row])) if batch.captions[row].strip() else 0
                )
        return best


class RefClipScore(ClipScore):
    _title = "RefCLIPScore"
    needs = ("photo", "references")

    def score(self, batch: Batch, state: None) -> Table:
        with_photo = super().score(batch, state)
        with_text = self._best_cosines(batch, [[*map(_as_read, texts)] for texts in batch.references])
        return 2 * with_photo * with_text / np.maximum(with_photo + with_text, np.finfo(float).tiny)
