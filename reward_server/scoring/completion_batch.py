"""A request's completions, as the captions that are scored and the filler that is paid for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Self

import numpy as np
from numpy.typing import NDArray

from capcritic.common.completions import MAX_COMPLETION_CHARACTERS, Extracted, caption_in, may_be_wrapped
from capcritic.common.completions.setting import is_pattern
from capcritic.common.deadline import check_deadline
from capcritic.common.errors import RequestError, SettingError
from capcritic.common.messages import ScoreRequest
from capcritic.common.readers.lines import MAX_CAPTION_CHARACTERS
from capcritic.common.sentences import has_too_many_sentences
from capcritic.common.tokenizer import spaced_tokens
from capcritic.reward_server.rewards.base import Batch
from capcritic.reward_server.scoring import filler
from capcritic.reward_server.scoring.filler import filler_in, has_no_room_for_filler

has_a_word = re.compile(r"[^\W_]").search


@dataclass(frozen=True)
class CompletionBatch:
    captions: list[str]
    extracted: Sequence[str | None] | None = None
    """If any completion was more than its caption: each one's, or None where its reasoning never closed."""
    suspects: Sequence[tuple[int, Extracted]] = ()
    """Those that may have filler, with their places."""
    too_long: Sequence[bool] | None = None
    """If any caption had too many sentences: which did."""

    @classmethod
    def of(cls, texts: list[str], request: ScoreRequest) -> Self:
        by_pattern = is_pattern(request.extract)
        joined = "a".join(texts)
        is_marked = by_pattern or may_be_wrapped(joined) or filler.may_hold_markdown(joined)
        if (
            not is_marked
            and has_no_room_for_filler(joined)
            and max(map(len, texts), default=0) <= MAX_CAPTION_CHARACTERS
        ):
            # Here, a text without a word has three characters at most.
            shortest = min(map(len, texts), default=0) if request.filler_penalty else 4
            return cls(texts if shortest > 3 else [text if has_a_word(text) else "" for text in texts])
        if len(longest := max(texts, key=len)) > MAX_COMPLETION_CHARACTERS:
            raise RequestError(f"{_field_of(longest, request)}: over {MAX_COMPLETION_CHARACTERS:,} characters.")
        try:
            found = [caption_in(text, request.extract) for text in texts]
        except SettingError as error:
            raise RequestError(str(error)) from None
        for text, each in zip(texts, found, strict=True):
            if len(each.caption) > MAX_CAPTION_CHARACTERS:
                raise RequestError(f"{_field_of(text, request)}: a caption over {MAX_CAPTION_CHARACTERS:,} characters.")
        captions = [each.caption for each in found]
        extracted = None if captions == texts else [None if each.unfinished else each.caption for each in found]
        if not request.filler_penalty:
            return cls(captions, extracted)
        suspect = (by_pattern or may_be_wrapped(text) or not has_no_room_for_filler(text) for text in texts)
        captions = [filler.without_markdown(text) if has_a_word(text) else "" for text in captions]
        return cls(captions, extracted, [*compress(enumerate(found), suspect)])

    def within_the_sentence_limit(self) -> Self:
        too_long = [*map(has_too_many_sentences, self.captions)]
        if not any(too_long):
            return self
        captions = ["" if is_too_long else text for text, is_too_long in zip(self.captions, too_long, strict=True)]
        return replace(self, captions=captions, too_long=too_long)

    def filler(self, batch: Batch) -> NDArray[np.float64] | None:
        """In units, if there is any."""
        units = np.zeros(len(self.captions))
        for at, found in self.suspects:
            check_deadline()
            if found.marked.isascii():  # Every tokenizer sees its letters.
                units[at] = filler_in(found, "")
            elif found.caption == self.captions[at]:
                units[at] = filler_in(found, batch.tokenized[at])
            else:
                units[at] = filler_in(found, spaced_tokens(found.caption, batch.data.tokenizer))
        return units if self.suspects and units.any() else None


def _field_of(text: str, request: ScoreRequest) -> str:
    at, item = next(each for each in enumerate(request.items) if text in (*each[1].captions, each[1].baseline_caption))
    return f"items[{at}].{f'captions[{item.captions.index(text)}]' if text in item.captions else 'baseline_caption'}"
