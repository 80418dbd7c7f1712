"""The `simple` tokenizer: lower-cased words without punctuation, in any script that separates them by spaces."""

import re
import unicodedata

# Defined by exclusion, because \w lacks the combining marks that scripts such as Devanagari are written with.
_LETTER = (
    r"[^\s\x00-/:-@\[-`{-\xa1\xab\xb7\xbb\xbf\u060c\u061f\u0964\u0965"
    r"\u2000-\u200b\u200e-\u206f\u3000-\u3003\ud800-\udfff\ufeff]"
)
_POSSESSIVE = rf"'s(?!{_LETTER})"
_JOINER = rf"(?:-|(?!{_POSSESSIVE})'|(?<=\d)[.,:](?=\d))"
_TOKEN = re.compile(rf"{_POSSESSIVE}|{_LETTER}+(?:{_JOINER}{_LETTER}+)*")
_is_plain = re.compile(r"[a-z0-9 ]*").fullmatch


def tokenize(text: str) -> list[str]:
    """Split as "A man's T-shirt, 3.5 in." -> a man 's t-shirt 3.5 in."""
    return _TOKEN.findall(unicodedata.normalize("NFC", text.lower()).replace("\u2019", "'"))


def spaced_tokens(text: str) -> str:
    """The tokens with only spaces between them. A captioner's own output is nearly always in this form already."""
    return text if _is_plain(text) else " ".join(tokenize(text))
