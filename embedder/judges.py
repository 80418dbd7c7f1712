"""The models that judge a caption, as the model server runs them. No torch until one is loaded."""

from functools import partial
from typing import Any, ClassVar

from pydantic import Field

from capcritic.common.errors import needs_extra
from capcritic.embedder.serving.models import MULTILINGUAL_ENCODER, Model, Precision, TextReader


class _Judge(Model):
    role: ClassVar[str]
    multilingual: ClassVar[str]
    name: str
    precision: Precision = "float32"
    setting: str = Field(default="", repr=False)
    """The one that names it, for messages."""

    @property
    def reads_text_as(self) -> TextReader:
        return TextReader(self.name, self.setting, self.multilingual)

    def load(self, device: str) -> Any:
        with needs_extra("models"):
            from capcritic.embedder.pretrained import loading

            kind = self._kind()
        with loading(f"{self.setting} = '{self.name}'", self.role):
            return kind(self.name).placed(device, self.precision)

    def encode(self, loaded: Any, inputs: list[Any]) -> Any:
        return loaded.encode(inputs)

    def fingerprint(self, loaded: Any) -> str:
        return loaded.fingerprint

    def _kind(self) -> Any:
        raise NotImplementedError


class WordModel(_Judge):
    """Takes a sentence's `pieces`. Its rows are [1 + words, size]: the sentence's vector, then each word's."""

    title, role = "word encoder", "a text encoder"
    is_ragged, cache_share = True, 8
    multilingual = MULTILINGUAL_ENCODER
    own_pooling: bool = True

    def encode(self, loaded: Any, inputs: list[Any]) -> Any:
        return loaded.encode_words(inputs)

    def _kind(self) -> Any:
        from capcritic.embedder.text.word_vectors import WordVectors

        return partial(WordVectors, own_pooling=self.own_pooling)


class InferenceModel(_Judge):
    """Takes a premise and a claim. Its rows are the logits of entailment, neutral and contradiction."""

    title, role = "entailment model", "a classifier of entailment"
    characters_per_slice = 8000
    multilingual = "MoritzLaurer/multilingual-MiniLMv2-L6-mnli-xnli"

    def _kind(self) -> Any:
        from capcritic.embedder.text.inference import InferenceClassifier

        return InferenceClassifier


class PhotoTextModel(_Judge):
    """Takes sentences and photos. `TwoTowers` says what its rows are."""

    title, role = "image-text model", "a model that matches photos with text"
    cache_share, characters_per_slice = 2, 1000
    multilingual = "google/siglip2-base-patch16-224"

    def _kind(self) -> Any:
        from capcritic.embedder.images.two_towers import TwoTowers

        return TwoTowers


class CuttingPhotoTextModel(PhotoTextModel):
    """It reads only as much of a text as fits."""

    def _kind(self) -> Any:
        from capcritic.embedder.images.two_towers import CuttingTowers

        return CuttingTowers


class TokenModel(_Judge):
    """Takes texts. Its rows are [tokens, size], from one layer."""

    title, role = "token encoder", "a text encoder"
    is_ragged, cache_share, characters_per_slice = True, 8, 4000
    multilingual = "google-bert/bert-base-multilingual-cased"
    layer: int

    def _kind(self) -> Any:
        from capcritic.embedder.text.token_vectors import TokenVectors

        return partial(TokenVectors, layer=self.layer)
