"""The compiled metrics as rewards. `evaluate` uses these too, and must not wait for what others import."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from capcritic.reward_server.bleu import bleu_scores, bleu_statistics
from capcritic.reward_server.candidates import Candidates
from capcritic.reward_server.chrf import chrf_scores, chrf_statistics
from capcritic.reward_server.cider import cider_d
from capcritic.reward_server.ngrams import MAX_ORDER
from capcritic.reward_server.reference_set import ReferenceSet
from capcritic.reward_server.rouge import rouge_l


class Reward(Protocol):
    def score(self, candidates: Candidates, references: ReferenceSet) -> NDArray[np.float64]:
        """One number per caption, which does not depend on the other captions."""


class CiderReward:
    def score(self, candidates: Candidates, references: ReferenceSet) -> NDArray[np.float64]:
        ended = candidates.with_end_token
        return cider_d(references.cider, candidates.images, candidates.tokenized, ended, candidates.end_token)


@dataclass(frozen=True)
class BleuReward:
    order: int

    def score(self, candidates: Candidates, references: ReferenceSet) -> NDArray[np.float64]:
        return bleu_scores(bleu_statistics(candidates, references))[:, self.order - 1]


class RougeReward:
    def score(self, candidates: Candidates, references: ReferenceSet) -> NDArray[np.float64]:
        return rouge_l(candidates, references)


class ChrfReward:
    def score(self, candidates: Candidates, references: ReferenceSet) -> NDArray[np.float64]:
        return chrf_scores(chrf_statistics(candidates, references))


NGRAM_REWARDS: dict[str, Reward] = {
    "cider": CiderReward(),
    **{f"bleu_{order}": BleuReward(order) for order in range(1, MAX_ORDER + 1)},
    "rouge_l": RougeReward(),
    "chrf": ChrfReward(),
}
