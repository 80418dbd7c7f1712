"""A request's completions, as the captions that are scored and the filler that is paid for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from capcritic.common.completions import caption_in, may_hold_tags
from capcritic.common.deadline import check_deadline
from capcritic.common.errors import RequestError, SettingError
from capcritic.common.messages import RewardRequest
from capcritic.common.readers.lines import MAX_CAPTION_CHARACTERS
from capcritic.common.tokenizer import spaced_tokens
from capcritic.reward_server.filler import filler_in, has_no_room_for_filler, may_hold_markdown, without_markdown

has_a_word = re.compile(r"[^\W_]").search


@dataclass(frozen=True)
class CompletionBatch:
    captions: list[str]
    extracted: Sequence[str | None] | None = None
    """If any completion was more than its caption: each one's, or None where its reasoning never closed."""
    filler: NDArray[np.float64] | None = None
    """In units, if there is any."""

    @classmethod
    def of(cls, texts: list[str], request: RewardRequest, tokenizer: str) -> Self:
        by_pattern, joined = isinstance(request.extract, str), "a".join(texts)
        is_plain = has_no_room_for_filler(joined) and not (
            by_pattern or may_hold_tags(joined) or may_hold_markdown(joined)
        )
        if is_plain and max(map(len, texts), default=0) <= MAX_CAPTION_CHARACTERS:
            # Here, a text without a word has three characters at most.
            shortest = min(map(len, texts), default=0) if request.filler_penalty else 4
            return cls(texts if shortest > 3 else [text if has_a_word(text) else "" for text in texts])
        try:
            found = [caption_in(text, request.extract) for text in texts]
        except SettingError as error:
            raise RequestError(str(error)) from None
        for text, each in zip(texts, found, strict=True):
            if len(each.caption) > MAX_CAPTION_CHARACTERS:
                raise RequestError(
                    f"{_field_of(text, request)}: over {MAX_CAPTION_CHARACTERS:,} characters of caption."
                )
        captions = [each.caption for each in found]
        extracted = None if captions == texts else [None if each.unfinished else each.caption for each in found]
        if not request.filler_penalty:
            return cls(captions, extracted)
        filler = np.zeros(len(texts))
        for at, (text, each) in enumerate(zip(texts, found, strict=True)):
            if by_pattern or may_hold_tags(text) or not has_no_room_for_filler(text):
                check_deadline()
                tokenized = "" if each.marked.isascii() else spaced_tokens(each.caption, tokenizer)
                filler[at] = filler_in(each, tokenized, by_pattern)
        captions = [without_markdown(text) if has_a_word(text) else "" for text in captions]
        return cls(captions, extracted, filler if filler.any() else None)


def _field_of(text: str, request: RewardRequest) -> str:
    at, item = next(each for each in enumerate(request.items) if text in (*each[1].captions, each[1].baseline_caption))
    return f"items[{at}].{f'captions[{item.captions.index(text)}]' if text in item.captions else 'baseline_caption'}"
