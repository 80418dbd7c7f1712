"""Words to token numbers and back."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Self

from capcritic.common.tokenizer import TRAINING_TOKENIZER, join_tokens, tokenize

UNKNOWN = 0
END = 1  # Also the first input, where it stands for the start.
_RESERVED = ("<unk>", "<end>")

_MOST_TOKENS = 2**21


def trigram_number(first: Any, second: Any, third: Any) -> Any:
    """One number for three tokens, which may be whole numbers or tensors of them."""
    return (first * _MOST_TOKENS + second) * _MOST_TOKENS + third


class Vocabulary:
    def __init__(self, words: Sequence[str], tokenizer: str = TRAINING_TOKENIZER, trigrams: Sequence[int] = ()) -> None:
        """`trigrams` are those of the training captions, where a search is to favour them."""
        self.words, self.tokenizer, self.trigrams = list(words), tokenizer, sorted(trigrams)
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

    def trigrams_of(self, captions: Iterable[str]) -> list[int]:
        encoded = ([END, *self.encode(caption)] for caption in captions)
        return sorted({number for each in encoded for number in map(trigram_number, each, each[1:], each[2:])})

    def encode(self, caption: str) -> list[int]:
        return [*(self._numbers.get(word, UNKNOWN) for word in tokenize(caption, self.tokenizer)), END]

    def decode(self, tokens: Iterable[int]) -> str:
        return join_tokens([self._spellings[token] for token in tokens if token != END], self.tokenizer)
