"""Computes each token's vector from one layer of a text encoder, as BERTScore does."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch.nn.functional import normalize

from capcritic.embedder.precision import FrozenModel
from capcritic.embedder.pretrained import load_pretrained_component, load_weights, model_fingerprint, vocabulary_digest
from capcritic.embedder.serving.models import Vectors

_BATCH_SIZE = {"cpu": 32, "cuda": 256}


class TokenVectors(FrozenModel):
    """A transformers encoder that is cut off after `layer`, and returns that layer's hidden states."""

    def __init__(self, name: str, layer: int) -> None:
        super().__init__()
        config = load_pretrained_component(transformers.AutoConfig, name)
        if config.is_encoder_decoder or not 1 <= layer <= config.num_hidden_layers:
            raise ValueError(f"it is no plain encoder with a layer {layer}")
        config.num_hidden_layers = layer  # The later layers are then never loaded.
        self.model: Any = load_weights(transformers.AutoModel, name, config)

        # RoBERTa tokenizes the first word differently without a leading space, and the paper's scores use the space.
        options = {"add_prefix_space": True} if config.model_type == "roberta" else {}
        self._tokenizer: Any = load_pretrained_component(
            transformers.AutoTokenizer, name, padding_side="right", **options
        )
        self._max_tokens = min(self._tokenizer.model_max_length, config.max_position_embeddings)
        if self._tokenizer.num_special_tokens_to_add() != 2:
            raise ValueError("its tokenizer does not put one token before a text and one after it")
        self.eval()

    def digest(self) -> str:
        return model_fingerprint(self.model, f"tokens {self._max_tokens} {vocabulary_digest(self._tokenizer)}")

    @torch.inference_mode()
    def encode(self, texts: Sequence[str]) -> list[Vectors]:
        """Returns [tokens, size] for each text: a unit vector for each token, including the start and end tokens."""
        stripped_texts = [text.strip() for text in texts]
        tokens = self._tokenizer(
            stripped_texts, truncation=True, max_length=self._max_tokens, split_special_tokens=True
        )
        token_ids = tokens["input_ids"]

        rows_by_length = sorted(range(len(texts)), key=lambda row: len(token_ids[row]))
        batch_size = _BATCH_SIZE[self.device.type]
        outputs: dict[int, Vectors] = {}
        for start in range(0, len(texts), batch_size):
            rows = rows_by_length[start : start + batch_size]
            padded_vectors = self._encode_batch([token_ids[row] for row in rows])
            for row, vectors in zip(rows, padded_vectors, strict=True):
                outputs[row] = vectors[: len(token_ids[row])].copy()
        return [outputs[row] for row in range(len(texts))]

    def _encode_batch(self, token_ids: list[list[int]]) -> Vectors:
        """Returns unit vectors of the shape [texts, longest text, size], including vectors for the padding."""
        padded = self._tokenizer.pad({"input_ids": token_ids}, return_tensors="pt", verbose=False)
        states = self.model(**padded.to(self.device)).last_hidden_state
        return normalize(states.float(), dim=2).cpu().numpy()
