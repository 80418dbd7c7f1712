"""A transformers tokenizer, wrapped as a `Vocabulary`."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from capcritic.learner.policies.pretrained.offsets import align_spans, common_prefix_length
from capcritic.learner.policies.vocabulary import END, Span, Vocabulary

# WordPiece makes a token of each punctuation mark, and decodes it with spaces that the original text did not have.
_WORDPIECE_EXTRA_SPACES = re.compile(
    r"(?<=\w) ?(['\u2019]) (?=(?:s|t|d|m|re|ve|ll|clock)\b)"  # dog ' s
    r"|(?<=\w) ([-/]) (?=\w)"  # t - shirt
    r"|(?<=\d) ?([.:]) (?=\d)"  # 3 . 5
    r"|(?<=\d) ?(,) (?=\d{3}\b)"  # 1 , 000
    r"| ([.,;:!?%])(?!\w)"  # a dog .
)


def special_token_ids(hf_tokenizer: Any) -> set[int]:
    """Returns the ids of all of a transformers tokenizer's special tokens, including the added ones."""
    added_ids = {model_id for model_id, token in hf_tokenizer.added_tokens_decoder.items() if token.special}
    return set(hf_tokenizer.all_special_ids) | added_ids


class SubwordVocabulary(Vocabulary):
    """The vocabulary of a pretrained model.

    Here, an "id" is the model's number for a token, and a "token" is ours. The two are equal, except that the model's
    end id and `END` are swapped, because decoding and the losses expect every caption to end with `END`.
    """

    def __init__(
        self,
        hf_tokenizer: Any,
        size: int,
        start_id: int,
        end_id: int,
        prompt: str,
        tokenizer: str,
        banned_ids: Iterable[int] = (),
        forced_id: int | None = None,
    ) -> None:
        """`size` is the width of the model's logits. `tokenizer` names the word tokenizer that the rewards use.

        The decoder reads `start_id`, then any `forced_id`, and then the prompt, before it writes a caption.
        """
        super().__init__([], tokenizer)
        self.hf_tokenizer = hf_tokenizer
        self.end_id = end_id
        self._size = size
        self.forced_id = forced_id
        self._has_prompt = bool(prompt.strip())
        forced_ids = [] if forced_id is None else [forced_id]
        self.prompt_ids = [start_id, *forced_ids, *self._tokenize(prompt.strip())]

        # Other special tokens stay possible, since many models were taught to begin with one.
        ids_without_text = range(len(hf_tokenizer), size)
        unwanted_ids = {hf_tokenizer.unk_token_id, hf_tokenizer.pad_token_id, *banned_ids, *ids_without_text}
        unwanted_ids -= {None, end_id}
        self.banned_ids = sorted(model_id for model_id in unwanted_ids if model_id < size)
        self.banned_tokens = [self.swap_end(model_id) for model_id in self.banned_ids]

        self._loses_spacing = self._tokenize("t-shirt") == self._tokenize("t - shirt")

    def __len__(self) -> int:
        return self._size

    def swap_end(self, number: int) -> int:
        """Converts one of our tokens to the model's id, or the model's id to our token."""
        if number == END:
            return self.end_id
        if number == self.end_id:
            return END
        return number

    def encode(self, caption: str) -> list[int]:
        ids = self._ids_after_prompt(caption.strip())
        tokens = [self.swap_end(model_id) for model_id in ids if model_id != self.end_id]
        return [*tokens, END]

    def decode(self, tokens: Iterable[int]) -> str:
        ids = [self.swap_end(token) for token in tokens if token != END]
        raw_text = self.hf_tokenizer.decode(ids, skip_special_tokens=True)
        text = " ".join(raw_text.split())
        if self._loses_spacing:
            return _WORDPIECE_EXTRA_SPACES.sub(lambda match: match[0].strip(), text)
        return text

    def offsets(self, tokens: Sequence[int]) -> list[Span]:
        # A token's text depends on its neighbours, so it cannot be decoded alone. And encoding the text again may give
        # other tokens than were sampled. So each prefix is decoded, and a token's span is what it adds to the text.
        raw_text = self._decode_raw([self.swap_end(token) for token in tokens if token != END])
        raw_spans = []
        prefix_ids = []
        complete = 0  # The number of characters of `raw_text` that the prefix has spelled out in full.
        for token in tokens:
            model_id = self.swap_end(token)
            if token == END or model_id in self._special_ids:
                raw_spans.append((complete, complete))
                continue

            prefix_ids.append(model_id)
            prefix_text = self._decode_raw(prefix_ids)
            start = complete
            if raw_text.startswith(prefix_text):
                complete = max(complete, len(prefix_text))
                end = complete
            else:  # The prefix stops within a character, whose first bytes decode as U+FFFD.
                complete = max(complete, common_prefix_length(prefix_text, raw_text))
                end = min(complete + 1, len(raw_text))
            raw_spans.append((start, end))
        return align_spans(raw_spans, raw_text, self.decode(tokens))

    @cached_property
    def _special_ids(self) -> set[int]:
        return special_token_ids(self.hf_tokenizer)

    def _decode_raw(self, ids: list[int]) -> str:
        """Decodes without tidying any spaces, since tidying can change the text of earlier tokens."""
        return self.hf_tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _ids_after_prompt(self, caption: str) -> list[int]:
        """Returns the model's ids for a caption that follows the prompt."""
        # To a byte-level tokenizer, the space between the prompt and the caption is part of the first word.
        return self._tokenize(" " + caption if self._has_prompt else caption)

    def _tokenize(self, text: str) -> list[int]:
        """Returns the model's ids for `text`. Anything that looks like a special token is treated as plain text."""
        return self.hf_tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
