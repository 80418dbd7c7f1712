"""Computes METEOR's score from the counts of a caption's alignment with its best reference."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from capcritic.common.deadline import check_deadline
from capcritic.common.errors import DataError
from capcritic.common.tokenizer import spaced_tokens_batch
from capcritic.embedder.serving.models import Models
from capcritic.reward_server.rewards.base import FloatArray
from capcritic.reward_server.rewards.batch import Batch
from capcritic.reward_server.rewards.english import (
    non_english_message,
    pycocoevalcap_folder,
    require_english,
    sanitize_for_java,
)
from capcritic.reward_server.rewards.meteor.alignment import CHUNKS, FUNCTION_WORDS, MATCHED, WORDS, count_aligned
from capcritic.reward_server.rewards.meteor.language import english
from capcritic.reward_server.rewards.meteor.matching import Texts
from capcritic.reward_server.rewards.meteor.paraphrases import load_paraphrases
from capcritic.reward_server.rewards.protocols import SummedReward
from capcritic.reward_server.rewards.traits import Traits
from capcritic.reward_server.sets.caption_set import CaptionSet

# The paper's parameters for English.
_ALPHA = 0.85  # The weight of recall against precision.
_BETA = 0.2  # The exponent of the fragmentation penalty.
_GAMMA = 0.6  # The largest fragmentation penalty.
_DELTA = 0.75  # The weight of content words against function words.
_MATCH_WEIGHTS = (1.0, 0.6, 0.8, 0.6)  # The weights of exact, stem, synonym and paraphrase matches.

_END_TOKEN = "<END>"  # Words are put in lower case, so no caption can contain this word.


class Meteor(SummedReward):
    """METEOR measures how well a caption's words align with those of its best reference, from 0 to 1.

    Words match exactly, or by stem, synonym or paraphrase. The score is an F-score that favours recall, with a penalty
    for matches that are scattered or out of order. It reads only English.
    """

    traits = Traits(title="METEOR")

    def require_installed(self) -> None:
        pycocoevalcap_folder("meteor")
        # Aligning one pair builds the paraphrase index and the kernel, before any actor or request waits for them.
        _align([["a"]], np.zeros((1, 2), np.int32))

    def check(self, data: CaptionSet, corpus: CaptionSet) -> None:
        language_error = self._language_error(data)
        if language_error:
            raise DataError(language_error)

    def prepare(self, data: CaptionSet, models: Models) -> str | None:
        """Returns an error message if the set is not in English, and otherwise None.

        The error is raised only when METEOR is asked for a score, since a service prepares every set for every reward.
        """
        return self._language_error(data)

    def warnings(self, batch: Batch, state: str | None) -> list[str]:
        """Raises `DataError` if the predictions are not in English, and otherwise returns no warnings.

        The check is here because only evaluation asks for warnings. In training, a sample may be anything.
        """
        require_english(batch.captions, "predictions", self.traits.title)
        return []

    def statistics(self, batch: Batch, state: str | None) -> FloatArray:
        language_error = state
        if language_error:
            raise DataError(language_error)

        counts = [np.zeros((0, CHUNKS + 1))]  # This gives an empty batch the right shape.
        for rows in batch.slices():
            counts.append(self._best_counts(batch, rows))
        return np.concatenate(counts)

    def from_statistics(self, rows: FloatArray) -> FloatArray:
        # Each count has two sides: the caption's, which gives the precision, and the reference's, which gives recall.
        words = rows[:, WORDS : WORDS + 2]
        function_words = rows[:, FUNCTION_WORDS : FUNCTION_WORDS + 2]
        weighted_words = _DELTA * (words - function_words) + (1 - _DELTA) * function_words

        # The axes are [row, kind of match, content or function word, side].
        matched = rows[:, MATCHED:CHUNKS].reshape(len(rows), len(_MATCH_WEIGHTS), 2, 2)
        weighted_matches = np.einsum("rkcs,k,c->rs", matched, _MATCH_WEIGHTS, (_DELTA, 1 - _DELTA))
        mean_matched_words = matched.sum((1, 2, 3)) / 2

        # A caption that matches nothing gives NaN here, and 0 in the end.
        with np.errstate(divide="ignore", invalid="ignore"):
            precision, recall = (weighted_matches / weighted_words).T
            f_mean = precision * recall / (_ALPHA * precision + (1 - _ALPHA) * recall)
            fragmentation = rows[:, CHUNKS] / mean_matched_words
        return np.nan_to_num(f_mean * (1 - _GAMMA * fragmentation**_BETA))

    def _language_error(self, data: CaptionSet) -> str | None:
        self.require_installed()
        references = list(chain.from_iterable(data.references))
        return non_english_message(references, "references", self.traits.title)

    def _best_counts(self, batch: Batch, rows: range) -> FloatArray:
        """Returns the alignment counts of each of these captions with the reference that gives it the highest score."""
        check_deadline()
        images, image_indices = np.unique(batch.numbers[rows], return_inverse=True)
        references_by_image = [batch.data.references[image] for image in images.tolist()]
        references = spaced_tokens_batch(list(chain.from_iterable(references_by_image)), batch.data.tokenizer)

        sentences = _split_words(batch.tokenized[rows.start : rows.stop], batch.with_end_token[rows].tolist())
        sentences += _split_words(references, [batch.end_token] * len(references))
        reference_counts = np.array([len(image_references) for image_references in references_by_image])
        pairs, first_pairs = _pair_with_references(image_indices, reference_counts)
        counts = _align(sentences, pairs).astype(np.float64)

        # A caption that matches completely, in one chunk, has no penalty, and adds no chunk to its corpus.
        matched_words = counts[:, MATCHED:CHUNKS].sum(1)
        matches_completely = matched_words == counts[:, WORDS] + counts[:, WORDS + 1]
        counts[matches_completely & (counts[:, CHUNKS] == 1), CHUNKS] = 0

        # Sorting by caption, and then by falling score, puts each caption's best pair first among its pairs.
        pair_order = np.lexsort((-self.from_statistics(counts), pairs[:, 0]))
        return counts[pair_order[first_pairs]]


def _pair_with_references(
    image_indices: NDArray[np.int64], reference_counts: NDArray[np.int64]
) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """Pairs each caption with each reference of its image.

    Returns the pairs, and the index of each caption's first pair.

    Caption `i` has the image `image_indices[i]`, and image `j` has `reference_counts[j]` references. A pair is two
    indices into a list that has all the captions, and then each image's references.
    """
    caption_count = len(image_indices)
    first_references = caption_count + reference_counts.cumsum() - reference_counts
    pair_counts = reference_counts[image_indices]
    first_pairs = pair_counts.cumsum() - pair_counts

    captions = np.arange(caption_count).repeat(pair_counts)
    offsets_in_image = np.arange(len(captions)) - first_pairs[captions]
    references = first_references[image_indices][captions] + offsets_in_image
    return np.column_stack([captions, references]).astype(np.int32), first_pairs


def _split_words(texts: Sequence[str], ended: Sequence[bool]) -> list[list[str]]:
    """Splits each text into METEOR's words. The texts marked in `ended` get the end token as a last word."""
    language = english()
    sentences = []
    for text, has_ended in zip(texts, ended, strict=True):
        words = language.normalize_and_split(sanitize_for_java(text))
        if has_ended:
            words = [*words, _END_TOKEN]
        sentences.append(words)
    return sentences


def _align(sentences: list[list[str]], pairs: NDArray[np.int32]) -> NDArray[np.int32]:
    """Returns a row of alignment counts for each pair of indices into `sentences`."""
    paraphrase_table = load_paraphrases()
    texts = Texts.from_sentences(sentences, paraphrase_table, _END_TOKEN)
    return count_aligned(texts, paraphrase_table, pairs)
