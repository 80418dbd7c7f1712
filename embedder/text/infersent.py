"""InferSent (Conneau et al. 2017): a bidirectional LSTM over fixed word vectors, with the maximum taken over time."""

import pickle
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence

from capcritic.embedder.pretrained import weights_digest
from capcritic.embedder.text.sentence_encoder import SentenceEncoder
from capcritic.embedder.text.word_vectors import WordVectors

MAX_WORDS = 512
_MARKS = {1: ("<s>", "</s>"), 2: ("<p>", "</p>")}
_INPUT_WEIGHTS = "enc_lstm.weight_ih_l0"


class InferSent(SentenceEncoder):
    def __init__(self, state_dict: Path, word_vectors: Path, version: int) -> None:
        super().__init__()
        try:
            weights = torch.load(state_dict, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, EOFError, LookupError) as error:
            # torch's own message recommends the unsafe way.
            raise ValueError("it is not a state dict of tensors alone, and nothing else is unpickled") from error
        if not isinstance(weights, dict) or _INPUT_WEIGHTS not in weights:
            raise ValueError(f"it is not InferSent's state dict, which holds {_INPUT_WEIGHTS}")
        gates, word_size = weights[_INPUT_WEIGHTS].shape
        self.enc_lstm = nn.LSTM(word_size, gates // 4, bidirectional=True)
        self.load_state_dict(weights)
        self.shape = (1, 2 * self.enc_lstm.hidden_size)
        self._words, self._version = WordVectors(word_vectors, word_size), version

    def tokenize(self, texts: Sequence[str]) -> list[list[str]]:
        first, last = _MARKS[self._version]
        marked = ([first, *text.split()[:MAX_WORDS], last] for text in texts)
        return [[word for word in words if word in self._words] for words in marked]

    def forward(self, sentences: Sequence[list[str]]) -> Tensor:
        vectors = np.stack([self._words.vector(word) for sentence in sentences for word in sentence])
        words = torch.from_numpy(vectors).to(self.device).split([*map(len, sentences)])
        # cuDNN's default, TF32, would move a vector by more than rewards may differ.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            packed, _ = self.enc_lstm(pack_sequence(list(words), enforce_sorted=False))
        # Version 1's own code lets the padding's zeros win the maximum. This is what it gives a sentence alone.
        return pad_packed_sequence(packed, padding_value=-torch.inf)[0].amax(0)[:, None]

    def fingerprint(self) -> str:
        return weights_digest(self, f"{self._version} {self._words.digest}")
