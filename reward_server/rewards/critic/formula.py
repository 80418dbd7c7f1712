"""From the amounts that a caption covers and invents, to its score."""

from typing import NamedTuple

import numpy as np

from capcritic.reward_server.rewards.critic.evidence import Amounts
from capcritic.reward_server.rewards.critic.matching import Numbers


class Constants(NamedTuple):
    """`python -m benchmarks.judgments.constants` chose these."""

    meaning: float = 0.2
    phrasing: float = 0.5
    """The shares of coverage that whole sentences and pairs of words have. Single words have the rest."""
    disorderly: float = 0.3
    orderly: float = 0.7
    """Text counts least at the first `order`, and in full at the second. Keyword lists are between them."""
    backwards: float = 0.5
    forwards: float = 1.12
    """The same for its `direction`."""
    words: float = 0.75
    phrases: float = 0.1
    sentences: float = 0.3
    contradicted: float = 0.75
    left_open: float = 0.1
    """What each kind of unsupported text costs."""


EVEN = 0.5
# No judged caption loops, so this is not fitted.
_REPEAT_COST = 2
# Of the coverage of text without any order. At 0, a policy that writes only such text would have nothing to learn from.
_LEAST_SHARE = 0.4


class Judgment(NamedTuple):
    """Words that add no coverage can only add to what is unsupported, so padding does not pay."""

    coverage: Numbers
    unsupported: Numbers

    @classmethod
    def of(cls, found: Amounts, by: Constants) -> "Judgment":
        covered = by.meaning * found.meaning_covered + by.phrasing * found.phrases_covered
        covered += (1 - by.meaning - by.phrasing) * found.words_covered
        unsupported = by.words * found.words_unsupported + by.phrases * found.phrases_unsupported
        unsupported += by.sentences * found.sentences_unsupported + _REPEAT_COST * found.repeated
        unsupported += by.contradicted * found.contradicted + by.left_open * found.left_open
        in_order = _ramp(found.order, by.disorderly, by.orderly) * _ramp(found.direction, by.backwards, by.forwards)
        return cls(covered * in_order, unsupported)

    @property
    def faithfulness(self) -> Numbers:
        return self.score(coverage_weight=0)

    def score(self, coverage_weight: float = EVEN) -> Numbers:
        """The weighted harmonic mean of coverage and faithfulness."""
        whole = coverage_weight + (1 - coverage_weight) * (self.coverage + self.unsupported)
        return share(self.coverage, whole)


def _ramp(values: Numbers, low: float, high: float) -> Numbers:
    return np.clip((values - low) / (high - low), _LEAST_SHARE, 1)


def support(found: Amounts) -> Numbers:
    """1 where the references entail every sentence, 0 where they contradict each, and a half where they do neither."""
    return share(found.entailed + found.left_open / 2, found.entailed + found.left_open + found.contradicted)


def share(part: Numbers, whole: Numbers) -> Numbers:
    """0 for a caption that says nothing."""
    return np.divide(part, whole, out=np.zeros_like(part), where=whole > 0)
