"""Each token's vector from one layer of a text encoder, as BERTScore takes them."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch.nn.functional import normalize

from capcritic.embedder.precision import FrozenModel
from capcritic.embedder.pretrained import fingerprint_of, load_part, load_weights, vocabulary_digest
from capcritic.embedder.serving.models import Vectors

_AT_ONCE = {"cpu": 32, "cuda": 256}


class TokenVectors(FrozenModel):
    def __init__(self, name: str, layer: int) -> None:
        super().__init__()
        config = load_part(transformers.AutoConfig, name)
        if config.is_encoder_decoder or not 1 <= layer <= config.num_hidden_layers:
            raise ValueError(f"it is no plain encoder with a layer {layer}")
        config.num_hidden_layers = layer  # The later ones are never loaded.
        self.model: Any = load_weights(transformers.AutoModel, name, config)
        # RoBERTa's first word is another token without its space, and the paper's scores have the space.
        spacing = {"add_prefix_space": True} if config.model_type == "roberta" else {}
        self._tokenizer: Any = load_part(transformers.AutoTokenizer, name, padding_side="right", **spacing)
        self._max_tokens = min(self._tokenizer.model_max_length, config.max_position_embeddings)
        if self._tokenizer.num_special_tokens_to_add() != 2:
            raise ValueError("its tokenizer does not put one token before a text and one after it")
        self.eval()

    def digest(self) -> str:
        return fingerprint_of(self.model, f"tokens {self._max_tokens} {vocabulary_digest(self._tokenizer)}")

    @torch.inference_mode()
    def encode(self, texts: Sequence[str]) -> list[Vectors]:
        """For each text, a unit vector for each token, the start and the end included."""
        options = {"truncation": True, "max_length": self._max_tokens, "split_special_tokens": True}
        ids = self._tokenizer([text.strip() for text in texts], **options)["input_ids"]
        order, size = sorted(range(len(ids)), key=lambda row: len(ids[row])), _AT_ONCE[self.device.type]
        found: dict[int, Vectors] = {}
        for rows in (order[start : start + size] for start in range(0, len(order), size)):
            tokens = self._tokenizer.pad({"input_ids": [ids[row] for row in rows]}, return_tensors="pt", verbose=False)
            vectors = normalize(self.model(**tokens.to(self.device)).last_hidden_state.float(), dim=2).cpu().numpy()
            found |= {row: own[: len(ids[row])].copy() for row, own in zip(rows, vectors, strict=True)}
        return [found[row] for row in range(len(ids))]
