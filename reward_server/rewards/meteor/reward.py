"""METEOR's score, from the counts of a caption's alignment with its best reference."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from capcritic.common.deadline import check_deadline
from capcritic.common.errors import DataError
from capcritic.common.tokenizer import spaced_tokens_of_all
from capcritic.embedder.serving.models import Models
from capcritic.reward_server.rewards.base import Batch, Table
from capcritic.reward_server.rewards.english import coco_folder, require_english, sanitized, why_not_english
from capcritic.reward_server.rewards.meteor.alignment import CHUNKS, FUNCTION_WORDS, MATCHED, WORDS, count_aligned
from capcritic.reward_server.rewards.meteor.language import english
from capcritic.reward_server.rewards.meteor.matching import Texts
from capcritic.reward_server.rewards.meteor.paraphrases import paraphrases
from capcritic.reward_server.rewards.protocols import SummedReward
from capcritic.reward_server.rewards.traits import Traits
from capcritic.reward_server.sets.caption_set import CaptionSet

# The paper's, for English: recall against precision, the penalty's shape and size, and content against function words.
_ALPHA, _BETA, _GAMMA, _DELTA = 0.85, 0.2, 0.6, 0.75
_BY_KIND = (1.0, 0.6, 0.8, 0.6)
_END = "<END>"  # No word is left in capitals.


class Meteor(SummedReward):
    traits = Traits(title="METEOR")

    def require_installed(self) -> None:
        """It aligns one pair, so that the index and the kernel are built before any actor or request waits for them."""
        coco_folder("meteor")
        count_aligned(Texts.of([["a"]], table := paraphrases(), _END), table, np.zeros((1, 2), np.int32))

    def check(self, data: CaptionSet, corpus: CaptionSet) -> None:
        if refusal := self._refusal(data):
            raise DataError(refusal)

    def prepare(self, data: CaptionSet, models: Models) -> str | None:
        """Why it cannot score this set. That is raised only if it is asked to, since a service prepares every set."""
        return self._refusal(data)

    def warnings(self, batch: Batch, state: str | None) -> list[str]:
        require_english(
            batch.captions, "predictions", self.traits.title
        )  # Of a corpus. A sample in training may be anything.
        return []

    def statistics(self, batch: Batch, state: str | None) -> Table:
        if state:
            raise DataError(state)
        parts = (self._best_counts(batch, rows) for rows in batch.slices())
        return np.concatenate([np.zeros((0, CHUNKS + 1)), *parts])

    def from_statistics(self, rows: Table) -> Table:
        words, function = rows[:, WORDS : WORDS + 2], rows[:, FUNCTION_WORDS : FUNCTION_WORDS + 2]
        matched = rows[:, MATCHED:CHUNKS].reshape(len(rows), len(_BY_KIND), 2, 2)
        weighted = np.einsum("rkcs,k,c->rs", matched, _BY_KIND, (_DELTA, 1 - _DELTA))
        with np.errstate(divide="ignore", invalid="ignore"):
            precision, recall = (weighted / (_DELTA * (words - function) + (1 - _DELTA) * function)).T
            mean = precision * recall / (_ALPHA * precision + (1 - _ALPHA) * recall)
            fragmentation = rows[:, CHUNKS] / (matched.sum((1, 2, 3)) / 2)
        return np.nan_to_num(mean * (1 - _GAMMA * fragmentation**_BETA))

    def _refusal(self, data: CaptionSet) -> str | None:
        self.require_installed()
        return why_not_english([*chain.from_iterable(data.references)], "references", self.traits.title)

    def _best_counts(self, batch: Batch, rows: range) -> Table:
        check_deadline()
        images, own = np.unique(batch.numbers[rows], return_inverse=True)
        references = [batch.data.references[image] for image in images.tolist()]
        tokenized = spaced_tokens_of_all([*chain.from_iterable(references)], batch.data.tokenizer)
        ends = [*batch.with_end_token[rows], *[batch.end_token] * len(tokenized)]
        sentences = _split([*batch.tokenized[rows.start : rows.stop], *tokenized], ends)

        sizes = np.array([*map(len, references)])
        firsts, starts = len(rows) + sizes.cumsum() - sizes, sizes[own].cumsum() - sizes[own]
        captions = np.arange(len(rows)).repeat(sizes[own])
        pairs = np.column_stack([captions, (firsts[own] - starts)[captions] + np.arange(len(captions))])
        texts = Texts.of(sentences, table := paraphrases(), _END)
        counts = count_aligned(texts, table, pairs.astype(np.int32)).astype(np.float64)
        # A caption that matches whole, in one piece, has no penalty, and adds no chunk to its corpus.
        covered = counts[:, MATCHED:CHUNKS].sum(1)
        counts[(covered == counts[:, WORDS] + counts[:, WORDS + 1]) & (counts[:, CHUNKS] == 1), CHUNKS] = 0
        return counts[np.lexsort((-self.from_statistics(counts), captions))[starts]]


def _split(texts: Sequence[str], ends: Sequence[bool]) -> list[list[str]]:
    words_of = english().words_of
    return [words_of(sanitized(text)) + [_END] * bool(end) for text, end in zip(texts, ends, strict=True)]
