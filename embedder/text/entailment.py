"""Runs a natural language inference (NLI) classifier, which says whether one text entails or contradicts another."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from capcritic.embedder.pretrained import load_pretrained_component, load_weights, model_fingerprint, vocabulary_digest
from capcritic.embedder.serving.models import Vectors
from capcritic.embedder.text.sentence_encoder import TextModel
from capcritic.embedder.text.transformer_layers import max_input_tokens

# How the names of the three labels begin, in the order of the output's columns.
_LABEL_PREFIXES = ("entail", "neutral", "contradict")


class EntailmentClassifier(TextModel):
    """A transformers sequence classifier whose labels are entailment, neutral and contradiction, in any order."""

    def __init__(self, name: str) -> None:
        super().__init__()
        config = load_pretrained_component(transformers.AutoConfig, name)
        self._label_ids = _find_label_ids(config)
        self.model = load_weights(transformers.AutoModelForSequenceClassification, name, config)
        self._tokenizer: Any = load_pretrained_component(transformers.AutoTokenizer, name, padding_side="right")
        self._max_tokens = max_input_tokens(config, self._tokenizer)
        self.eval()

    @torch.inference_mode()
    def encode(self, pairs: Sequence[tuple[str, str]]) -> Vectors:
        """Returns the logits of entailment, neutral and contradiction for each pair of a premise and a hypothesis.

        A pair that is too long for the model is split in two, and gets the mean of the two results.
        """
        premises = [premise for premise, _ in pairs]
        hypotheses = [hypothesis for _, hypothesis in pairs]
        tokens = self._tokenizer(premises, hypotheses, split_special_tokens=True, verbose=False)
        lengths = np.array([len(token_ids) for token_ids in tokens["input_ids"]])
        is_too_long = lengths > self._max_tokens

        logits = np.zeros((len(pairs), len(_LABEL_PREFIXES)), np.float32)
        lengths_to_batch = np.where(is_too_long, 0, lengths)  # A length of 0 leaves a pair out of the batches.
        for rows in self.plan_batches(lengths_to_batch.tolist()):
            batch = {}
            for key, values in tokens.items():
                batch[key] = [values[row] for row in rows]
            logits[rows] = self._classify(batch)[:, self._label_ids].cpu().numpy()

        for row in np.flatnonzero(is_too_long).tolist():
            premise, hypothesis = pairs[row]
            logits[row] = self.encode(_split_pair(premise, hypothesis)).mean(axis=0)
        return logits

    def digest(self) -> str:
        return model_fingerprint(self.model, f"{self._max_tokens} {vocabulary_digest(self._tokenizer)}")

    def _classify(self, tokens: dict[str, list[list[int]]]) -> Tensor:
        """Returns the logits for a batch of tokenized pairs, in the model's own order of labels."""
        if self._unpadded is None:
            padded = self._tokenizer.pad(tokens, return_tensors="pt", verbose=False)
            return self.model(**padded.to(self.device)).logits

        *_, class_tokens = self._unpadded(tokens["input_ids"], tokens.get("token_type_ids"), only_class_tokens=True)
        # DeBERTa keeps its pooler beside the classifier, and BERT in the base model.
        pooler = getattr(self.model, "pooler", None) or self.model.base_model.pooler
        return self.model.classifier(pooler(class_tokens[:, None]))


def _find_label_ids(config: Any) -> list[int]:
    """Returns the ids of entailment, neutral and contradiction.

    Raises `ValueError` if the model has different labels.
    """
    ids_by_label = {label.lower(): label_id for label_id, label in config.id2label.items()}
    label_ids = []
    for prefix in _LABEL_PREFIXES:
        label_ids += [label_id for label, label_id in ids_by_label.items() if label.startswith(prefix)]

    if len(label_ids) != len(_LABEL_PREFIXES) or len(ids_by_label) != len(_LABEL_PREFIXES):
        raise ValueError(f"its labels are {sorted(ids_by_label)!r:.200}, not entailment, neutral and contradiction")
    return label_ids


def _split_pair(premise: str, hypothesis: str) -> list[tuple[str, str]]:
    """Returns two pairs, each with the shorter text and one half of the longer text."""
    if len(premise) >= len(hypothesis):
        middle = len(premise) // 2
        return [(premise[:middle], hypothesis), (premise[middle:], hypothesis)]
    middle = len(hypothesis) // 2
    return [(premise, hypothesis[:middle]), (premise, hypothesis[middle:])]
