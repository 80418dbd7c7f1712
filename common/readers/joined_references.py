"""Refusing references that are not one to a text: several joined in one, or one cut into its words."""

import re
from collections import Counter
from collections.abc import Sequence

from capcritic.common.errors import DataError
from capcritic.common.readers.options import option
from capcritic.common.readers.prose import word_count

_SELDOM_IN_A_CAPTION = ("|||", "||", "|", "<sep>", "[SEP]", "###", "\t")
# These are also a long caption's own, so they count only where every cell has the same number of them.
_OFTEN_IN_A_CAPTION = ("\n", ";", " / ", ".,")
_is_a_list_without_quotes = re.compile(r"\[[^\[\]]+,[^\[\]]+\]|\{[^{}:]+,[^{}:]+\}").fullmatch
_KEEP = f"To take them as they are, give {option('reference-separator', 'none')}."


def require_separate(cells: Sequence[Sequence[str]], where: str, plural: bool = False) -> None:
    """`cells` is a sample, each with the texts that were found in it. `plural` is said by the column's name."""
    lists = [cell for cell in cells if len(cell) >= 4]
    if len(lists) > len(cells) / 2 and all(word_count(text) <= 1 for cell in lists for text in cell):
        raise DataError(
            f"{where} holds lists of single words, such as {lists[0]!r:.80}, and each word would count as a whole "
            f"reference. Join each caption's words with spaces. {_KEEP}"
        )
    texts = [cell[0].strip() for cell in cells if len(cell) == 1]
    if len(texts) <= len(cells) / 2:
        return
    if separator := _separator_of(texts, plural):
        shown = repr(separator)
        raise DataError(
            f"{where} seems to hold several references in one text, such as "
            f"{next(text for text in texts if separator in text)[:200]!r}. To split them, give "
            f"{option('reference-separator', shown)}. {_KEEP}"
        )
    if all(map(_is_a_list_without_quotes, texts)):
        raise DataError(
            f"{where} holds lists that cannot be told apart at their commas, such as {texts[0][:80]!r}. Save them "
            f"as JSON lists. {_KEEP}"
        )


def _separator_of(texts: Sequence[str], plural: bool) -> str | None:
    for separator in _SELDOM_IN_A_CAPTION:
        # One text is little to go on, and a web page's title has a bar in it too.
        if sum(_parts(text, separator) >= (2 if len(texts) > 1 else 3) for text in texts) >= len(texts) / 2:
            return separator
    for separator in _OFTEN_IN_A_CAPTION if len(texts) > 1 else ():
        counts = Counter(_parts(text, separator) for text in texts)
        ((usual, times),) = counts.most_common(1)
        if (usual >= 3 and times >= 0.8 * len(texts)) or (plural and counts[0] + counts[1] < 0.2 * len(texts)):
            return separator
    return None


def _parts(text: str, separator: str) -> int:
    """How many captions the text would give. 0 if it is a Markdown table or list, or has paragraphs."""
    if separator not in text:
        return 1
    parts = [part for part in text.split(separator, 50) if part.strip()]
    laid_out = "\n\n" in text or re.search(r"(?m)^[ \t]{0,8}(?:[-*#|]|\d\.)", text)
    return 0 if laid_out or sum(word_count(part) >= 2 for part in parts) < 0.8 * len(parts) else len(parts)
