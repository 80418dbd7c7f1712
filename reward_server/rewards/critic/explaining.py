"""Turns the critic's evidence into an explanation: what a caption says without support, and what it leaves out."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain

import numpy as np

from capcritic.common.explanations import Excerpt, Explanation
from capcritic.reward_server.rewards.critic.evidence import Evidence
from capcritic.reward_server.rewards.critic.matching import Floats, Passage, References

# A word or a sentence is reported if its best match is below its threshold.
_WORD_MATCH_THRESHOLD = 0.5
_SENTENCE_MATCH_THRESHOLD = 0.45
# What entailment, neutral and contradiction each count for in a sentence's support.
_SUPPORT_BY_NLI_LABEL = [1, 0.5, 0]
_ENTAILED_THRESHOLD = 0.75
# A word with less than this fraction of its sentence's mean weight, such as an article, is never reported.
_MIN_RELATIVE_WORD_WEIGHT = 0.9
_MAX_MISSING_WORDS = 20


def explain_caption(text: str, evidence: Evidence | None, references: list[str]) -> Explanation:
    """Explains the score of the caption `text`. `references` are its image's references that have at least one word."""
    if evidence is None:
        return Explanation(caption=text, missing_sentences=references)
    return Explanation(
        caption=text,
        unsupported_words=_find_unsupported_words(text, evidence),
        unsupported_sentences=_find_unsupported_sentences(text, evidence),
        missing_words=_find_missing_words(evidence),
        missing_sentences=_find_missing_sentences(evidence, references),
    )


def _find_unsupported_words(text: str, evidence: Evidence) -> list[Excerpt]:
    caption = evidence.caption
    support = _best_word_matches(caption, evidence.references)
    unsupported = _unmatched_content_words(caption, support)

    if evidence.nli_probabilities is not None:
        # In a sentence that the references entail, a word without a match is only a paraphrase.
        is_entailed = evidence.nli_probabilities @ _SUPPORT_BY_NLI_LABEL >= _ENTAILED_THRESHOLD
        unsupported = [word for word in unsupported if not is_entailed[caption.word_sentences[word]]]

    spans = list(chain.from_iterable(sentence.spans for sentence in caption.sentences))
    return [Excerpt.from_span(text, spans[word], support[word]) for word in unsupported]


def _find_unsupported_sentences(text: str, evidence: Evidence) -> list[Excerpt]:
    support = evidence.match.sentence_support
    if evidence.nli_probabilities is not None:
        support = np.minimum(support, evidence.nli_probabilities @ _SUPPORT_BY_NLI_LABEL)

    unsupported = np.flatnonzero(support < _SENTENCE_MATCH_THRESHOLD).tolist()
    return [Excerpt.from_span(text, evidence.caption.sentences[index].span, support[index]) for index in unsupported]


def _find_missing_words(evidence: Evidence) -> list[str]:
    """Returns the references' words that the caption does not cover, with the greatest total weight first."""
    passages = evidence.references.passages
    word_counts = [len(passage.word_weights) for passage in passages]
    coverages = _split_by_reference(evidence.match.word_coverage, word_counts)

    missing_weights: Counter[str] = Counter()
    for passage, coverage in zip(passages, coverages, strict=True):
        words = list(chain.from_iterable(sentence.words for sentence in passage.sentences))
        for index in _unmatched_content_words(passage, coverage):
            missing_weights[words[index]] += passage.word_weights[index]

    caption_tokens = set(evidence.caption.tokens)
    missing_words = [word for word, _ in missing_weights.most_common() if word not in caption_tokens]
    return missing_words[:_MAX_MISSING_WORDS]


def _find_missing_sentences(evidence: Evidence, reference_texts: Sequence[str]) -> list[str]:
    """Returns the references' distinct sentences that the caption does not cover, as the references spell them."""
    passages = evidence.references.passages
    sentence_counts = [len(passage.sentences) for passage in passages]
    coverages = _split_by_reference(evidence.match.sentence_coverage, sentence_counts)

    missing_sentences = []
    for reference_text, passage, coverage in zip(reference_texts, passages, coverages, strict=False):
        for index in np.flatnonzero(coverage < _SENTENCE_MATCH_THRESHOLD).tolist():
            start, end = passage.sentences[index].span
            missing_sentences.append(reference_text[start:end])
    return list(dict.fromkeys(missing_sentences))


def _split_by_reference(values: Floats, counts: Sequence[int]) -> list[Floats]:
    return np.split(values, np.cumsum(counts)[:-1])


def _best_word_matches(caption: Passage, references: References) -> Floats:
    """Returns each caption word's best match in any reference, which is 1 if a reference has the word itself.

    `Match.word_support` is lower for a word that the caption repeats. This function does not use that value, because a
    repeated word is not an invented word.
    """
    word_vectors = caption.token_vectors[caption.is_word]
    word_hashes = caption.token_hashes[caption.is_word]

    best_matches = np.zeros(len(word_vectors))
    for reference in references.passages:
        cosines = word_vectors @ reference.token_vectors.T
        best_matches = np.maximum(best_matches, cosines.max(axis=1))
        best_matches[np.isin(word_hashes, reference.token_hashes)] = 1
    return best_matches.clip(max=1)


def _unmatched_content_words(passage: Passage, best_matches: Floats) -> list[int]:
    """Returns the indices of the words that match poorly, apart from words of little weight, such as articles."""
    mean_weight_by_sentence = passage.sentence_weights / np.bincount(passage.word_sentences)
    typical_weights = mean_weight_by_sentence[passage.word_sentences]

    # A word that occurs several times in a row has its weight spread over them, so each such run is summed.
    word_hashes = passage.token_hashes[passage.is_word]
    starts_new_run = np.diff(word_hashes, prepend=word_hashes[:1]) != 0
    run_ids = np.cumsum(starts_new_run)
    run_weights = np.bincount(run_ids, passage.word_weights)[run_ids]

    is_content_word = run_weights >= _MIN_RELATIVE_WORD_WEIGHT * typical_weights
    return np.flatnonzero(is_content_word & (best_matches < _WORD_MATCH_THRESHOLD)).tolist()
