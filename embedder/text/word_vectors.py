"""Computes a vector for a sentence, and a contextual vector for each of its words, with a transformers encoder."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from capcritic.embedder.text.transformer_layers import TransformerSentenceEncoder

Pieces = tuple[str, ...]
"""A sentence as its words and the separators between them, alternating. The first and last pieces are words."""


class WordVectors(TransformerSentenceEncoder):
    """A text encoder that pools its last layer over a whole sentence, and over the tokens of each word."""

    def __init__(self, name: str, own_pooling: bool = True) -> None:
        super().__init__(name, layers=1, own_pooling=own_pooling)
        prompt_tokens = self.tokenize([""])[0]
        if self.pooling.prompt and len(prompt_tokens) > self.max_tokens / 2:
            raise ValueError("its prompt leaves no room for a sentence")
        if not self._tokenizer.is_fast:
            raise ValueError("its tokenizer does not say where its tokens are in the text")

    @torch.inference_mode()
    def encode_words(self, sentences: Sequence[Pieces]) -> list[NDArray[np.float16]]:
        """Returns [1 + words, size] for each sentence: its pooled vector, and then a vector for each word.

        A sentence that has no tokens gets zeros. The output is float16, which halves its size in the caches.
        """
        texts = [self.pooling.prompt + "".join(pieces) for pieces in sentences]
        tokens = self._tokenizer(texts, return_offsets_mapping=True, split_special_tokens=True, verbose=False)
        token_ids = tokens["input_ids"]
        lengths = [len(sentence_ids) for sentence_ids in token_ids]

        outputs: dict[int, NDArray[np.float16]] = {}
        for row, pieces in enumerate(sentences):
            if lengths[row] > self.max_tokens:
                outputs[row] = self._encode_in_halves(pieces)
                lengths[row] = 0  # This leaves the sentence out of the batches.
            elif lengths[row] == 0:
                word_count = len(pieces[::2])
                outputs[row] = np.zeros((1 + word_count, self.shape[1]), np.float16)

        for rows in self.plan_batches(lengths):
            last_layer = self._hidden_states([token_ids[row] for row in rows])[-1].cpu().numpy()
            ends = np.cumsum([lengths[row] for row in rows])
            for row, states in zip(rows, np.split(last_layer, ends[:-1]), strict=True):
                outputs[row] = self._pool_words(sentences[row], states, token_ids[row], tokens["offset_mapping"][row])

        return [outputs[row] for row in range(len(sentences))]

    def _pool_words(
        self, pieces: Pieces, states: NDArray[np.float32], token_ids: list[int], token_offsets: list[tuple[int, int]]
    ) -> NDArray[np.float16]:
        """Pools one sentence's token `states` to [1 + words, size]. The offsets count the prompt's characters too."""
        text = "".join(pieces)
        offsets = (np.array(token_offsets) - len(self.pooling.prompt)).clip(min=0)

        # The encoder cannot tell unknown words apart. Giving each unknown word its own direction makes that word match
        # only itself.
        for index in np.flatnonzero(np.array(token_ids) == self._tokenizer.unk_token_id):
            start, end = offsets[index]
            states[index] = np.linalg.norm(states[index]) * _random_unit_vector(text[start:end], states.shape[1])

        vectors = _pooling_weights(pieces, offsets) @ states
        if self.pooling.mode != "mean":
            pooled = self.pooling.pool(torch.from_numpy(states), torch.tensor([len(states)]))
            vectors[0] = pooled[0].numpy()
        return vectors.astype(np.float16)

    def _encode_in_halves(self, pieces: Pieces) -> NDArray[np.float16]:
        """Encodes a sentence that is too long for the encoder as two halves, and averages their sentence vectors."""
        if len(pieces) == 1:
            word = pieces[0]
            middle = len(word) // 2
            return np.mean(self.encode_words([(word[:middle],), (word[middle:],)]), axis=0)

        middle_separator = (len(pieces) // 2) | 1  # Separators are at the odd indices.
        first_half, second_half = self.encode_words([pieces[:middle_separator], pieces[middle_separator + 1 :]])
        sentence_vector = first_half[:1] / 2 + second_half[:1] / 2
        return np.concatenate([sentence_vector, first_half[1:], second_half[1:]])


def _random_unit_vector(text: str, size: int) -> NDArray[np.float64]:
    """Returns a random unit vector that is seeded by the text, and so is always the same for the same text."""
    rng = np.random.default_rng(list(text.encode(errors="replace")))
    return rng.choice([-1, 1], size) / size**0.5


def _pooling_weights(pieces: Pieces, offsets: NDArray[np.int64]) -> NDArray[np.float32]:
    """Returns [1 + words, tokens]: each token's weight in the sentence, and then in each word that it overlaps."""
    boundaries = np.array([0, *accumulate(len(piece) for piece in pieces)])
    word_starts, word_ends = boundaries.reshape(-1, 2).T
    token_starts, token_ends = offsets.T
    overlaps = (token_starts < word_ends[:, None]) & (token_ends > word_starts[:, None])

    # A word's tokens are divided by the square root of their number. The tokens of a rare word point in different
    # directions, so their mean would be as short as the vector of "a".
    tokens_per_word = np.maximum(overlaps.sum(axis=1, keepdims=True), 1)
    word_weights = overlaps / tokens_per_word**0.5
    sentence_weights = np.full(len(offsets), 1 / len(offsets))
    return np.vstack([sentence_weights, word_weights]).astype(np.float32)
