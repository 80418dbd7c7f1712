"""The `Model` classes of the built-in rewards that judge a caption. They import torch only when they are loaded.

This module's name, and these classes' names and fields, are part of each model's `key`, which names its stored cache.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from pydantic import Field

from capcritic.common.errors import needs_extra
from capcritic.embedder.serving.models import MULTILINGUAL_ENCODER, Model, Precision, TextModelInfo


class _TransformersModel(Model):
    """A transformers model that is loaded by name, from the hub or from a folder."""

    role: ClassVar[str]
    """What the model is used as, such as "a text encoder", for error messages."""
    multilingual: ClassVar[str]
    """The model to suggest when the references are not in English."""

    name: str
    precision: Precision = "float32"
    setting: str = Field(default="", repr=False)
    """The setting that names this model, such as `critic.encoder`, for error messages."""

    @property
    def text_model_info(self) -> TextModelInfo:
        return TextModelInfo(self.name, self.setting, self.multilingual)

    def load(self, device: str) -> Any:
        with needs_extra("models"):
            from capcritic.embedder.pretrained import loading_model

            load_network = self._import_loader()

        with loading_model(f"{self.setting} = '{self.name}'", self.role):
            network = load_network(self.name)
            return network.prepare_for_inference(device, self.precision)

    def encode(self, loaded: Any, inputs: list[Any]) -> Any:
        return loaded.encode(inputs)

    def fingerprint(self, loaded: Any) -> str:
        return loaded.fingerprint

    def _import_loader(self) -> Callable[[str], Any]:
        """Imports and returns the constructor of the `FrozenModel` that does the work. It takes the model's name."""
        raise NotImplementedError


class WordModel(_TransformersModel):
    """A text encoder that embeds a sentence and each of its words.

    An input is a sentence's `pieces`. Its output has the shape [1 + words, size]: the sentence's vector, and then each
    word's.
    """

    title = "word encoder"
    role = "a text encoder"
    multilingual = MULTILINGUAL_ENCODER
    is_ragged = True
    cache_share = 8

    own_pooling: bool = True
    """Whether to use the pooling and the prompt that the encoder was published with, instead of a plain mean."""

    def encode(self, loaded: Any, inputs: list[Any]) -> Any:
        return loaded.encode_words(inputs)

    def _import_loader(self) -> Callable[[str], Any]:
        from capcritic.embedder.text.word_vectors import WordVectors

        return partial(WordVectors, own_pooling=self.own_pooling)


class InferenceModel(_TransformersModel):
    """A natural language inference (NLI) classifier.

    An input is a premise and a hypothesis. Its output is the logits of entailment, neutral and contradiction.
    """

    title = "entailment model"
    role = "a classifier of entailment"
    multilingual = "MoritzLaurer/multilingual-MiniLMv2-L6-mnli-xnli"
    characters_per_slice = 8000

    def _import_loader(self) -> Callable[[str], Any]:
        from capcritic.embedder.text.entailment import EntailmentClassifier

        return EntailmentClassifier


class PhotoTextModel(_TransformersModel):
    """A model such as CLIP or SigLIP, which embeds sentences and photos.

    A sentence's output is its unit vector, followed by 0. A photo's output is its unit vector times the logit scale,
    followed by the logit bias.
    """

    title = "image-text model"
    role = "a model that matches photos with text"
    multilingual = "google/siglip2-base-patch16-224"
    cache_share = 2
    characters_per_slice = 1000

    def _import_loader(self) -> Callable[[str], Any]:
        from capcritic.embedder.images.dual_encoder import DualEncoder

        return DualEncoder


class CuttingPhotoTextModel(PhotoTextModel):
    """A `PhotoTextModel` that truncates a long text, instead of embedding it in chunks."""

    def _import_loader(self) -> Callable[[str], Any]:
        from capcritic.embedder.images.dual_encoder import TruncatingDualEncoder

        return TruncatingDualEncoder


class TokenModel(_TransformersModel):
    """A text encoder that embeds each token. An input is a text, and its output has the shape [tokens, size]."""

    title = "token encoder"
    role = "a text encoder"
    multilingual = "google-bert/bert-base-multilingual-cased"
    is_ragged = True
    cache_share = 8
    characters_per_slice = 4000

    layer: int
    """The layer whose hidden states are returned, counted from 1."""

    def _import_loader(self) -> Callable[[str], Any]:
        from capcritic.embedder.text.token_vectors import TokenVectors

        return partial(TokenVectors, layer=self.layer)
