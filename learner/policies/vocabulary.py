"""A vocabulary of whole words, which turns captions into token ids and back."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Self

from capcritic.common.tokenizer import TRAINING_TOKENIZER, join_tokens, tokenize

UNKNOWN = 0
END = 1  # It is also the decoder's first input, where it stands for the start of the caption.
_RESERVED_TOKENS = ("<unk>", "<end>")

# Three ids below this fit in one 64-bit integer.
_MAX_VOCABULARY_SIZE = 2**21

Span = tuple[int, int]
"""The start and end of a token in a text, so that the token is `text[start:end]`."""


def pack_trigram(first: Any, second: Any, third: Any) -> Any:
    """Packs three token ids into one integer. The ids may be integers or tensors."""
    return (first * _MAX_VOCABULARY_SIZE + second) * _MAX_VOCABULARY_SIZE + third


class Vocabulary:
    """The tokens that a captioner reads and writes: `UNKNOWN`, `END`, and then `words` in their order."""

    def __init__(self, words: Sequence[str], tokenizer: str = TRAINING_TOKENIZER, trigrams: Sequence[int] = ()) -> None:
        """`trigrams` are the packed trigrams of the training captions, if beam search is to favour them."""
        self.words = list(words)
        self.tokenizer = tokenizer
        self.trigrams = sorted(trigrams)
        self.banned_tokens = [UNKNOWN]
        """The tokens that decoding never produces."""
        self._token_texts = [*_RESERVED_TOKENS, *words]
        self._token_by_word = {word: token for token, word in enumerate(words, start=len(_RESERVED_TOKENS))}
        self._added_texts: dict[int, str] = {}

    @classmethod
    def from_captions(cls, captions: Iterable[str], min_count: int, tokenizer: str = TRAINING_TOKENIZER) -> Self:
        """Builds the vocabulary of the words that occur at least `min_count` times in `captions`."""
        counts: Counter[str] = Counter()
        for caption in captions:
            counts.update(tokenize(caption, tokenizer))
        frequent_words = sorted(word for word, count in counts.items() if count >= min_count)
        return cls(frequent_words, tokenizer)

    def __len__(self) -> int:
        return len(self._token_texts)

    def known_tokens(self, words: Iterable[str]) -> list[int]:
        """Returns the sorted ids of those `words` that are in the vocabulary."""
        return sorted(self._token_by_word[word] for word in words if word in self._token_by_word)

    def collect_trigrams(self, captions: Iterable[str]) -> list[int]:
        """Returns the distinct trigrams of `captions`, packed and sorted. A caption's start and end count as tokens."""
        trigrams: set[int] = set()
        for caption in captions:
            tokens = [END, *self.encode(caption)]
            trigrams.update(map(pack_trigram, tokens, tokens[1:], tokens[2:]))
        return sorted(trigrams)

    def encode(self, caption: str) -> list[int]:
        """Returns the caption's token ids, followed by `END`."""
        tokens = [self._token_by_word.get(word, UNKNOWN) for word in tokenize(caption, self.tokenizer)]
        return [*tokens, END]

    def decode(self, tokens: Iterable[int]) -> str:
        """Returns the text of `tokens`, leaving out every `END`."""
        words = [self._token_texts[token] for token in tokens if token != END]
        return join_tokens(words, self.tokenizer)

    def added_text(self, token: int) -> str:
        """Returns the text that a token usually adds to a caption, with any space before it.

        It is only an approximation for a subword whose text depends on its neighbours, such as a part of a character.
        """
        if token not in self._added_texts:
            # Alone, a token loses the space before it. So it is read where it follows a copy of itself.
            alone = self.decode([token])
            doubled = self.decode([token, token])
            self._added_texts[token] = doubled[len(alone) :] or " "
        return self._added_texts[token]

    def offsets(self, tokens: Sequence[int]) -> list[Span]:
        """Returns the span of each token in `decode(tokens)`, in characters.

        A span never starts or ends with whitespace. A token that adds no visible text, such as `END`, has an empty span
        at the end of the span before it. In a subword vocabulary, a character may be split over several tokens, and
        the span of each of them then includes the whole character.
        """
        text = self.decode(tokens)
        spans = []
        end = 0
        for token in tokens:
            word = "" if token == END else self._token_texts[token]
            start = text.index(word, end)  # This skips the space before the word, if its script has one.
            end = start + len(word)
            spans.append((start, end))
        return spans
