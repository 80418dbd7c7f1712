"""Any transformers text encoder, with each of its last layers pooled over a sentence's tokens."""

import json
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from capcritic.embedder.pretrained import fingerprint_of, load_part, load_weights, vocabulary_digest
from capcritic.embedder.text.pooling import MEAN, pooling_of
from capcritic.embedder.text.sentence_encoder import SentenceEncoder

MAX_TOKENS = 512
_RESERVED_POSITIONS = 2  # RoBERTa's family starts counting there.


def longest_input(config: Any, tokenizer: Any) -> int:
    """In tokens."""
    positions, stated = getattr(config, "max_position_embeddings", None) or 0, tokenizer.model_max_length
    return min(MAX_TOKENS, stated if positions <= 0 or stated <= positions else positions - _RESERVED_POSITIONS)


class TransformerLayers(SentenceEncoder):
    def __init__(self, name: str, layers: int, own_pooling: bool = True) -> None:
        super().__init__()
        config = load_part(transformers.AutoConfig, name)
        model = load_weights(transformers.AutoModel, name, config)
        if model.main_input_name != "input_ids":
            raise ValueError(f"it takes {model.main_input_name}, not text")
        self.model = model.get_encoder() if config.is_encoder_decoder else model
        self._tokenizer: Any = load_part(transformers.AutoTokenizer, name)
        if len(self._tokenizer) <= len(self._tokenizer.all_special_tokens):
            raise ValueError("it has no tokenizer files")
        if len(self._tokenizer) > (words := self.model.get_input_embeddings().num_embeddings):
            raise ValueError(f"its tokenizer has {len(self._tokenizer):,} tokens, and the model only {words:,}")
        self._tokenizer.truncation_side = "right"
        self.max_tokens = longest_input(config, self._tokenizer)
        self._layers = layers
        self.pooling = pooling_of(name) if own_pooling else MEAN
        self.eval()
        with torch.no_grad():
            states = self._hidden_states(self.tokenize(["a dog"]))
        if layers > len(states):
            raise ValueError(f"it has {len(states)} layers, and {layers} were asked for")
        self.shape = (layers, states[-1].shape[-1])

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        # A caption that spells "[SEP]" is words, not a separator.
        options = {"return_attention_mask": False, "return_token_type_ids": False, "split_special_tokens": True}
        prompted = [self.pooling.prompt + text for text in texts]
        return self._tokenizer(prompted, truncation=True, max_length=self.max_tokens, **options)["input_ids"]

    def forward(self, sentences: Sequence[list[int]]) -> Tensor:
        states, lengths = self._hidden_states(sentences), torch.tensor([*map(len, sentences)], device=self.device)
        return torch.stack([self.pooling.pooled(layer, lengths) for layer in states[-self._layers :]], 1)

    def digest(self) -> str:
        usage = [self._layers, self.max_tokens, vocabulary_digest(self._tokenizer)]
        # The plain mean adds nothing, so that the vectors and runs which were stored with it still match.
        return fingerprint_of(self.model, json.dumps(usage if self.pooling == MEAN else [*usage, *self.pooling]))

    def _hidden_states(self, sentences: Sequence[list[int]]) -> list[Tensor]:
        """Each layer's output, [tokens, size], with one sentence's tokens after another's."""
        if self._unpadded:
            return [*self._unpadded(sentences)]
        longest, padding = max(map(len, sentences)), [self._tokenizer.pad_token_id or 0]
        tokens = torch.tensor([each + padding * (longest - len(each)) for each in sentences], device=self.device)
        lengths = torch.tensor([*map(len, sentences)], device=self.device)
        mask = torch.arange(longest, device=self.device) < lengths[:, None]
        output = self.model(input_ids=tokens, attention_mask=mask.long(), output_hidden_states=True)
        places = mask.nonzero(as_tuple=True)
        return [state[places].float() for state in output.hidden_states[1:]]
