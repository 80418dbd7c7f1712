"""A transformers classifier of natural-language inference: whether one text supports or contradicts another."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn

from capcritic.embedder.pretrained import fingerprint_of, load_part, load_weights, vocabulary_digest
from capcritic.embedder.serving.models import Vectors
from capcritic.embedder.text.sentence_encoder import batches_by_length
from capcritic.embedder.text.transformer_layers import longest_input

_LABELS = ("entail", "neutral", "contradict")


class InferenceClassifier(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        config = load_part(transformers.AutoConfig, name)
        labels = {label.lower(): number for number, label in config.id2label.items()}
        self._columns = [number for start in _LABELS for label, number in labels.items() if label.startswith(start)]
        if not len(self._columns) == len(labels) == len(_LABELS):
            raise ValueError(f"its labels are {sorted(labels)!r:.200}, not entailment, neutral and contradiction")
        self.model: Any = load_weights(transformers.AutoModelForSequenceClassification, name, config)
        self._tokenizer: Any = load_part(transformers.AutoTokenizer, name, padding_side="right")
        self._max_tokens = longest_input(config, self._tokenizer)
        self.eval()

    @torch.inference_mode()
    def encode(self, pairs: Sequence[tuple[str, str]]) -> Vectors:
        """For each premise and claim, the logits of entailment, neutral and contradiction."""
        premises, claims = map(list, zip(*pairs, strict=True))
        tokens = self._tokenizer(premises, claims, split_special_tokens=True, verbose=False)
        lengths = np.array([*map(len, tokens["input_ids"])])
        logits, device = np.zeros((len(pairs), len(_LABELS)), np.float32), self.model.device
        for rows in batches_by_length(np.where(lengths > self._max_tokens, 0, lengths).tolist(), device.type):
            given = {key: [values[row] for row in rows] for key, values in tokens.items()}
            padded = self._tokenizer.pad(given, return_tensors="pt", verbose=False).to(device)
            with _only_near_positions(self.model, int(lengths[rows[0]])):
                logits[rows] = self.model(**padded).logits[:, self._columns].cpu().numpy()
        for row in np.flatnonzero(lengths > self._max_tokens).tolist():
            logits[row] = self.encode(_halves(*pairs[row])).mean(axis=0)
        return logits

    def fingerprint(self) -> str:
        return fingerprint_of(self.model, f"{self._max_tokens} {vocabulary_digest(self._tokenizer)}")


@contextmanager
def _only_near_positions(model: Any, length: int) -> Iterator[None]:
    """DeBERTa scores each token against all 512 distances, and then reads those that occur. This skips the others."""
    encoder = model.deberta.encoder if model.config.model_type == "deberta-v2" else None
    attentions = [layer.attention.self for layer in encoder.layer] if encoder and encoder.relative_attention else []
    if not (encoder and attentions) or length >= (reach := attentions[0].pos_ebd_size):
        yield
        return
    near = encoder.get_rel_embedding()[reach - length : reach + length]
    encoder.get_rel_embedding = lambda: near
    for attention in attentions:
        attention.pos_ebd_size = length
    try:
        yield
    finally:
        del encoder.get_rel_embedding
        for attention in attentions:
            attention.pos_ebd_size = reach


def _halves(premise: str, claim: str) -> list[tuple[str, str]]:
    """For a pair that has more tokens than the model reads: two, each with half of the longer text."""
    if len(premise) >= len(claim):
        return [(premise[: len(premise) // 2], claim), (premise[len(premise) // 2 :], claim)]
    return [(premise, claim[: len(claim) // 2]), (premise, claim[len(claim) // 2 :])]
