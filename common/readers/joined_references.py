"""Detects strings that do not hold exactly one reference: several references joined, or a single word of one."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain

from capcritic.common.errors import DataError
from capcritic.common.readers.options import format_option
from capcritic.common.readers.prose import word_count

# A caption seldom holds these separators, so they are suspect wherever they are common.
_CLEAR_SEPARATORS = ("|||", "||", "|", "<sep>", "[SEP]", "###", "\t")
# A long caption may well hold these separators, so they count only where nearly every cell has the same number of them.
_AMBIGUOUS_SEPARATORS = ("\n", ";", " / ", ".,")
_is_unquoted_list = re.compile(r"\[[^\[\]]+,[^\[\]]+\]|\{[^{}:]+,[^{}:]+\}").fullmatch
_has_markdown_line = re.compile(r"(?m)^[ \t]{0,8}(?:[-*#|]|\d\.)").search
_KEEP_ADVICE = f"To take them as they are, give {format_option('reference-separator', 'none')}."


def require_separate_references(cells: Sequence[Sequence[str]], where: str, plural: bool = False) -> None:
    """Raises `DataError` if the references seem to be joined into one string, or split into words.

    `cells` has the references in each of a sample of cells, and `where` names their column in the message. `plural`
    says that the column's name is a plural, which is further evidence that a cell holds several references.
    """
    long_lists = [cell for cell in cells if len(cell) >= 4]
    if len(long_lists) > len(cells) / 2 and all(word_count(text) <= 1 for text in chain.from_iterable(long_lists)):
        raise DataError(
            f"{where} holds lists of single words, such as {long_lists[0]!r:.80}, and each word would count as a whole "
            f"reference. Join each caption's words with spaces. {_KEEP_ADVICE}"
        )

    texts = [cell[0].strip() for cell in cells if len(cell) == 1]
    if len(texts) <= len(cells) / 2:
        return

    separator = _detect_separator(texts, plural)
    if separator:
        example = next(text for text in texts if separator in text)
        raise DataError(
            f"{where} seems to hold several references in one text, such as {example[:200]!r}. To split them, give "
            f"{format_option('reference-separator', repr(separator))}. {_KEEP_ADVICE}"
        )
    if all(_is_unquoted_list(text) for text in texts):
        raise DataError(
            f"{where} holds lists that cannot be told apart at their commas, such as {texts[0][:80]!r}. Save them "
            f"as JSON lists. {_KEEP_ADVICE}"
        )


def _detect_separator(texts: Sequence[str], plural: bool) -> str | None:
    # One text is little to go on, and a web page's title has a bar in it too, so a single text needs more parts.
    min_parts = 2 if len(texts) > 1 else 3
    for separator in _CLEAR_SEPARATORS:
        if sum(_count_captions(text, separator) >= min_parts for text in texts) >= len(texts) / 2:
            return separator
    if len(texts) <= 1:
        return None

    for separator in _AMBIGUOUS_SEPARATORS:
        frequencies = Counter(_count_captions(text, separator) for text in texts)
        usual_count, usual_frequency = frequencies.most_common(1)[0]
        if usual_count >= 3 and usual_frequency >= 0.8 * len(texts):
            return separator
        unsplit_count = frequencies[0] + frequencies[1]
        if plural and unsplit_count < 0.2 * len(texts):
            return separator
    return None


def _count_captions(text: str, separator: str) -> int:
    """Returns how many captions splitting the text would give, or 0 if its parts are clearly not captions."""
    if separator not in text:
        return 1
    if "\n\n" in text or _has_markdown_line(text):
        return 0  # The text has paragraphs, a list or a table.

    parts = [part for part in text.split(separator, 50) if part.strip()]
    phrase_count = sum(word_count(part) >= 2 for part in parts)
    return len(parts) if phrase_count >= 0.8 * len(parts) else 0
