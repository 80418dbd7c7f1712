"""The settings and the `Model` class of a sentence encoder. They import torch only when the encoder is loaded.

This module's name, and `SentenceModel`'s name and fields, are part of the model's `key`.
"""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from capcritic.common.errors import needs_extra
from capcritic.common.settings import Settings
from capcritic.embedder.serving.models import MULTILINGUAL_ENCODER, Model, Precision, TextModelInfo, Vectors

_STATE_DICT_SUFFIXES = (".pkl", ".pickle", ".pt", ".pth")


class SentenceSettings(Settings):
    """The settings that choose a sentence encoder, which is either a transformers model or InferSent."""

    encoder: str = Field(default="sentence-transformers/all-MiniLM-L6-v2", min_length=1)
    """The name or folder of a transformers model, or the path of InferSent's state dict."""
    layers: int = Field(default=1, ge=1, le=128)
    """How many of the encoder's last layers each give a vector."""
    precision: Precision = "float32"
    own_pooling: bool = True
    """Whether to use the pooling and the prompt that the encoder was published with, instead of a plain mean."""
    word_vectors: str | None = Field(default=None, min_length=1)
    """The path of the GloVe or fastText file that InferSent reads."""
    infersent_version: Literal[1, 2] | None = None

    @model_validator(mode="after")
    def _check_infersent_settings(self) -> Self:
        is_state_dict = Path(self.encoder).suffix.lower() in _STATE_DICT_SUFFIXES
        is_infersent = is_state_dict or self.word_vectors or self.infersent_version
        if not is_infersent:
            return self

        if not self.word_vectors or not self.infersent_version:
            raise ValueError("InferSent needs encoder (its state dict), word_vectors and infersent_version")
        if self.layers != 1 or self.precision != "float32":
            raise ValueError("InferSent has one layer and one precision, so layers must be 1, and precision float32")
        return self


class SentenceModel(SentenceSettings, Model):
    """A sentence encoder. An input is a text, and its output has the shape [layers, size]."""

    title = "sentence encoder"

    table: str = Field(default="", repr=False)
    """The table of the recipe that holds these settings, such as `hinge`, for error messages."""

    @property
    def text_model_info(self) -> TextModelInfo | None:
        if self.word_vectors:  # InferSent reads the language of its word vectors, so there is no tokenizer to check.
            return None
        return TextModelInfo(self.encoder, f"{self.table}.encoder", MULTILINGUAL_ENCODER)

    def load(self, device: str) -> Any:
        with needs_extra("models"):
            from capcritic.embedder.pretrained import loading_model
            from capcritic.embedder.text.infersent import InferSent
            from capcritic.embedder.text.transformer_layers import TransformerSentenceEncoder

        with loading_model(f"{self.table}.encoder = '{self.encoder}'", "a sentence encoder"):
            encoder: InferSent | TransformerSentenceEncoder
            if self.word_vectors and self.infersent_version:
                encoder = InferSent(Path(self.encoder), Path(self.word_vectors), self.infersent_version)
            else:
                encoder = TransformerSentenceEncoder(self.encoder, self.layers, self.own_pooling)
            return encoder.prepare_for_inference(device, self.precision)

    def encode(self, loaded: Any, inputs: list[str]) -> Vectors:
        return loaded.encode(inputs)

    def fingerprint(self, loaded: Any) -> str:
        return loaded.fingerprint
