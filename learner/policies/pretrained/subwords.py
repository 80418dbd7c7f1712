"""A transformers tokenizer as a vocabulary."""

import re
from collections.abc import Iterable
from typing import Any

from capcritic.learner.policies.vocabulary import END, Vocabulary

# WordPiece makes a token of each mark, and forgets that no space stood beside it.
_SPACES_WITHIN_A_WORD = re.compile(
    r"(?<=\w) ?(['\u2019]) (?=(?:s|t|d|m|re|ve|ll|clock)\b)|(?<=\w) ([-/]) (?=\w)|(?<=\d) ?([.:]) (?=\d)"
    r"|(?<=\d) ?(,) (?=\d{3}\b)| ([.,;:!?%])(?!\w)"
)


class Subwords(Vocabulary):
    """Our numbers are the model's ids, except that its end token and id END change places."""

    def __init__(
        self, pieces: Any, size: int, start: int, end: int, prompt: str, tokenizer: str, banned: Iterable[int] = ()
    ) -> None:
        """`size` is that of the model's logits. `tokenizer` is ours, which the rewards split the text with."""
        super().__init__([], tokenizer)
        self.pieces, self.end_id, self._size = pieces, end, size
        self.prompt_ids = [start, *self._ids(prompt.strip())]
        # Other special tokens stay possible: many models were taught to begin with one.
        useless = {pieces.unk_token_id, pieces.pad_token_id, *banned, *range(len(pieces), size)} - {None, end}
        self.banned_ids = sorted(each for each in useless if each < size)
        self.never_written = [*map(self.swapped, self.banned_ids)]
        self._loses_spacing = self._ids("t-shirt") == self._ids("t - shirt")

    def __len__(self) -> int:
        return self._size

    def swapped(self, number: int) -> int:
        return {END: self.end_id, self.end_id: END}.get(number, number)

    def encode(self, caption: str) -> list[int]:
        ids = self._ids_after_the_prompt(caption.strip())
        return [*(self.swapped(each) for each in ids if each != self.end_id), END]

    def decode(self, tokens: Iterable[int]) -> str:
        ids = [self.swapped(token) for token in tokens if token != END]
        text = " ".join(self.pieces.decode(ids, skip_special_tokens=True).split())
        return _SPACES_WITHIN_A_WORD.sub(lambda found: found[0].strip(), text) if self._loses_spacing else text

    def _ids_after_the_prompt(self, caption: str) -> list[int]:
        # To a byte-level tokenizer, a word that follows the prompt has a space in front.
        return self._ids(" " * (len(self.prompt_ids) > 1) + caption)

    def _ids(self, text: str) -> list[int]:
        return self.pieces(text, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
