"""From the amounts that a caption covers and invents, to its score."""

from typing import NamedTuple

import numpy as np

from capcritic.reward_server.rewards.critic.evidence import Amounts
from capcritic.reward_server.rewards.critic.matching import Numbers


class Constants(NamedTuple):
    """`python -m benchmarks.judgments.constants` chose these."""

    meaning: float = 0.3
    phrases: float = 0.4
    """The shares of coverage that whole sentences and pairs of words have. Single words have the rest."""
    unsupported_phrases: float = 0.25
    """The share that pairs of words have of what is unsupported."""
    orderly: float = 0.75
    """From this `order` up, text counts in full. Keyword lists and shuffled words are below it."""
    contradicted: float = 0.5
    left_open: float = 0.05
    """What a sentence costs when the references contradict it, or leave it open, beside one of invented words."""


# These two are a matter of what a reward should pay for, so they are not fitted.
_REPEAT_COST, _NO_ORDER = 2, 0.3


class Judgment(NamedTuple):
    """Words that add no coverage can only add to what is unsupported, so padding does not pay."""

    coverage: Numbers
    unsupported: Numbers

    @classmethod
    def of(cls, found: Amounts, by: Constants) -> "Judgment":
        covered = by.meaning * found.meaning_covered + by.phrases * found.phrases_covered
        covered += (1 - by.meaning - by.phrases) * found.words_covered
        unsupported = by.unsupported_phrases * found.phrases_unsupported
        unsupported += (1 - by.unsupported_phrases) * found.words_unsupported + _REPEAT_COST * found.repeated
        unsupported += by.contradicted * found.contradicted + by.left_open * found.left_open
        return cls(covered * np.clip((found.order - _NO_ORDER) / (by.orderly - _NO_ORDER), 0, 1), unsupported)

    @property
    def faithfulness(self) -> Numbers:
        return self.score(coverage_weight=0)

    def score(self, coverage_weight: float = 0.5) -> Numbers:
        """The weighted harmonic mean of coverage and faithfulness."""
        whole = coverage_weight + (1 - coverage_weight) * (self.coverage + self.unsupported)
        return share(self.coverage, whole)


def support(found: Amounts) -> Numbers:
    """1 where the references entail every sentence, 0 where they contradict each, and a half where they do neither."""
    return share(found.entailed + found.left_open / 2, found.entailed + found.left_open + found.contradicted)


def share(part: Numbers, whole: Numbers) -> Numbers:
    """0 for a caption that says nothing."""
    return np.divide(part, whole, out=np.zeros_like(part), where=whole > 0)
