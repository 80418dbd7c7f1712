"""Which sentence encoder, and that encoder as a model of the model server. No torch until it is loaded."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from capcritic.common.errors import needs_extra
from capcritic.common.settings import Settings
from capcritic.embedder.serving.models import MULTILINGUAL_ENCODER, Model, Precision, TextReader, Vectors


class SentenceSettings(Settings):
    encoder: str = Field(default="sentence-transformers/all-MiniLM-L6-v2", min_length=1)
    layers: int = Field(default=1, ge=1, le=128)
    precision: Precision = "float32"
    own_pooling: bool = True
    word_vectors: str | None = Field(default=None, min_length=1)
    infersent_version: Literal[1, 2] | None = None

    @model_validator(mode="after")
    def _infersent_is_whole(self) -> Self:
        is_state_dict = Path(self.encoder).suffix.lower() in (".pkl", ".pickle", ".pt", ".pth")
        if is_state_dict or self.word_vectors or self.infersent_version:
            if not (self.word_vectors and self.infersent_version):
                raise ValueError("InferSent needs encoder (its state dict), word_vectors and infersent_version")
            if self.layers != 1 or self.precision != "float32":
                raise ValueError(
                    "InferSent has one layer and one precision, so layers must be 1, and precision float32"
                )
        return self


class SentenceModel(SentenceSettings, Model):
    """Its rows are [layers, size]."""

    title = "sentence encoder"
    table: str = Field(default="", repr=False)
    """Where its settings stand, for messages."""

    @property
    def reads_text_as(self) -> TextReader | None:
        """InferSent reads the language of whichever word vectors it is given."""
        return None if self.word_vectors else TextReader(self.encoder, f"{self.table}.encoder", MULTILINGUAL_ENCODER)

    def load(self, device: str) -> Any:
        with needs_extra("models"):
            from capcritic.embedder.pretrained import loading
            from capcritic.embedder.text.infersent import InferSent
            from capcritic.embedder.text.transformer_layers import TransformerLayers

        with loading(f"{self.table}.encoder = '{self.encoder}'", "a sentence encoder"):
            if self.word_vectors and self.infersent_version:
                infersent = InferSent(Path(self.encoder), Path(self.word_vectors), self.infersent_version)
                return infersent.placed(device, self.precision)
            return TransformerLayers(self.encoder, self.layers, self.own_pooling).placed(device, self.precision)

    def encode(self, loaded: Any, inputs: list[str]) -> Vectors:
        return loaded.encode(inputs)

    def fingerprint(self, loaded: Any) -> str:
        return loaded.fingerprint
