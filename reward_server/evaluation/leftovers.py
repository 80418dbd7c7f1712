"""Refuses predictions that still start with a prompt or a label after cutting, and finds a pattern that cuts it."""

import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import chain
from os.path import commonprefix

from capcritic.common.completions import caption_in
from capcritic.common.completions.setting import MAX_PATTERN_CHARACTERS
from capcritic.common.console import excerpt
from capcritic.common.errors import DataError
from capcritic.common.readers.options import option
from capcritic.common.readers.prose import share
from capcritic.common.readers.source import Source, predictions_as_written
from capcritic.reward_server.evaluation.pairing import Pair

_SAMPLE_SIZE = 200
_FEWEST_WITH_ONE_START = 3
_starts_with_a_request = re.compile(
    r"(?:please|describe|write|provide|generate|give|tell me|caption th\w+|summari[sz]e|you are|briefly|in one sentence"
    r"|what(?:'s| is| are| do| does| can)|can you|could you)\b[^.?\n]{0,500}+[.?:\n]\s*+\S",
    re.IGNORECASE,
).match
_up_to_a_break = re.compile(r".*(?:\n|: |:\*\* |\? |[=>\]|#] )", re.DOTALL).match
_up_to_a_sentences_end = re.compile(r".*(?:[.?:] |\n)", re.DOTALL).match
_has_a_label = re.compile(r"(?m)^[\W\d]{0,8}\w[\w ]{0,30}:|^#").search
_AFTER_THE_FIRST_SENTENCE = r"[.?:\n]\s*(.+)"
_AFTER_THE_FIRST_LINE = r"\n\s*(.+)"


def require_no_leftovers(pairs: Sequence[Pair], source: Source) -> None:
    """Any other `extract` than the default says that the user has chosen what to score."""
    if source.reading.extract is not True:
        return
    sample = [pair for pair in pairs[:: len(pairs) // _SAMPLE_SIZE + 1] if pair.candidate]
    predictions = [pair.candidate for pair in sample]
    references = [reference for pair in sample for reference in pair.references.captions[:1]]
    start = _shared_start(predictions)
    if start and share(references, lambda reference: reference.startswith(start)) < 0.5:
        leftover = f"the same text, {excerpt(start)}"
    elif share(predictions, _starts_with_a_request) >= 0.5 > share(references, _starts_with_a_request):
        leftover = f"a prompt, as in {excerpt(next(filter(_starts_with_a_request, predictions)))}"
    else:
        return
    raise DataError(
        f"The predictions in {source.name} start with {leftover}, which would be scored too.\n"
        f"{_advice(source, start)} To score them as they are, give {option('extract', 'tags')}."
    )


def _shared_start(predictions: Sequence[str]) -> str:
    """A prompt or a label that all the predictions start with. Many captions start "The image shows", which is none."""
    if len(set(predictions)) < _FEWEST_WITH_ONE_START:
        return ""
    common = commonprefix(predictions)  # noqa: RUF071
    if _starts_with_a_request(predictions[0]):
        start = _up_to_a_sentences_end(common)
        return start[0] if start else ""
    start = _up_to_a_break(common)
    if start is None or any(_has_a_label(text[start.end() :]) for text in predictions):
        return ""  # With further labels or headings, the first is part of the caption's own layout.
    return start[0]


def _advice(source: Source, start: str) -> str:
    """Suggests the first pattern that leaves a caption, and no prompt, in every one of the user's rows."""
    written = [*chain.from_iterable(predictions_as_written(source.table, source.columns))]
    texts = [text for text in written if caption_in(text).caption]
    for pattern in _patterns(start):
        captions = [caption_in(text, pattern).caption.strip() for text in texts]
        has_leftovers = any(map(_starts_with_a_request, captions)) or _shared_start(captions)
        if all(captions) and not has_leftovers:
            return f"To score {excerpt(captions[0])} and the like, give {option('extract', shlex.quote(pattern))}."
    return f"To score a part of each, give {option('extract', 'PATTERN')}, whose first group is the caption."


def _patterns(start: str) -> Iterator[str]:
    if start:
        words = [re.escape(word) for word in start.split()[-12:]]
        pattern = r"\s+".join(words) + r"\s*(.+)"
        if len(pattern) <= MAX_PATTERN_CHARACTERS:
            yield pattern
    yield _AFTER_THE_FIRST_LINE
    yield _AFTER_THE_FIRST_SENTENCE
