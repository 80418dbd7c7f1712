"""Which of the references' sentences a caption's sentence is held against.

They are chosen by shared words, and not by a model's vectors, where rounding could tip the choice between two batches.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

from capcritic.common.sentences import Sentence

_MOST_SENTENCES, _ENOUGH_WORDS = 5, 55
_STEM_LETTERS = 4
# What a word is still worth once a chosen sentence has it, so that the next is chosen for the claim's other words.
_WORTH_AGAIN = 0.25


class Premises:
    def __init__(self, sentences: Iterable[Sentence]) -> None:
        # Sorted, so that the order of the references changes nothing.
        self._sentences = sorted({each.text: each for each in sentences}.values(), key=lambda each: each.text)
        self._having: dict[str, list[int]] = defaultdict(list)
        for number, sentence in enumerate(self._sentences):
            for stem in _stems(sentence):
                self._having[stem].append(number)

    def pair_for(self, claim: Sentence) -> tuple[str, str]:
        """The premise and the claim, as the entailment model takes them."""
        worth = {stem: 1 / len(self._having[stem]) for stem in _stems(claim) if stem in self._having}
        chosen: list[int] = []
        words, most = 0, min(_MOST_SENTENCES, len(self._sentences))
        while len(chosen) < most and words < _ENOUGH_WORDS:
            shared = Counter(dict.fromkeys(range(most), 0.0))
            for stem, value in worth.items():
                shared.update(dict.fromkeys(self._having[stem], value))
            chosen.append(max(shared.keys() - chosen, key=lambda number: (shared[number], -number)))
            words += len((best := self._sentences[chosen[-1]]).words)
            worth |= {stem: worth[stem] * _WORTH_AGAIN for stem in _stems(best) if stem in worth}
        return " ".join(f"{self._sentences[number].text}." for number in sorted(chosen)), f"{claim.text}."


def _stems(sentence: Sentence) -> list[str]:
    return sorted({word[:_STEM_LETTERS] for word in sentence.words})
