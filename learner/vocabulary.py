"""Words to token numbers and back."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Self

from capcritic.common.tokenizer import TRAINING_TOKENIZER, join_tokens, tokenize

UNKNOWN = 0
END = 1  # Also the first input, where it stands for the start.
_RESERVED = ("<unk>", "<end>")


class Vocabulary:
    def __init__(self, words: Sequence[str], tokenizer: str = TRAINING_TOKENIZER) -> None:
        self.words, self.tokenizer = list(words), tokenizer
        self.never_written = [UNKNOWN]
        self._spellings = [*_RESERVED, *words]
        self._numbers = {word: number for number, word in enumerate(words, start=len(_RESERVED))}

    @classmethod
    def count(cls, captions: Iterable[str], min_count: int, tokenizer: str = TRAINING_TOKENIZER) -> Self:
        counts = Counter(word for caption in captions for word in tokenize(caption, tokenizer))
        return cls(sorted(word for word, count in counts.items() if count >= min_count), tokenizer)

    def __len__(self) -> int:
        return len(self._spellings)

    def numbers_of(self, words: Iterable[str]) -> list[int]:
        """Of those that are in it."""
        return sorted(self._numbers[word] for word in words if word in self._numbers)

    def encode(self, caption: str) -> list[int]:
        return [*(self._numbers.get(word, UNKNOWN) for word in tokenize(caption, self.tokenizer)), END]

    def decode(self, tokens: Iterable[int]) -> str:
        return join_tokens([self._spellings[token] for token in tokens if token != END], self.tokenizer)
