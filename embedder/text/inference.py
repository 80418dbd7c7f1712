"""A transformers classifier of natural-language inference: whether one text supports or contradicts another."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from capcritic.embedder.pretrained import fingerprint_of, load_part, load_weights, vocabulary_digest
from capcritic.embedder.serving.models import Vectors
from capcritic.embedder.text.sentence_encoder import TextModel
from capcritic.embedder.text.transformer_layers import longest_input

_LABELS = ("entail", "neutral", "contradict")


class InferenceClassifier(TextModel):
    def __init__(self, name: str) -> None:
        super().__init__()
        config = load_part(transformers.AutoConfig, name)
        labels = {label.lower(): number for number, label in config.id2label.items()}
        self._columns = [number for start in _LABELS for label, number in labels.items() if label.startswith(start)]
        if not len(self._columns) == len(labels) == len(_LABELS):
            raise ValueError(f"its labels are {sorted(labels)!r:.200}, not entailment, neutral and contradiction")
        self.model = load_weights(transformers.AutoModelForSequenceClassification, name, config)
        self._tokenizer: Any = load_part(transformers.AutoTokenizer, name, padding_side="right")
        self._max_tokens = longest_input(config, self._tokenizer)
        self.eval()

    @torch.inference_mode()
    def encode(self, pairs: Sequence[tuple[str, str]]) -> Vectors:
        """For each premise and claim, the logits of entailment, neutral and contradiction."""
        premises, claims = map(list, zip(*pairs, strict=True))
        tokens = self._tokenizer(premises, claims, split_special_tokens=True, verbose=False)
        lengths = np.array([*map(len, tokens["input_ids"])])
        logits = np.zeros((len(pairs), len(_LABELS)), np.float32)
        for rows in self.passes(np.where(lengths > self._max_tokens, 0, lengths).tolist()):
            given = {key: [values[row] for row in rows] for key, values in tokens.items()}
            logits[rows] = self._logits(given)[:, self._columns].cpu().numpy()
        for row in np.flatnonzero(lengths > self._max_tokens).tolist():
            logits[row] = self.encode(_halves(*pairs[row])).mean(axis=0)
        return logits

    def digest(self) -> str:
        return fingerprint_of(self.model, f"{self._max_tokens} {vocabulary_digest(self._tokenizer)}")

    def _logits(self, tokens: dict[str, list[list[int]]]) -> Tensor:
        if not self._unpadded:
            return self.model(**self._tokenizer.pad(tokens, return_tensors="pt", verbose=False).to(self.device)).logits
        *_, firsts = self._unpadded(tokens["input_ids"], tokens.get("token_type_ids"), only_first=True)
        pooler = getattr(self.model, "pooler", None) or self.model.base_model.pooler
        return self.model.classifier(pooler(firsts[:, None]))


def _halves(premise: str, claim: str) -> list[tuple[str, str]]:
    """For a pair that has more tokens than the model reads: two, each with half of the longer text."""
    if len(premise) >= len(claim):
        return [(premise[: len(premise) // 2], claim), (premise[len(premise) // 2 :], claim)]
    return [(premise, claim[: len(claim) // 2]), (premise, claim[len(claim) // 2 :])]
