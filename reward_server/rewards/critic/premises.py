"""Selects the reference sentences that serve as the premise when the NLI classifier judges a caption's sentence.

They are selected by shared words, and not by embeddings, whose rounding could change the selection between batches.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from capcritic.common.sentences import Sentence

_MAX_PREMISE_SENTENCES = 5
# No more sentences are added once the premise has this many words.
_TARGET_PREMISE_WORDS = 55
_STEM_LETTERS = 4
# A stem's weight is multiplied by this once a selected sentence has it, so that the next sentence is selected for the
# hypothesis's other words.
_COVERED_STEM_DISCOUNT = 0.25


class PremiseSelector:
    """An index of one image's reference sentences by their stems."""

    def __init__(self, sentences: Iterable[Sentence]) -> None:
        # The sentences are sorted, so that the order of the references makes no difference.
        sentences_by_text = {sentence.text: sentence for sentence in sentences}
        self._sentences = [sentences_by_text[text] for text in sorted(sentences_by_text)]

        self._indices_by_stem: dict[str, list[int]] = defaultdict(list)
        for index, sentence in enumerate(self._sentences):
            for stem in _stems(sentence):
                self._indices_by_stem[stem].append(index)

    def build_pair(self, hypothesis: Sentence) -> tuple[str, str]:
        """Returns the premise and the hypothesis as the two texts that the classifier takes."""
        selected = sorted(self._select(hypothesis))
        premise = " ".join(f"{self._sentences[index].text}." for index in selected)
        return premise, f"{hypothesis.text}."

    def _select(self, hypothesis: Sentence) -> list[int]:
        """Greedily selects the sentences that share the most stems with the hypothesis, and returns their indices."""
        # A stem that occurs in few sentences has more weight.
        shared_stems = [stem for stem in _stems(hypothesis) if stem in self._indices_by_stem]
        stem_weights = {stem: 1 / len(self._indices_by_stem[stem]) for stem in shared_stems}

        selected: list[int] = []
        word_count = 0
        max_sentences = min(_MAX_PREMISE_SENTENCES, len(self._sentences))
        while len(selected) < max_sentences and word_count < _TARGET_PREMISE_WORDS:
            index = self._best_remaining(stem_weights, selected, max_sentences)
            selected.append(index)

            sentence = self._sentences[index]
            word_count += len(sentence.words)
            for stem in _stems(sentence):
                if stem in stem_weights:
                    stem_weights[stem] *= _COVERED_STEM_DISCOUNT
        return selected

    def _best_remaining(self, stem_weights: Mapping[str, float], selected: list[int], max_sentences: int) -> int:
        """Returns the unselected sentence whose shared stems have the most weight.

        A tie goes to the earlier sentence.
        """
        # The first few sentences are always candidates, in case too few share a stem.
        overlaps = dict.fromkeys(range(max_sentences), 0.0)
        for stem, weight in stem_weights.items():
            for index in self._indices_by_stem[stem]:
                overlaps[index] = overlaps.get(index, 0.0) + weight

        candidates = overlaps.keys() - selected
        return max(candidates, key=lambda index: (overlaps[index], -index))


def _stems(sentence: Sentence) -> list[str]:
    """Returns the sentence's distinct stems in sorted order. A stem is simply the first letters of a word."""
    return sorted({word[:_STEM_LETTERS] for word in sentence.words})
