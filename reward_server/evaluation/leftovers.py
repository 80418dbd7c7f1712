"""Refuses predictions that still have leftovers around the caption, such as a prompt, a label or a closing remark.

The error suggests an `--extract` pattern that removes them.
"""

import re
import shlex
from collections.abc import Sequence
from itertools import chain, product
from os.path import commonprefix

from capcritic.common.completions import extract_caption
from capcritic.common.completions.setting import MAX_PATTERN_CHARACTERS
from capcritic.common.console import excerpt
from capcritic.common.errors import DataError
from capcritic.common.readers.options import format_option
from capcritic.common.readers.prose import fraction_passing
from capcritic.common.readers.source import CaptionSource, read_raw_predictions
from capcritic.reward_server.evaluation.pairing import Pair

_SAMPLE_SIZE = 200
# With fewer distinct captions than this, text that they share may be chance.
_MIN_DISTINCT_CAPTIONS = 3
_NEARLY_ALL = 0.9
# A suggested pattern quotes at most this many words from the end of a shared prefix.
_MAX_PREFIX_WORDS = 12

# An instruction or a question, with more text after it.
_PROMPT = re.compile(
    r"(?:please|describe|write|provide|generate|give|tell me|caption th\w+|summari[sz]e|you are|briefly|in one sentence"
    r"|what(?:'s| is| are| do| does| can)|can you|could you)\b[^.?\n]{0,500}+[.?:\n]\s*+\S",
    re.IGNORECASE,
)
_TASK_WORD = re.compile(r"(?i)\b(?:caption|describe|description|answer|help)\b")
# All text up to the last mark that could end a label or a chat turn.
_UP_TO_LAST_SEPARATOR = re.compile(r".*(?:\n|: |:\*\* |\? |[=>\]|#] )", re.DOTALL)
# All text up to the last end of a sentence, line break or opening quotation mark.
_UP_TO_LAST_PUNCTUATION = re.compile(r""".*(?:[.?!:] |\n|[ =]["'\u201c])""", re.DOTALL)
# A line that starts with a label, such as "Background:", or a Markdown heading.
_LABELLED_LINE = re.compile(r"(?m)^[\W\d]{0,8}\w[\w ]{0,30}:|^#")
# A label such as "Final caption:" that comes after other text.
_CAPTION_LABEL = re.compile(r"(?i)[\n.!?] ?(?P<label>[*#]{0,4} ?(?:final |short )?(?:caption|answer)\*{0,2}:\*{0,2})")
_COLON_OR_DIGIT = re.compile(r"[:\d]")

# A suggested pattern is one of these starts, a group for the caption, and one of these ends.
_PATTERN_STARTS = (
    "^",  # Removes nothing.
    r"^[^\n]*\n",  # Removes the first line.
    r"^.+?[.?:\n]",  # Removes the first sentence or label.
    r"^.*:",  # Removes all up to the last colon.
)
_PATTERN_ENDS = (
    "",  # Removes nothing.
    r"\n[^\n]*$",  # Removes the last line.
)


def require_no_leftovers(pairs: Sequence[Pair], source: CaptionSource) -> None:
    """Raises `DataError` if the predictions have text around their captions that would be scored with them."""
    if source.reading.extract is not True:
        # Any setting but the default means that the user has chosen what to score.
        return

    stride = len(pairs) // _SAMPLE_SIZE + 1
    sample = [pair for pair in pairs[::stride] if pair.candidate]
    predictions = [pair.candidate for pair in sample]
    leftover = _describe_leftover(predictions)
    if leftover is None:
        return

    # References that are laid out in the same way show that the layout is wanted.
    first_references = [pair.references.captions[0] for pair in sample if pair.references.captions]
    if leftover == _describe_leftover(first_references):
        return

    advice = _suggest_extract_option(source, predictions)
    raise DataError(
        f"The predictions in {source.name} {leftover}, which would be scored too. One is {excerpt(predictions[0])}.\n"
        f"{advice} To score them as they are, give {format_option('extract', 'tags')}."
    )


def _describe_leftover(captions: Sequence[str]) -> str | None:
    """Returns words that finish the sentence "The predictions ...", or None if the captions have no leftover."""
    prefix = _shared_prefix(captions)
    if prefix:
        return f"all start with {excerpt(prefix)}"
    if fraction_passing(captions, _PROMPT.match) >= 0.5:
        return "start with a prompt"
    if len(captions) > 1 and fraction_passing(captions, _CAPTION_LABEL.search) >= _NEARLY_ALL:
        return "have a label for their caption, and text before it"
    if _have_similar_last_lines(captions):
        return "all end with the same kind of line"
    return None


def _shared_prefix(captions: Sequence[str]) -> str:
    """Returns the prompt or label that all the captions start with, or "" if there is none.

    Ordinary words that they all start with, such as "The image shows", do not count.
    """
    if len(set(captions)) < _MIN_DISTINCT_CAPTIONS:
        return ""
    common_text = commonprefix(captions)  # noqa: RUF071

    if _PROMPT.match(captions[0]) or _TASK_WORD.search(common_text):
        prompt = _UP_TO_LAST_PUNCTUATION.match(common_text)
        return prompt[0] if prompt else ""

    label = _UP_TO_LAST_SEPARATOR.match(common_text)
    if label is None:
        return ""
    if any(_LABELLED_LINE.search(caption[label.end() :]) for caption in captions):
        # When more labels or headings follow, the first is part of the caption's own layout.
        return ""
    return label[0]


def _have_similar_last_lines(captions: Sequence[str]) -> bool:
    """Returns whether all the captions end with the same kind of line, such as "(Word count: 9)" or "Want another?"."""
    if len(set(captions)) < _MIN_DISTINCT_CAPTIONS or not all("\n" in caption for caption in captions):
        return False

    bodies = []
    line_openings = set()
    for caption in captions:
        body, _, last_line = caption.rpartition("\n")
        bodies.append(body)
        line_openings.add(_COLON_OR_DIGIT.split(last_line, maxsplit=1)[0])
    if len(line_openings) > 1:
        return False

    has_letters = any(character.isalpha() for character in line_openings.pop())
    has_other_labels = any(_LABELLED_LINE.search(body) for body in bodies)
    return has_letters and not has_other_labels


def _suggest_extract_option(source: CaptionSource, predictions: Sequence[str]) -> str:
    """Returns advice with the pattern that removes least, among those that leave a clean caption in every row."""
    raw_predictions = chain.from_iterable(read_raw_predictions(source.table, source.columns))
    texts = [text for text in raw_predictions if extract_caption(text).caption]
    stride = len(texts) // _SAMPLE_SIZE + 1
    sample = texts[::stride]

    # Trying a pattern on every row is slow, so the patterns are first filtered and ranked on a sample.
    characters_kept = {}
    for pattern in _candidate_patterns(predictions):
        captions = _extract_clean_captions(sample, pattern)
        if captions:
            characters_kept[pattern] = sum(len(caption) for caption in captions)

    for pattern in sorted(characters_kept, key=lambda pattern: -characters_kept[pattern]):
        captions = _extract_clean_captions(texts, pattern)
        if captions:
            return (
                f"To score {excerpt(captions[0])} and the like, give {format_option('extract', shlex.quote(pattern))}."
            )
    return f"To score a part of each, give {format_option('extract', 'PATTERN')}, whose first group is the caption."


def _candidate_patterns(predictions: Sequence[str]) -> list[str]:
    """Returns regular expressions whose first group may be the caption in these predictions."""
    prefix = _shared_prefix(predictions)
    label = _CAPTION_LABEL.search(predictions[0])

    starts: Sequence[str] = _PATTERN_STARTS
    ends: Sequence[str] = _PATTERN_ENDS
    caption_group = "(.+)"
    if prefix:
        last_words = prefix.split()[-_MAX_PREFIX_WORDS:]
        starts = [r"\s+".join(re.escape(word) for word in last_words)]
        if prefix[-1] in "\"'":
            # The caption is quoted, so it ends at the first closing mark that is not an apostrophe.
            ends = [rf"{prefix[-1]}(?!\w)"]
            caption_group = "(.+?)"
    elif label:
        starts = [re.escape(label["label"].strip())]

    patterns = [rf"{start}\s*{caption_group}{end}" for start, end in product(starts, ends)]
    return [pattern for pattern in patterns if len(pattern) <= MAX_PATTERN_CHARACTERS]


def _extract_clean_captions(texts: Sequence[str], pattern: str) -> list[str]:
    """Returns the caption that the pattern finds in each text, or [] if any is empty or still has a leftover."""
    captions = [extract_caption(text, pattern).caption.strip() for text in texts]
    for caption in captions:
        if not caption or extract_caption(caption).caption != caption or _PROMPT.match(caption):
            return []
    if _describe_leftover(captions):
        return []
    return captions
