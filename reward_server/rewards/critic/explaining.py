"""The evidence about a caption, as a person would want to be told it."""

from collections import Counter

import numpy as np

from capcritic.common.explanations import Excerpt, Explanation
from capcritic.reward_server.rewards.critic.evidence import Evidence
from capcritic.reward_server.rewards.critic.matching import Numbers, Passage, References

_ENOUGH_FOR_A_WORD, _ENOUGH_FOR_A_SENTENCE, _ENTAILED = 0.5, 0.45, 0.75
_MOST_MISSING_WORDS = 20


def explanation_of(text: str, evidence: Evidence | None, references: list[str]) -> Explanation:
    """`references` are those that have a word."""
    if evidence is None:
        return Explanation(caption=text, missing_sentences=references)
    caption, found = evidence.caption, evidence.match
    spans = [span for sentence in caption.sentences for span in sentence.spans]
    by_sentence = found.sentence_support
    word_support = _support_of_words(caption, evidence.references)
    doubted = _lacking(caption, word_support)
    if evidence.verdicts is not None:
        verdicts = evidence.verdicts @ [1, 0.5, 0]
        by_sentence = np.minimum(by_sentence, verdicts)
        # In a sentence that the references entail, a word without a match is only a paraphrase.
        doubted = [at for at in doubted if verdicts[caption.sentence_of[at]] < _ENTAILED]

    said = {*caption.places}
    missing: Counter[str] = Counter()
    missing_sentences: list[str] = []
    passages = evidence.references.passages
    by_words = np.split(found.word_coverage, np.cumsum([len(each.weights) for each in passages]))
    by_meanings = np.split(found.sentence_coverage, np.cumsum([len(each.sentences) for each in passages]))
    for written, reference, by_word, by_meaning in zip(references, passages, by_words, by_meanings, strict=False):
        words = [word for sentence in reference.sentences for word in sentence.words]
        for at in _lacking(reference, by_word):
            missing[words[at]] += reference.weights[at]
        lacking = (reference.sentences[at] for at in np.flatnonzero(by_meaning < _ENOUGH_FOR_A_SENTENCE).tolist())
        missing_sentences += [written[slice(*sentence.span)] for sentence in lacking]
    return Explanation(
        caption=text,
        unsupported_words=[Excerpt.of(text, spans[at], word_support[at]) for at in doubted],
        unsupported_sentences=[
            Excerpt.of(text, caption.sentences[at].span, by_sentence[at])
            for at in np.flatnonzero(by_sentence < _ENOUGH_FOR_A_SENTENCE).tolist()
        ],
        missing_words=[word for word, _ in missing.most_common() if word not in said][:_MOST_MISSING_WORDS],
        missing_sentences=[*dict.fromkeys(missing_sentences)],
    )


def _support_of_words(caption: Passage, references: References) -> Numbers:
    """Each word's best match. The score lowers that for a word which is used again, but a repeat is no invention."""
    vectors = caption.vectors[caption.is_word]
    support = np.zeros(len(vectors))
    for reference in references.passages:
        support = np.maximum(support, (vectors @ reference.vectors.T).max(axis=1))
        support[np.isin(caption.hashes[caption.is_word], reference.hashes)] = 1
    return support.clip(max=1)


def _lacking(passage: Passage, matched: Numbers) -> list[int]:
    """Words that carry little, such as articles, are passed over."""
    typical = (passage.sentence_weights / np.bincount(passage.sentence_of))[passage.sentence_of]
    # A word that is said several times in a row shares its weight among them, so each such run is added up again.
    hashes = passage.hashes[passage.is_word]
    run_of = np.cumsum(np.diff(hashes, prepend=hashes[:1]) != 0)
    weights = np.bincount(run_of, passage.weights)[run_of]
    return np.flatnonzero((matched < _ENOUGH_FOR_A_WORD) & (weights >= 0.9 * typical)).tolist()
