"""A transformers text encoder that gives a vector for each word of a sentence."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from capcritic.embedder.text.transformer_layers import TransformerLayers

Pieces = tuple[str, ...]
"""A sentence's words, and between each two of them, what stands there."""


class WordVectors(TransformerLayers):
    def __init__(self, name: str, own_pooling: bool = True) -> None:
        super().__init__(name, layers=1, own_pooling=own_pooling)
        if len(self.tokenize([""])[0]) > self.max_tokens / 2 and self.pooling.prompt:
            raise ValueError("its prompt leaves no room for a sentence")
        if not self._tokenizer.is_fast:
            raise ValueError("its tokenizer does not say where its tokens are in the text")

    @torch.inference_mode()
    def encode_words(self, sentences: Sequence[Pieces]) -> list[NDArray[np.float16]]:
        """For each sentence: its pooled vector, and then a vector for each word."""
        options = {"return_offsets_mapping": True, "split_special_tokens": True, "verbose": False}
        prompt = self.pooling.prompt
        tokens = self._tokenizer([prompt + "".join(pieces) for pieces in sentences], **options)
        lengths = [*map(len, tokens["input_ids"])]
        found = {row: self._in_halves(sentences[row]) for row, length in enumerate(lengths) if length > self.max_tokens}
        for rows in self.passes([0 if row in found else each for row, each in enumerate(lengths)]):
            states = self._hidden_states([tokens["input_ids"][row] for row in rows])[-1].cpu().numpy()
            for row, state in zip(rows, np.split(states, np.cumsum([lengths[row] for row in rows])), strict=False):
                offsets = (np.array(tokens["offset_mapping"][row]) - len(prompt)).clip(min=0)
                text = "".join(sentences[row])
                for at in np.flatnonzero(np.array(tokens["input_ids"][row]) == self._tokenizer.unk_token_id):
                    state[at] = np.linalg.norm(state[at]) * _direction_for(text[slice(*offsets[at])], state.shape[1])
                shares = _shares(sentences[row], offsets)
                vectors = shares @ state
                if self.pooling.mode != "mean":
                    vectors[0] = self.pooling.pooled(torch.from_numpy(state), torch.tensor([len(state)]))[0].numpy()
                found[row] = vectors.astype(np.float16)  # Half the room in the caches.
        unread = (np.zeros((len(each[::2]) + 1, self.shape[1]), np.float16) for each in sentences)
        return [found.get(row, zeros) for row, zeros in enumerate(unread)]

    def _in_halves(self, pieces: Pieces) -> NDArray[np.float16]:
        """For a sentence that has more tokens than the encoder reads."""
        if len(pieces) == 1:
            middle = len(pieces[0]) // 2
            return np.mean(self.encode_words([(pieces[0][:middle],), (pieces[0][middle:],)]), axis=0)
        gap = len(pieces) // 2 | 1
        first, second = self.encode_words([pieces[:gap], pieces[gap + 1 :]])
        return np.concatenate([first[:1] / 2 + second[:1] / 2, first[1:], second[1:]])


def _direction_for(text: str, size: int) -> NDArray[np.float64]:
    """To the encoder, all the words that it cannot spell are one word. This makes each match only itself."""
    return np.random.default_rng(list(text.encode(errors="replace"))).choice([-1, 1], size) / size**0.5


def _shares(pieces: Pieces, offsets: NDArray[np.int64]) -> NDArray[np.float32]:
    """[1 + words, tokens]: how much each token counts for the sentence, and for each word that it overlaps."""
    starts, ends = np.array([0, *accumulate(map(len, pieces))]).reshape(-1, 2).T
    overlaps = (offsets[:, 0] < ends[:, None]) & (offsets[:, 1] > starts[:, None])
    # A mean would leave a rare word of three tokens, which point three ways, as short a vector as "a" has.
    of_words = overlaps / np.maximum(overlaps.sum(axis=1, keepdims=True), 1) ** 0.5
    return np.vstack([np.full(len(offsets), 1 / len(offsets)), of_words]).astype(np.float32)
