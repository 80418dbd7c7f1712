"""Computes the critic's score from how much of the references a caption covers, and how much of it lacks support."""

from typing import NamedTuple

import numpy as np

from capcritic.reward_server.rewards.critic.evidence import Amounts
from capcritic.reward_server.rewards.critic.matching import Floats

# The `coverage_weight` at which coverage and faithfulness count equally.
EVEN_COVERAGE_WEIGHT = 0.5
# This is not fitted, because none of the captions that people judged has a loop.
_REPEAT_COST = 2
# Text in a random order keeps at least this fraction of its coverage for each of `order` and `direction`. If it kept
# none, a policy that writes only such text would have no signal to learn from.
_MIN_ORDER_FACTOR = 0.4


class Constants(NamedTuple):
    """The formula's constants, as fitted by `python -m benchmarks.judgments.constants`.

    The class's name and its fields are part of a reward's fingerprint.
    """

    meaning: float = 0.2
    """The weight of whole sentences in coverage."""
    phrasing: float = 0.5
    """The weight of bigrams in coverage. Single words have the weight that is left."""
    disorderly: float = 0.3
    """The `order` at which the factor that scales coverage starts to rise from 0, before that factor is clipped."""
    orderly: float = 0.7
    """The `order` from which coverage counts in full.

    A list of keywords has an `order` between `disorderly` and this value.
    """
    backwards: float = 0.5
    """The `direction` at which the factor that scales coverage starts to rise from 0, before that factor is clipped."""
    forwards: float = 1.12
    """The `direction` from which coverage counts in full."""
    words: float = 0.75
    """The cost of unsupported words."""
    phrases: float = 0.1
    """The cost of unsupported bigrams."""
    sentences: float = 0.3
    """The cost of unsupported sentences."""
    contradicted: float = 0.75
    """The cost of text that the references contradict."""
    left_open: float = 0.1
    """The cost of text that the references neither entail nor contradict."""


class Judgment(NamedTuple):
    """The two totals that make a caption's score.

    Words that add no coverage can only add to the unsupported total, so padding a caption never raises its score.
    """

    coverage: Floats
    """How much of the references the caption covers, from 0 to 1."""
    unsupported: Floats
    """The weighted amount of text that the references do not support."""

    @classmethod
    def from_amounts(cls, amounts: Amounts, constants: Constants) -> "Judgment":
        """Computes the two totals as weighted sums of `amounts`, with the weights in `constants`."""
        word_weight = 1 - constants.meaning - constants.phrasing
        coverage = constants.meaning * amounts.meaning_covered + constants.phrasing * amounts.phrases_covered
        coverage += word_weight * amounts.words_covered

        unsupported = constants.words * amounts.words_unsupported + constants.phrases * amounts.phrases_unsupported
        unsupported += constants.sentences * amounts.sentences_unsupported + _REPEAT_COST * amounts.repeated
        unsupported += constants.contradicted * amounts.contradicted + constants.left_open * amounts.left_open

        order_factor = _ramp(amounts.order, constants.disorderly, constants.orderly)
        direction_factor = _ramp(amounts.direction, constants.backwards, constants.forwards)
        return cls(coverage * (order_factor * direction_factor), unsupported)

    @property
    def faithfulness(self) -> Floats:
        """The coverage, divided by the sum of the coverage and the unsupported total."""
        return self.score(coverage_weight=0)

    def score(self, coverage_weight: float = EVEN_COVERAGE_WEIGHT) -> Floats:
        """Returns the weighted harmonic mean of coverage and faithfulness."""
        denominator = coverage_weight + (1 - coverage_weight) * (self.coverage + self.unsupported)
        return _divide_or_zero(self.coverage, denominator)


def entailment_support(amounts: Amounts) -> Floats:
    """Returns how well the references support a caption, according to the NLI classifier.

    The value is 1 if they entail every sentence, 0 if they contradict every sentence, and 0.5 if they do neither.
    """
    total = amounts.entailed + amounts.left_open + amounts.contradicted
    return _divide_or_zero(amounts.entailed + amounts.left_open / 2, total)


def _ramp(values: Floats, low: float, high: float) -> Floats:
    """Maps `low` to 0 and `high` to 1 linearly, and clips the result to between `_MIN_ORDER_FACTOR` and 1."""
    return np.clip((values - low) / (high - low), _MIN_ORDER_FACTOR, 1)


def _divide_or_zero(numerator: Floats, denominator: Floats) -> Floats:
    """Returns the quotient, or 0 where the denominator is 0, as it is for an empty caption."""
    return np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator > 0)
