"""Words to token numbers and back."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Self

from capcritic.common.tokenizer import tokenize

UNKNOWN = 0
END = 1  # Also the first input, where it stands for the start.
_RESERVED = ("<unk>", "<end>")


class Vocabulary:
    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        self._spellings = [*_RESERVED, *words]
        self._numbers = {word: number for number, word in enumerate(words, start=len(_RESERVED))}

    @classmethod
    def count(cls, captions: Iterable[str], min_count: int) -> Self:
        counts = Counter(word for caption in captions for word in tokenize(caption))
        return cls(sorted(word for word, count in counts.items() if count >= min_count))

    def __len__(self) -> int:
        return len(self._spellings)

    def encode(self, caption: str) -> list[int]:
        return [*(self._numbers.get(word, UNKNOWN) for word in tokenize(caption)), END]

    def decode(self, tokens: Iterable[int]) -> str:
        return " ".join([self._spellings[token] for token in tokens if token != END])
