"""InferSent (Conneau et al. 2017): a bidirectional LSTM over fixed word vectors, with the maximum taken over time."""

import codecs
import hashlib
import pickle
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence

from capcritic.common.errors import RewardError
from capcritic.embedder.pretrained import weights_digest
from capcritic.embedder.text.sentence_encoder import SentenceEncoder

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

    def digest(self) -> str:
        return weights_digest(self, f"{self._version} {self._words.digest}")


_WORDS_IN_MEMORY = 100_000


class WordVectors:
    """A GloVe or fastText file, which takes gigabytes. One pass notes where each word's line is, for reading later."""

    def __init__(self, path: Path, size: int) -> None:
        self._path, self._size = path.resolve(), size
        self._starts: dict[bytes, int] = {}
        digest, start, other_sizes = hashlib.sha256(), 0, 0
        with path.open("rb") as file:
            for number, raw in enumerate(file, start=1):
                digest.update(raw)
                line = raw.removeprefix(codecs.BOM_UTF8).replace(b"\t", b" ").strip()
                numbers = line.count(b" ")
                # Splitting is slow, so it is kept for a header, aligned columns, and GloVe's entries of several words.
                if numbers != size:
                    numbers = len(line.split()) - 1
                is_header = not self._starts and numbers == 1 and line.replace(b" ", b"").isdigit()
                if numbers == size and not is_header:
                    self._starts.setdefault(line[: line.index(b" ")], start)
                elif line and not is_header:
                    other_sizes += 1
                    if numbers < size or other_sizes > len(self._starts):
                        raise ValueError(
                            f"{path}, line {number:,}: expected a word and {size} numbers, as text with spaces "
                            f"between them, but found {numbers} after the word"
                        )
                start += len(raw)
        if not self._starts:
            raise ValueError(f"{path} holds no word vectors")
        self.digest = digest.hexdigest()
        self.vector = lru_cache(_WORDS_IN_MEMORY)(self._read)

    def __contains__(self, word: str) -> bool:
        return word.encode(errors="replace") in self._starts

    def _read(self, word: str) -> NDArray[np.float32]:
        try:
            with self._path.open("rb") as file:
                file.seek(self._starts[word.encode(errors="replace")])
                return np.array(file.readline().split()[1:], np.float32).reshape(self._size)
        except (OSError, ValueError) as error:
            raise RewardError(f"{self._path}: cannot read the vector of {word!r}: {error}") from error
