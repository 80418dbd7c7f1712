"""Matches a caption's words, bigrams and sentences to the same units of its references, by their embeddings' cosines.

Support says how well a piece of the caption is matched in the references. Coverage says how well a piece of a reference
is matched in the caption. docs/rewards.md describes the method.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from capcritic.common.deadline import check_deadline
from capcritic.common.sentences import Sentence, count_repetitions
from capcritic.embedder.serving.models import Vectors

Embeddings = Mapping[tuple[str, ...], Vectors]
"""The word model's output for each sentence, keyed by the sentence's pieces."""
Floats = NDArray[np.float64]

# This token stands before, between and after the sentences, so that bigrams also match how sentences begin and end. It
# is not the empty string, because that hashes to 0, which is the value of padding.
_BOUNDARY = " "
# Embeddings barely tell "in a grass" from "in the grass", so this fraction of a bigram's match is for identical words.
_EXACT_MATCH_WEIGHT = 0.25
# A caption is matched in chunks, and its references in batches, so that memory grows with one of them and not both.
_SENTENCES_PER_CHUNK = 12
_TOKENS_PER_REFERENCE_BATCH = 1024
_EPSILON = 1e-9


@dataclass(frozen=True)
class Passage:
    """A caption or a reference with its embeddings. Its tokens are its words and the boundaries of its sentences."""

    sentences: Sequence[Sentence]
    tokens: list[str]
    token_hashes: NDArray[np.int64]
    is_word: NDArray[np.bool_]
    """Whether each token is a word, and not a boundary."""
    token_vectors: Vectors
    """A unit vector for each token. A boundary has a cosine of 1 with every boundary, and of 0 with every word."""
    word_weights: Floats
    """The norm of each word's embedding, which the encoder has learned to make large for words that matter."""
    word_sentences: NDArray[np.int64]
    """The index of the sentence that each word is in."""
    sentence_weights: Floats
    """The sum of the word weights in each sentence."""
    sentence_vectors: Vectors
    """A unit vector for each sentence."""

    @classmethod
    def build(cls, sentences: Sequence[Sentence], embeddings: Embeddings) -> Self:
        """Builds the passage of one or more sentences, all of which must be in `embeddings`."""
        tokens = [_BOUNDARY]
        for sentence in sentences:
            tokens += sentence.words
            tokens.append(_BOUNDARY)
        token_hashes = np.array([hash(token) for token in tokens])
        is_word = token_hashes != hash(_BOUNDARY)

        # The word model's first row is the sentence's vector, and the other rows are the words' vectors.
        outputs = [embeddings[sentence.pieces].astype(np.float32) for sentence in sentences]
        sentence_embeddings = np.array([output[0] for output in outputs])
        word_embeddings = np.concatenate([output[1:] for output in outputs])

        # Boundaries get an extra dimension of their own.
        token_vectors = np.zeros((len(tokens), word_embeddings.shape[1] + 1), np.float32)
        token_vectors[is_word, :-1] = _normalize(word_embeddings)
        token_vectors[~is_word, -1] = 1

        word_weights = np.linalg.norm(word_embeddings, axis=1).astype(np.float64) + _EPSILON
        word_sentences = np.arange(len(sentences)).repeat([len(sentence.words) for sentence in sentences])
        return cls(
            sentences=sentences,
            tokens=tokens,
            token_hashes=token_hashes,
            is_word=is_word,
            token_vectors=token_vectors,
            word_weights=word_weights,
            word_sentences=word_sentences,
            sentence_weights=np.bincount(word_sentences, word_weights).astype(float),
            sentence_vectors=_normalize(sentence_embeddings),
        )

    @property
    def bigram_count(self) -> int:
        return len(self.tokens) - 1


class _ReferenceBatch(NamedTuple):
    """The arrays of several references, stacked along a first axis and padded with zeros, which match nothing."""

    token_vectors: Vectors
    token_hashes: NDArray[np.int64]
    sentence_vectors: Vectors
    word_mask: NDArray[np.bool_]
    bigram_mask: NDArray[np.bool_]
    sentence_mask: NDArray[np.bool_]

    @classmethod
    def build(cls, passages: Sequence[Passage]) -> Self:
        return cls(
            token_vectors=_pad_and_stack([passage.token_vectors for passage in passages]),
            token_hashes=_pad_and_stack([passage.token_hashes for passage in passages]),
            sentence_vectors=_pad_and_stack([passage.sentence_vectors for passage in passages]),
            word_mask=_pad_and_stack([passage.is_word for passage in passages]),
            bigram_mask=_pad_and_stack([np.ones(passage.bigram_count, np.bool_) for passage in passages]),
            sentence_mask=_pad_and_stack([np.ones(len(passage.sentences), np.bool_) for passage in passages]),
        )


class References:
    """An image's references, prepared once for all of its captions."""

    def __init__(self, passages: Sequence[Passage]) -> None:
        self.passages = passages
        count = len(passages)

        longest = max(len(passage.tokens) for passage in passages)
        batch_size = max(_TOKENS_PER_REFERENCE_BATCH // longest, 1)
        batch_starts = range(0, count, batch_size)
        self.batches = [_ReferenceBatch.build(passages[start : start + batch_size]) for start in batch_starts]

        # The size of an average reference, in three units.
        bigram_counts = [passage.bigram_count for passage in passages]
        self.mean_weight = float(sum(passage.word_weights.sum() for passage in passages) / count)
        self.mean_bigrams = fmean(bigram_counts)
        self.mean_sentences = fmean(len(passage.sentences) for passage in passages)

        # The share of coverage that each word, bigram and sentence has, for one reference after another. Each of the
        # three arrays sums to 1, and every reference counts equally.
        word_shares = [passage.word_weights / passage.word_weights.sum() for passage in passages]
        sentence_shares = [passage.sentence_weights / passage.word_weights.sum() for passage in passages]
        self.word_shares = np.concatenate(word_shares) / count
        self.bigram_shares = np.repeat(np.divide(1 / count, bigram_counts), bigram_counts)
        self.sentence_shares = np.concatenate(sentence_shares) / count


class Match(NamedTuple):
    """How one caption matches its references. Support and coverage are from 0 to 1."""

    word_support: Floats
    """The best match of each of the caption's words, in any reference."""
    bigram_support: Floats
    """The best match of each of the caption's pairs of adjacent tokens."""
    sentence_support: Floats
    """The best match of each of the caption's sentences."""
    word_coverage: Floats
    """The best match in the caption of each of the references' words. The references follow each other in the array."""
    bigram_coverage: Floats
    """The best match in the caption of each of the references' pairs of adjacent tokens."""
    sentence_coverage: Floats
    """The best match in the caption of each of the references' sentences."""
    order: float
    """A measure of word order.

    It is how well the caption's bigrams match, relative to how well they would match if the best matches of each
    bigram's two tokens were adjacent.
    """
    direction: float
    """How well the caption's bigrams match, relative to how well they match backwards. Shuffled words get about 1."""
    repeats: int
    """The number of words that only repeat what the caption has already said."""


class _Support(NamedTuple):
    """The best matches of a caption, or of a chunk of it. The last four fields give `order` and `direction`."""

    words: NDArray[Any]
    bigrams: NDArray[Any]
    sentences: NDArray[Any]
    forward_bigrams: NDArray[Any]
    """The best match of each bigram by cosines alone, with no weight on identical words."""
    backward_bigrams: NDArray[Any]
    """The best match of each bigram, by cosines alone, in the reversed references."""
    first_tokens: NDArray[Any]
    """The best match of each bigram's first token on its own."""
    second_tokens: NDArray[Any]
    """The best match of each bigram's second token on its own."""


class Coverage(NamedTuple):
    """The best matches of all the references, or of a batch of them."""

    words: NDArray[Any]
    bigrams: NDArray[Any]
    sentences: NDArray[Any]


class _Chunk(NamedTuple):
    """Some consecutive sentences of a caption, and their tokens, including the boundaries at both ends."""

    sentences: slice
    tokens: slice


def match_caption(caption: Passage, references: References, is_cut_off: bool) -> Match:
    """Matches a caption to its references.

    If the caption was cut off, its last bigram, which marks the end of the text, matches nothing.
    """
    earlier_uses = _count_earlier_uses(caption.tokens)
    chunks = list(_split_into_chunks(caption, _SENTENCES_PER_CHUNK))

    batch_supports = []
    batch_coverages = []
    for reference_batch in references.batches:
        results = [_match_chunk(caption, chunk, earlier_uses, reference_batch, is_cut_off) for chunk in chunks]
        chunk_supports, chunk_coverages = zip(*results, strict=True)
        batch_supports.append(_merge_fields(chunk_supports, np.concatenate))
        batch_coverages.append(_merge_fields(chunk_coverages, np.maximum.reduce))
    support = _Support(*_merge_fields(batch_supports, np.maximum.reduce))
    coverage = Coverage(*_merge_fields(batch_coverages, np.concatenate))

    forward_total = support.forward_bigrams.sum()
    backward_total = support.backward_bigrams.sum()
    best_possible_total = np.minimum(support.first_tokens, support.second_tokens).sum()
    return Match(
        word_support=support.words,
        bigram_support=support.bigrams,
        sentence_support=support.sentences,
        word_coverage=coverage.words,
        bigram_coverage=coverage.bigrams,
        sentence_coverage=coverage.sentences,
        order=forward_total / (best_possible_total + _EPSILON),
        direction=forward_total / (backward_total + _EPSILON),
        repeats=count_repetitions(caption.sentences, [passage.sentences for passage in references.passages]),
    )


def coverage_by_sentence(caption: Passage, references: References, is_cut_off: bool) -> Coverage:
    """Returns what each of the caption's sentences covers by itself. Each field has a row for each sentence."""
    earlier_uses = _count_earlier_uses(caption.tokens)
    by_sentence = []
    for sentence in _split_into_chunks(caption, sentences_per_chunk=1):
        by_batch = [_match_chunk(caption, sentence, earlier_uses, batch, is_cut_off)[1] for batch in references.batches]
        by_sentence.append(_merge_fields(by_batch, np.concatenate))
    return Coverage(*(np.stack(rows) for rows in zip(*by_sentence, strict=True)))


def _merge_fields(results: Sequence[Sequence[NDArray[Any]]], merge: Callable[[Any], Any]) -> list[Floats]:
    """Merges several results field by field, and converts each field to float64."""
    if len(results) == 1:
        return [array.astype(float) for array in results[0]]
    return [merge(arrays).astype(float) for arrays in zip(*results, strict=True)]


def _split_into_chunks(caption: Passage, sentences_per_chunk: int) -> Iterator[_Chunk]:
    boundaries = np.flatnonzero(~caption.is_word)
    for start in range(0, len(caption.sentences), sentences_per_chunk):
        stop = min(start + sentences_per_chunk, len(caption.sentences))
        yield _Chunk(sentences=slice(start, stop), tokens=slice(boundaries[start], boundaries[stop] + 1))


def _match_chunk(
    caption: Passage, chunk: _Chunk, earlier_uses: NDArray[np.int64], references: _ReferenceBatch, is_cut_off: bool
) -> tuple[_Support, Coverage]:
    """Matches one chunk of a caption to one batch of references."""
    check_deadline()
    is_word = caption.is_word[chunk.tokens]

    # Each of these tables has the axes [piece of the caption, reference, piece of that reference].
    token_cosines = _cosines(caption.token_vectors[chunk.tokens], references.token_vectors)
    is_identical = caption.token_hashes[chunk.tokens, None, None] == references.token_hashes
    token_matches = (1 - _EXACT_MATCH_WEIGHT) * token_cosines + np.float32(_EXACT_MATCH_WEIGHT) * is_identical
    is_last_chunk = chunk.tokens.stop == len(caption.tokens)
    if is_cut_off and is_last_chunk:
        token_matches[-1] = 0
    word_matches = token_cosines[is_word]
    bigram_matches = _bigram_matches(token_matches)
    sentence_matches = _cosines(caption.sentence_vectors[chunk.sentences], references.sentence_vectors)

    # A word that the caption uses more often than a reference does gets ever worse matches in that reference, much as
    # BLEU clips its counts.
    uses_in_caption = earlier_uses[chunk.tokens][is_word, None]
    uses_in_reference = is_identical[is_word].sum(axis=2)
    ranks = np.where(uses_in_caption < uses_in_reference, 0, uses_in_caption)

    best_token_cosines = token_cosines.max(axis=(1, 2))
    support = _Support(
        words=_nth_best(word_matches, ranks).max(axis=1),
        bigrams=bigram_matches.max(axis=(1, 2)),
        sentences=sentence_matches.max(axis=(1, 2)),
        forward_bigrams=_bigram_matches(token_cosines).max(axis=(1, 2)),
        backward_bigrams=_bigram_matches(token_cosines[..., ::-1]).max(axis=(1, 2)),
        first_tokens=best_token_cosines[:-1],
        second_tokens=best_token_cosines[1:],
    )
    coverage = Coverage(
        words=word_matches.max(axis=0)[references.word_mask],
        bigrams=bigram_matches.max(axis=0)[references.bigram_mask],
        sentences=sentence_matches.max(axis=0)[references.sentence_mask],
    )
    return support, coverage


def _cosines(caption_vectors: Vectors, reference_vectors: Vectors) -> Vectors:
    """Returns the cosines of unit vectors [n, size] and [references, m, size] as [n, references, m], clipped at 0."""
    reference_count, length, size = reference_vectors.shape
    products = caption_vectors @ reference_vectors.reshape(-1, size).T
    return products.clip(0, 1).reshape(len(caption_vectors), reference_count, length)


def _bigram_matches(token_matches: Vectors) -> Vectors:
    """Returns the table of matches between bigrams. Two bigrams match as well as the worse of their two tokens do."""
    return np.minimum(token_matches[:-1, :, :-1], token_matches[1:, :, 1:])


def _count_earlier_uses(tokens: Sequence[str]) -> NDArray[np.int64]:
    """Returns the number of times that each token occurs before its own position."""
    uses: dict[str, int] = {}
    earlier_uses = []
    for token in tokens:
        count = uses.get(token, 0)
        earlier_uses.append(count)
        uses[token] = count + 1
    return np.array(earlier_uses)


def _nth_best(word_matches: Vectors, ranks: NDArray[np.int64]) -> Vectors:
    """Returns [words, references]: each word's match of the given rank in each reference, where rank 0 is the best."""
    selected = word_matches.max(axis=2)

    # Only the entries with a rank above 0 need sorting.
    needs_sorting = np.nonzero(ranks)
    entry_count = len(needs_sorting[0])
    if entry_count:
        ascending = np.sort(word_matches[needs_sorting])
        # A rank beyond the reference's length gets its worst match. That is 0, since a boundary matches no word.
        clipped_ranks = ranks[needs_sorting].clip(max=word_matches.shape[2] - 1)
        selected[needs_sorting] = ascending[np.arange(entry_count), -1 - clipped_ranks]
    return selected


def _pad_and_stack(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Stacks arrays that differ in length along a new first axis, padding them with zeros."""
    longest = max(len(array) for array in arrays)
    stacked = np.zeros((len(arrays), longest, *arrays[0].shape[1:]), arrays[0].dtype)
    for index, array in enumerate(arrays):
        stacked[index, : len(array)] = array
    return stacked


def _normalize(vectors: Vectors) -> Vectors:
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + _EPSILON)
