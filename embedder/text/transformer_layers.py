"""Wraps any transformers text encoder as a sentence encoder, which pools each of its last layers over the tokens."""

import json
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from capcritic.embedder.pretrained import load_pretrained_component, load_weights, model_fingerprint, vocabulary_digest
from capcritic.embedder.text.pooling import MEAN_POOLING, load_pooling
from capcritic.embedder.text.sentence_encoder import SentenceEncoder

MAX_TOKENS = 512
_RESERVED_POSITIONS = 2  # Models of the RoBERTa family number their positions from 2.


def max_input_tokens(config: Any, tokenizer: Any) -> int:
    """Returns the number of tokens in the longest input that the model is given, which is at most `MAX_TOKENS`."""
    positions = getattr(config, "max_position_embeddings", None) or 0
    limit = tokenizer.model_max_length
    if 0 < positions < limit:  # The tokenizer states no limit, or one that the model cannot meet.
        limit = positions - _RESERVED_POSITIONS
    return min(MAX_TOKENS, limit)


class TransformerSentenceEncoder(SentenceEncoder):
    """A transformers text encoder that returns one pooled vector from each of its last `layers` layers."""

    def __init__(self, name: str, layers: int, own_pooling: bool = True) -> None:
        super().__init__()
        config = load_pretrained_component(transformers.AutoConfig, name)
        model = load_weights(transformers.AutoModel, name, config)
        if model.main_input_name != "input_ids":
            raise ValueError(f"it takes {model.main_input_name}, not text")
        self.model = model.get_encoder() if config.is_encoder_decoder else model

        self._tokenizer = _load_tokenizer(name, self.model)
        self.max_tokens = max_input_tokens(config, self._tokenizer)
        self._layers = layers
        self.pooling = load_pooling(name) if own_pooling else MEAN_POOLING
        self.eval()

        # One trial run shows the number of layers and their size, whatever the configuration calls them.
        with torch.no_grad():
            states = self._hidden_states(self.tokenize(["a dog"]))
        if layers > len(states):
            raise ValueError(f"it has {len(states)} layers, and {layers} were asked for")
        self.shape = (layers, states[-1].shape[-1])

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        tokens = self._tokenizer(
            [self.pooling.prompt + text for text in texts],
            truncation=True,
            max_length=self.max_tokens,
            return_attention_mask=False,
            return_token_type_ids=False,
            split_special_tokens=True,  # A "[SEP]" in a caption is ordinary text, and not a separator.
        )
        return tokens["input_ids"]

    def forward(self, sentences: Sequence[list[int]]) -> Tensor:
        last_layers = self._hidden_states(sentences)[-self._layers :]
        lengths = torch.tensor([len(sentence) for sentence in sentences], device=self.device)
        return torch.stack([self.pooling.pool(states, lengths) for states in last_layers], dim=1)

    def digest(self) -> str:
        usage: list[int | str] = [self._layers, self.max_tokens, vocabulary_digest(self._tokenizer)]
        # Plain mean pooling is left out, so that the fingerprints in stored caches and runs still match.
        if self.pooling != MEAN_POOLING:
            usage += [self.pooling.mode, self.pooling.prompt]
        return model_fingerprint(self.model, json.dumps(usage))

    def _hidden_states(self, sentences: Sequence[list[int]]) -> list[Tensor]:
        """Returns each layer's output as [tokens, size], with the sentences concatenated and no padding."""
        if self._unpadded is not None:
            return list(self._unpadded(sentences))

        lengths = [len(sentence) for sentence in sentences]
        longest = max(lengths)
        pad_token_id = self._tokenizer.pad_token_id or 0
        padded = [sentence + [pad_token_id] * (longest - len(sentence)) for sentence in sentences]
        token_ids = torch.tensor(padded, device=self.device)
        mask = torch.arange(longest, device=self.device) < torch.tensor(lengths, device=self.device)[:, None]

        output = self.model(input_ids=token_ids, attention_mask=mask.long(), output_hidden_states=True)
        real_tokens = mask.nonzero(as_tuple=True)
        layer_outputs = output.hidden_states[1:]  # The first entry is the output of the embeddings.
        return [states[real_tokens].float() for states in layer_outputs]


def _load_tokenizer(name: str, model: Any) -> Any:
    """Loads a model's tokenizer. Raises `ValueError` if its files are missing, or if it does not fit the model."""
    tokenizer = load_pretrained_component(transformers.AutoTokenizer, name)
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ValueError("it has no tokenizer files")

    embedding_count = model.get_input_embeddings().num_embeddings
    if len(tokenizer) > embedding_count:
        raise ValueError(f"its tokenizer has {len(tokenizer):,} tokens, and the model only {embedding_count:,}")

    tokenizer.truncation_side = "right"
    return tokenizer
