"""Refuses predictions that still have a prompt, a label or a remark around them, and finds a pattern that cuts it."""

import re
import shlex
from collections.abc import Sequence
from itertools import chain, product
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
_FEWEST_DIFFERENT = 3
_NEARLY_ALL = 0.9

_starts_with_a_request = re.compile(
    r"(?:please|describe|write|provide|generate|give|tell me|caption th\w+|summari[sz]e|you are|briefly|in one sentence"
    r"|what(?:'s| is| are| do| does| can)|can you|could you)\b[^.?\n]{0,500}+[.?:\n]\s*+\S",
    re.IGNORECASE,
).match
_speaks_of_the_task = re.compile(r"(?i)\b(?:caption|describe|description|answer|help)\b").search
_up_to_a_break = re.compile(r".*(?:\n|: |:\*\* |\? |[=>\]|#] )", re.DOTALL).match
_up_to_any_mark = re.compile(r""".*(?:[.?!:] |\n|[ =]["'\u201c])""", re.DOTALL).match
_has_a_label = re.compile(r"(?m)^[\W\d]{0,8}\w[\w ]{0,30}:|^#").search
_later_label = re.compile(
    r"(?i)[\n.!?] ?(?P<label>[*#]{0,4} ?(?:final |short )?(?:caption|answer)\*{0,2}:\*{0,2})"
).search
_before_a_colon_or_digit = re.compile(r"[^:\d]*").match

# A pattern is one way to find the caption's start, and one to find its end.
_STARTS = ("^", r"^[^\n]*\n", r"^.+?[.?:\n]", r"^.*:")
_ENDS = ("", r"\n[^\n]*$")


def require_no_leftovers(pairs: Sequence[Pair], source: Source) -> None:
    """Any other `extract` than the default says that the user has chosen what to score."""
    if source.reading.extract is not True:
        return
    sample = [pair for pair in pairs[:: len(pairs) // _SAMPLE_SIZE + 1] if pair.candidate]
    predictions = [pair.candidate for pair in sample]
    leftover = _leftover_in(predictions)
    if leftover is None:
        return
    # References that are laid out in the same way show that the layout is wanted.
    first_references = [pair.references.captions[0] for pair in sample if pair.references.captions]
    if leftover == _leftover_in(first_references):
        return
    raise DataError(
        f"The predictions in {source.name} {leftover}, which would be scored too. One is {excerpt(predictions[0])}.\n"
        f"{_advice(source, predictions)} To score them as they are, give {option('extract', 'tags')}."
    )


def _leftover_in(captions: Sequence[str]) -> str | None:
    """Says what the captions have around them, as the rest of a sentence about them."""
    start = _shared_start(captions)
    if start:
        return f"all start with {excerpt(start)}"
    if share(captions, _starts_with_a_request) >= 0.5:
        return "start with a prompt"
    if len(captions) > 1 and share(captions, _later_label) >= _NEARLY_ALL:
        return "have a label for their caption, and text before it"
    if _share_a_last_line(captions):
        return "all end with the same kind of line"
    return None


def _shared_start(captions: Sequence[str]) -> str:
    """A prompt or a label that all the captions start with. Many start "The image shows", which is neither."""
    if len(set(captions)) < _FEWEST_DIFFERENT:
        return ""
    common = commonprefix(captions)  # noqa: RUF071
    if _starts_with_a_request(captions[0]) or _speaks_of_the_task(common):
        start = _up_to_any_mark(common)
        return start[0] if start else ""
    start = _up_to_a_break(common)
    if start is None or any(_has_a_label(text[start.end() :]) for text in captions):
        return ""  # With further labels or headings, the first is part of the caption's own layout.
    return start[0]


def _share_a_last_line(captions: Sequence[str]) -> bool:
    """Such as "(Word count: 9)" or "Want another?"."""
    if len(set(captions)) < _FEWEST_DIFFERENT or not all("\n" in text for text in captions):
        return False
    bodies, _, last_lines = zip(*(text.rpartition("\n") for text in captions), strict=True)
    kinds = {start[0] for start in map(_before_a_colon_or_digit, last_lines) if start}
    return len(kinds) == 1 and any(map(str.isalpha, kinds.pop())) and not any(map(_has_a_label, bodies))


def _advice(source: Source, predictions: Sequence[str]) -> str:
    """Suggests the pattern that cuts least, of those that leave a bare caption in every one of the user's rows."""
    written = chain.from_iterable(predictions_as_written(source.table, source.columns))
    texts = [text for text in written if caption_in(text).caption]
    sample = texts[:: len(texts) // _SAMPLE_SIZE + 1]
    on_the_sample = {pattern: _bare_captions(sample, pattern) for pattern in _patterns(predictions)}
    for pattern in sorted(on_the_sample, key=lambda pattern: -len("".join(on_the_sample[pattern]))):
        captions = _bare_captions(texts, pattern) if on_the_sample[pattern] else []
        if captions:
            return f"To score {excerpt(captions[0])} and the like, give {option('extract', shlex.quote(pattern))}."
    return f"To score a part of each, give {option('extract', 'PATTERN')}, whose first group is the caption."


def _patterns(predictions: Sequence[str]) -> list[str]:
    shared = _shared_start(predictions)
    label = _later_label(predictions[0])
    starts: Sequence[str] = _STARTS
    ends: Sequence[str] = _ENDS
    if shared:
        starts = [r"\s+".join(map(re.escape, shared.split()[-12:]))]
        ends = [rf"{shared[-1]}(?!\w)"] if shared[-1] in "\"'" else _ENDS
    elif label:
        starts = [re.escape(label["label"].strip())]
    patterns = [rf"{start}\s*(.+{'' if end in _ENDS else '?'}){end}" for start, end in product(starts, ends)]
    return [pattern for pattern in patterns if len(pattern) <= MAX_PATTERN_CHARACTERS]


def _bare_captions(texts: Sequence[str], pattern: str) -> list[str]:
    """What the pattern finds in each text, or nothing if any of that is empty or still has something around it."""
    captions = [caption_in(text, pattern).caption.strip() for text in texts]
    are_bare = all(caption and caption_in(caption).caption == caption for caption in captions)
    if not are_bare or any(map(_starts_with_a_request, captions)) or _leftover_in(captions):
        return []
    return captions
