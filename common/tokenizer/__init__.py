"""Looks up tokenizers by name, and chooses one that suits a corpus.

A tokenizer turns a text into one string of space-separated tokens. Each tokenizer is imported when it is first used.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from importlib import import_module

from capcritic.common.errors import SettingError, suggest

_MODULE_BY_TOKENIZER = {"ptb": "ptb", "unicode": "any_script", "simple": "simple"}
TOKENIZERS = (*_MODULE_BY_TOKENIZER, "whitespace")
TRAINING_TOKENIZER = "simple"
AUTO = "auto"
"""The setting that lets the references decide which tokenizer is used."""

# A tokenizer is unsuitable if it cannot split this fraction of the captions. If fewer captions fail, they probably just
# quote signs that are in another language than the corpus.
_MIN_UNSPLITTABLE_FRACTION = 0.01
# An English caption that quotes a sign in another script still has at least this fraction of ASCII letters.
_MIN_ASCII_LETTER_FRACTION = 0.75
_ASCII_LETTER = re.compile("[A-Za-z]")

normalize_nfc = partial(unicodedata.normalize, "NFC")
"""Returns a text in Unicode normal form C, so that an accent matches whether or not it is stored as a separate mark."""


def parse_tokenizer_name(name: str) -> str:
    """Returns the canonical form of a tokenizer's name, which may be `AUTO`. Raises `SettingError` if it is unknown."""
    choices = [*TOKENIZERS, AUTO]
    canonical_name = name.strip().lower()
    if canonical_name not in choices:
        raise SettingError(f"There is no tokenizer '{name}'. {suggest(name, choices)}")
    return canonical_name


def choose_tokenizer(references: Iterable[str], requested: str = AUTO, preferred: str = AUTO) -> str:
    """Returns the name of the tokenizer to use, which is `requested` unless that is `AUTO`.

    The automatic choice is `preferred` (by default `ptb`), or `unicode` if `preferred` cannot split the references.
    """
    requested = parse_tokenizer_name(requested)
    if requested != AUTO:
        return requested

    default = "ptb" if preferred == AUTO else preferred
    texts = list(references)
    threshold = max(_MIN_UNSPLITTABLE_FRACTION * len(texts), 1)
    non_latin_texts = [text for text in texts if not text.isascii() and _has_few_ascii_letters(text)]
    if len(non_latin_texts) < threshold:
        return default

    from capcritic.common.tokenizer.any_script import cannot_split

    unsplittable_count = 0
    for text in non_latin_texts:
        if cannot_split(text, default):
            unsplittable_count += 1
            if unsplittable_count >= threshold:
                return "unicode"
    return default


def _has_few_ascii_letters(text: str) -> bool:
    letter_count = sum(map(str.isalpha, text))
    ascii_letter_count = len(_ASCII_LETTER.findall(text))
    return ascii_letter_count < _MIN_ASCII_LETTER_FRACTION * letter_count


@cache
def tokenizer_function(tokenizer: str) -> Callable[[str], str]:
    """Returns the function that turns a text into space-separated tokens.

    There are no references to choose by here, so `AUTO` means `unicode`.
    """
    if tokenizer == "whitespace":
        return _normalize_whitespace
    if tokenizer == AUTO:
        tokenizer = "unicode"
    module = import_module(f"{__name__}.{_MODULE_BY_TOKENIZER[tokenizer]}")
    return module.spaced_tokens


def _normalize_whitespace(text: str) -> str:
    """Implements the `whitespace` tokenizer, for text that is tokenized already. It keeps case and punctuation."""
    return " ".join(text.split())


def spaced_tokens(text: str, tokenizer: str = TRAINING_TOKENIZER) -> str:
    """Returns the tokens of a text as one space-separated string."""
    return tokenizer_function(tokenizer)(normalize_nfc(text))


def spaced_tokens_batch(texts: Sequence[str], tokenizer: str) -> list[str]:
    """Returns the tokens of each text as one space-separated string.

    This is faster than a `spaced_tokens` call for each text.
    """
    normalized_texts = list(map(normalize_nfc, texts))
    if tokenizer == "ptb":
        from capcritic.common.tokenizer import ptb

        return ptb.tokenize_batch(normalized_texts)
    return list(map(tokenizer_function(tokenizer), normalized_texts))


def tokenize(text: str, tokenizer: str = TRAINING_TOKENIZER) -> list[str]:
    """Returns the tokens of a text as a list."""
    return [token for token in spaced_tokens(text, tokenizer).split(" ") if token]


def join_tokens(tokens: Sequence[str], tokenizer: str) -> str:
    """Joins tokens into a caption.

    The tokens get spaces between them, except in scripts that are written without spaces.
    """
    text = " ".join(tokens)
    if tokenizer == "unicode":
        from capcritic.common.tokenizer.any_script import detokenize

        return detokenize(text)
    return text


def unsuitable_tokenizer_warning(captions: Sequence[str], tokenizer: str, how_to_choose: str) -> str | None:
    """Returns a warning if the tokenizer cannot split the captions into words, or else None.

    `how_to_choose` is the flag or argument with which the user can select the `unicode` tokenizer.
    """
    if tokenizer == "unicode":
        return None

    threshold = _MIN_UNSPLITTABLE_FRACTION * len(captions)
    non_ascii_captions = [text for text in captions if not text.isascii()]
    if not non_ascii_captions or len(non_ascii_captions) < threshold:
        return None

    from capcritic.common.tokenizer.any_script import cannot_split

    unsplittable = [text for text in non_ascii_captions if cannot_split(text, tokenizer)]
    if len(unsplittable) < threshold:
        return None
    return (
        f"The {tokenizer} tokenizer cannot split {len(unsplittable):,} of {len(captions):,} captions into words, "
        f"such as {unsplittable[0][:40]!r}, so their word-based scores will be near 0. "
        f"Use the unicode tokenizer: {how_to_choose}."
    )
