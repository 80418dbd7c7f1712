"""InferSent (Conneau et al. 2017): a bidirectional LSTM over fixed word vectors, with max pooling over time."""

import codecs
import hashlib
import pickle
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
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
# The tokens that start and end a sentence, for each version of InferSent.
_BOUNDARY_TOKENS = {1: ("<s>", "</s>"), 2: ("<p>", "</p>")}
_INPUT_WEIGHTS_KEY = "enc_lstm.weight_ih_l0"
_LSTM_GATES = 4
_MAX_CACHED_WORDS = 100_000


class InferSent(SentenceEncoder):
    """The InferSent encoder, loaded from its published state dict and a file of word vectors."""

    def __init__(self, state_dict: Path, word_vectors: Path, version: int) -> None:
        super().__init__()
        weights = _load_state_dict(state_dict)
        gate_rows, word_size = weights[_INPUT_WEIGHTS_KEY].shape
        self.enc_lstm = nn.LSTM(word_size, gate_rows // _LSTM_GATES, bidirectional=True)
        self.load_state_dict(weights)

        self.shape = (1, 2 * self.enc_lstm.hidden_size)
        self._word_vectors = WordVectorFile(word_vectors, word_size)
        self._version = version

    def tokenize(self, texts: Sequence[str]) -> list[list[str]]:
        start_token, end_token = _BOUNDARY_TOKENS[self._version]
        sentences = []
        for text in texts:
            words = [start_token, *text.split()[:MAX_WORDS], end_token]
            sentences.append([word for word in words if word in self._word_vectors])
        return sentences

    def forward(self, sentences: Sequence[list[str]]) -> Tensor:
        vectors = np.stack([self._word_vectors.vector(word) for word in chain.from_iterable(sentences)])
        lengths = [len(sentence) for sentence in sentences]
        sequences = torch.from_numpy(vectors).to(self.device).split(lengths)

        # cuDNN uses TF32 by default, which would change a vector by more than rewards may differ between devices.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            packed_states, _ = self.enc_lstm(pack_sequence(list(sequences), enforce_sorted=False))

        # The original code of version 1 pads with zeros, which can win the maximum. Padding with minus infinity gives
        # the result that the original code gives for a sentence on its own.
        states, _ = pad_packed_sequence(packed_states, padding_value=-torch.inf)
        return states.amax(0)[:, None]

    def digest(self) -> str:
        return weights_digest(self, f"{self._version} {self._word_vectors.digest}")


def _load_state_dict(path: Path) -> dict[str, Tensor]:
    try:
        weights = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, EOFError, LookupError) as error:
        # torch's own message recommends loading it unsafely.
        raise ValueError("it is not a state dict of tensors alone, and nothing else is unpickled") from error

    if not isinstance(weights, dict) or _INPUT_WEIGHTS_KEY not in weights:
        raise ValueError(f"it is not InferSent's state dict, which holds {_INPUT_WEIGHTS_KEY}")
    return weights


class WordVectorFile:
    """A GloVe or fastText text file.

    Such a file takes gigabytes. So one pass records the offset of each word's line, and vectors are read on demand.
    """

    def __init__(self, path: Path, size: int) -> None:
        self._path = path.resolve()
        self._size = size
        self._offsets, self.digest = _index_word_vectors(path, size)
        self.vector = lru_cache(_MAX_CACHED_WORDS)(self._read_vector)

    def __contains__(self, word: str) -> bool:
        return word.encode(errors="replace") in self._offsets

    def _read_vector(self, word: str) -> NDArray[np.float32]:
        try:
            with self._path.open("rb") as file:
                file.seek(self._offsets[word.encode(errors="replace")])
                numbers = file.readline().split()[1:]
                return np.array(numbers, np.float32).reshape(self._size)
        except (OSError, ValueError) as error:
            raise RewardError(f"{self._path}: cannot read the vector of {word!r}: {error}") from error


def _index_word_vectors(path: Path, size: int) -> tuple[dict[bytes, int], str]:
    """Returns the offset of each word's line, and the file's SHA-256. Raises `ValueError` for vectors of another size.

    GloVe has a few entries of several words, which look like longer vectors. Those entries are skipped, as long as they
    do not outnumber the ordinary entries.
    """
    offsets: dict[bytes, int] = {}
    digest = hashlib.sha256()
    offset = 0
    skipped_lines = 0

    with path.open("rb") as file:
        for line_number, raw_line in enumerate(file, start=1):
            digest.update(raw_line)
            line = raw_line.removeprefix(codecs.BOM_UTF8).replace(b"\t", b" ").strip()

            # Splitting is slow, so it is only done for unusual lines: a header, aligned columns, or several words.
            value_count = line.count(b" ")
            if value_count != size:
                value_count = len(line.split()) - 1
            is_header = not offsets and value_count == 1 and line.replace(b" ", b"").isdigit()

            if value_count == size and not is_header:
                word = line[: line.index(b" ")]
                offsets.setdefault(word, offset)
            elif line and not is_header:
                skipped_lines += 1
                if value_count < size or skipped_lines > len(offsets):
                    raise ValueError(
                        f"{path}, line {line_number:,}: expected a word and {size} numbers, as text with spaces "
                        f"between them, but found {value_count} after the word"
                    )
            offset += len(raw_line)

    if not offsets:
        raise ValueError(f"{path} holds no word vectors")
    return offsets, digest.hexdigest()
