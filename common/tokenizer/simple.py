"""The `simple` tokenizer: lower-cased words without punctuation, in any script that separates them by spaces."""

import re
import unicodedata

# A letter is anything but white space and punctuation. \w would miss the combining marks of scripts like Devanagari.
_LETTER = (
    r"[^\s\x00-/:-@\[-`{-\xa1\xab\xb7\xbb\xbf\u060c\u061f\u0964\u0965"
    r"\u2000-\u200b\u200e-\u206f\u3000-\u3003\ud800-\udfff\ufeff]"
)
_POSSESSIVE = rf"'s(?!{_LETTER})"
# A hyphen or an apostrophe inside a word, or punctuation inside a number.
_JOINER = rf"(?:-|(?!{_POSSESSIVE})'|(?<=\d)[.,:](?=\d))"
_TOKEN = re.compile(rf"{_POSSESSIVE}|{_LETTER}+(?:{_JOINER}{_LETTER}+)*")
_is_already_tokenized = re.compile(r"[a-z0-9 ]*").fullmatch


def tokenize(text: str) -> list[str]:
    """Returns the tokens of a text. "A man's T-shirt, 3.5 in." gives `a`, `man`, `'s`, `t-shirt`, `3.5` and `in`."""
    normalized = unicodedata.normalize("NFC", text.lower()).replace("\u2019", "'")
    return _TOKEN.findall(normalized)


def spaced_tokens(text: str) -> str:
    """Returns the tokens of a text as one string, with one or more spaces between them."""
    # This fast path takes nearly all of a captioner's own output.
    if _is_already_tokenized(text):
        return text
    return " ".join(tokenize(text))
