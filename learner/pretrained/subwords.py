"""A transformers tokenizer as a vocabulary."""

from collections.abc import Iterable
from typing import Any

from capcritic.learner.vocabulary import END, Vocabulary


class Subwords(Vocabulary):
    """Our numbers are the model's ids, except that its end token and id END change places."""

    def __init__(self, pieces: Any, size: int, start: int, end: int, prompt: str, tokenizer: str) -> None:
        """`size` is that of the model's logits. `tokenizer` is ours, which the rewards split the text with."""
        super().__init__([], tokenizer)
        self.pieces, self.end_id, self._size = pieces, end, size
        self.prompt_ids = [start, *self._ids(prompt.strip())]
        # Other special tokens stay possible: many models were taught to begin with one.
        useless = {pieces.unk_token_id, pieces.pad_token_id, *range(len(pieces), size)} - {None, end}
        self.banned_ids = sorted(each for each in useless if each < size)
        self.never_written = [*map(self.swapped, self.banned_ids)]

    def __len__(self) -> int:
        return self._size

    def swapped(self, number: int) -> int:
        return {END: self.end_id, self.end_id: END}.get(number, number)

    def encode(self, caption: str) -> list[int]:
        # To a byte-level tokenizer, a word that follows the prompt has a space in front.
        ids = self._ids(" " * (len(self.prompt_ids) > 1) + caption.strip())
        return [*(self.swapped(each) for each in ids if each != self.end_id), END]

    def decode(self, tokens: Iterable[int]) -> str:
        ids = [self.swapped(token) for token in tokens if token != END]
        return " ".join(self.pieces.decode(ids, skip_special_tokens=True).split())

    def _ids(self, text: str) -> list[int]:
        return self.pieces(text, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
