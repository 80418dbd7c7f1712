"""Splits the critic's score among a caption's sentences. Each earns what it adds to the score of those before it."""

import numpy as np
from numpy.typing import NDArray

from capcritic.common.sentences import repeated_word_positions
from capcritic.reward_server.rewards.base import Span
from capcritic.reward_server.rewards.critic.evidence import NLI_LABELS, Amounts, Evidence, shortfall
from capcritic.reward_server.rewards.critic.formula import Constants, Judgment
from capcritic.reward_server.rewards.critic.matching import Floats, coverage_by_sentence


def sentence_credits(evidence: Evidence | None, constants: Constants, coverage_weight: float) -> list[Span]:
    """Returns each sentence's place and credit. The credits add up to the caption's score."""
    if evidence is None:
        return []
    scores = Judgment.from_amounts(_amounts_up_to_each_sentence(evidence), constants).score(coverage_weight)
    credits = np.diff(scores, prepend=0).tolist()
    return [(*sentence.span, credit) for sentence, credit in zip(evidence.caption.sentences, credits, strict=True)]


def _amounts_up_to_each_sentence(evidence: Evidence) -> Amounts:
    """Returns the amounts of the first sentence, of the first two, and so on. All have the whole caption's order."""
    caption = evidence.caption
    references = evidence.references
    match = evidence.match
    sentence_count = len(caption.sentences)

    def running_total(values: Floats, sentence_of_each: NDArray[np.int64]) -> Floats:
        return np.bincount(sentence_of_each, values, minlength=sentence_count).cumsum()

    coverage = coverage_by_sentence(caption, references, evidence.is_cut_off)
    # A sentence of n words has n + 1 bigrams, with the boundaries on either side of it.
    bigram_counts = [len(sentence.words) + 1 for sentence in caption.sentences]
    bigram_sentences = np.arange(sentence_count).repeat(bigram_counts)
    words_unsupported = running_total(shortfall(match.word_support) * caption.word_weights, caption.word_sentences)
    phrases_unsupported = running_total(shortfall(match.bigram_support), bigram_sentences)

    # The references may excuse some repetitions, so those that count are shared equally among all.
    repeating_sentences = caption.word_sentences[repeated_word_positions(caption.sentences)]
    share_of_repeats = match.repeats / max(len(repeating_sentences), 1)
    repeats = running_total(np.full(len(repeating_sentences), share_of_repeats), repeating_sentences)

    nli_amounts = np.zeros((sentence_count, NLI_LABELS))
    if evidence.nli_probabilities is not None:
        nli_amounts = caption.sentence_weights[:, None] * evidence.nli_probabilities / references.mean_weight
    entailed, left_open, contradicted = nli_amounts.cumsum(axis=0).T

    return Amounts(
        words_covered=np.maximum.accumulate(coverage.words) @ references.word_shares,
        phrases_covered=np.maximum.accumulate(coverage.bigrams) @ references.bigram_shares,
        meaning_covered=np.maximum.accumulate(coverage.sentences) @ references.sentence_shares,
        words_unsupported=words_unsupported / references.mean_weight,
        phrases_unsupported=phrases_unsupported / references.mean_bigrams,
        sentences_unsupported=shortfall(match.sentence_support).cumsum() / references.mean_sentences,
        repeated=repeats / references.mean_bigrams,
        order=np.full(sentence_count, match.order),
        direction=np.full(sentence_count, match.direction),
        entailed=entailed,
        left_open=left_open,
        contradicted=contradicted,
    )
