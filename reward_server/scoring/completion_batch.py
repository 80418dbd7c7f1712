"""Divides a request's completions into the captions that are scored and the filler that is penalised."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from capcritic.common.completions import MAX_COMPLETION_CHARACTERS, Extracted, extract_caption, may_be_wrapped
from capcritic.common.completions.setting import is_pattern
from capcritic.common.deadline import check_deadline
from capcritic.common.errors import RequestError, SettingError
from capcritic.common.messages import ScoreRequest
from capcritic.common.readers.lines import MAX_CAPTION_CHARACTERS
from capcritic.common.sentences import has_too_many_sentences
from capcritic.common.tokenizer import spaced_tokens
from capcritic.reward_server.rewards.batch import Batch
from capcritic.reward_server.scoring.filler import (
    MAX_PLAIN_GAP,
    count_filler_units,
    is_plain_text,
    may_contain_markdown,
    remove_markdown,
)

# This returns a match if the text has any letter or digit.
has_letter_or_digit = re.compile(r"[^\W_]").search


@dataclass(frozen=True)
class CompletionBatch:
    """The captions that were extracted from a list of completions."""

    captions: list[str]
    """The text to score for each completion."""
    extracted: Sequence[str | None] | None = None
    """The captions as extracted, with None where the reasoning never closed. The list is None if nothing was cut."""
    filler_suspects: Sequence[tuple[int, Extracted]] = ()
    """The completions that may contain filler, each with its index."""
    too_long: Sequence[bool] | None = None
    """Whether each caption had too many sentences. The list is None if no caption had too many."""

    @classmethod
    def from_completions(cls, texts: list[str], request: ScoreRequest) -> Self:
        """Extracts the captions with the request's options. Raises `RequestError` if a text is too long."""
        uses_pattern = is_pattern(request.extract)
        if not uses_pattern and _are_plain_captions(texts):
            # A plain text that is longer than MAX_PLAIN_GAP must have a word, which usually saves searching for one.
            if request.filler_penalty and min(map(len, texts), default=0) <= MAX_PLAIN_GAP:
                return cls([text if has_letter_or_digit(text) else "" for text in texts])
            return cls(texts)

        extractions = _extract_all(texts, request)
        captions = [extraction.caption for extraction in extractions]
        extracted = None
        if captions != texts:
            extracted = [None if extraction.unfinished else extraction.caption for extraction in extractions]
        if not request.filler_penalty:
            return cls(captions, extracted)

        filler_suspects = []
        for index, text in enumerate(texts):
            if uses_pattern or may_be_wrapped(text) or not is_plain_text(text):
                filler_suspects.append((index, extractions[index]))
        captions = [remove_markdown(caption) if has_letter_or_digit(caption) else "" for caption in captions]
        return cls(captions, extracted, filler_suspects)

    def blank_overlong_captions(self) -> Self:
        """Returns the batch with an empty caption in place of each caption that has too many sentences."""
        too_long = [has_too_many_sentences(caption) for caption in self.captions]
        if not any(too_long):
            return self
        captions = ["" if is_too_long else text for text, is_too_long in zip(self.captions, too_long, strict=True)]
        return replace(self, captions=captions, too_long=too_long)

    def filler_units(self, batch: Batch) -> NDArray[np.float64] | None:
        """Returns each completion's units of filler, or None if no completion has any."""
        if not self.filler_suspects:
            return None

        units = np.zeros(len(self.captions))
        for index, extraction in self.filler_suspects:
            check_deadline()
            if extraction.caption_with_markers.isascii():
                tokenized = ""  # No tokenizer drops ASCII letters, so the tokens are not needed.
            elif extraction.caption == self.captions[index]:
                tokenized = batch.tokenized[index]
            else:
                tokenized = spaced_tokens(extraction.caption, batch.data.tokenizer)
            units[index] = count_filler_units(extraction, tokenized)
        return units if units.any() else None


def _are_plain_captions(texts: list[str]) -> bool:
    """Returns True if no text can have anything to remove or to penalise. This is the usual case, and a fast path."""
    # The texts are searched all at once. A letter between them keeps a run of symbols from spanning two of them.
    joined = "a".join(texts)
    if may_be_wrapped(joined) or may_contain_markdown(joined) or not is_plain_text(joined):
        return False
    return max(map(len, texts), default=0) <= MAX_CAPTION_CHARACTERS


def _extract_all(texts: list[str], request: ScoreRequest) -> list[Extracted]:
    """Extracts each completion's caption. Raises `RequestError` if a completion or a caption is too long."""
    longest = max(texts, key=len)
    if len(longest) > MAX_COMPLETION_CHARACTERS:
        raise RequestError(f"{_field_path(longest, request)}: over {MAX_COMPLETION_CHARACTERS:,} characters.")

    try:
        extractions = [extract_caption(text, request.extract) for text in texts]
    except SettingError as error:
        raise RequestError(str(error)) from None

    for text, extraction in zip(texts, extractions, strict=True):
        if len(extraction.caption) > MAX_CAPTION_CHARACTERS:
            raise RequestError(f"{_field_path(text, request)}: a caption over {MAX_CAPTION_CHARACTERS:,} characters.")
    return extractions


def _field_path(text: str, request: ScoreRequest) -> str:
    """Returns where the request has this text, such as `items[2].captions[0]`, for an error message."""
    for index, item in enumerate(request.items):
        if text in item.captions:
            return f"items[{index}].captions[{item.captions.index(text)}]"
        if text == item.baseline_caption:
            return f"items[{index}].baseline_caption"
    raise AssertionError("every text comes from the request")
