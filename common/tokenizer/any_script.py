"""The `unicode` tokenizer: lower-cased words in any script, and single characters in scripts without spaces."""

import unicodedata

import regex

from capcritic.common.tokenizer.ptb_characters import UNKNOWN, to_character_classes

_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
# The long-vowel and voicing signs of Japanese belong to no single script, so they are listed separately.
UNSPACED_LETTER = rf"[[{_UNSPACED_SCRIPTS}\u3006\u30fc\uff70\uff9e\uff9f]&&[\p{{L}}\p{{Nl}}]]"
"""A character class for a letter of a script that is written without spaces. It needs `regex` with the `V1` flag."""

_SPACED_LETTER = rf"[[\p{{L}}\p{{N}}]--{UNSPACED_LETTER}]"
# Letters and digits, with their combining marks and any zero-width joiners or non-joiners between them.
_LETTER_RUN = rf"{_SPACED_LETTER}(?:{_SPACED_LETTER}|\p{{M}}|[\u200c\u200d](?={_SPACED_LETTER}))*"
# A hyphen or an apostrophe inside a word, or punctuation inside a number.
_JOINER = r"(?:[-']|(?<=\d)[.,:](?=\d))"
# A token is one letter of an unspaced script, a word, or one currency sign or other symbol.
_TOKEN = regex.compile(rf"(?V1){UNSPACED_LETTER}\p{{M}}*|{_LETTER_RUN}(?:{_JOINER}{_LETTER_RUN})*|[\p{{Sc}}\p{{So}}]")
_SPACE_BESIDE_UNSPACED_LETTER = regex.compile(rf"(?V1)(?<={UNSPACED_LETTER}\p{{M}}*) | (?={UNSPACED_LETTER})")
# Typographic apostrophes and hyphens become ASCII, and soft hyphens are dropped.
_PUNCTUATION_TO_ASCII = str.maketrans({"\u2019": "'", "\u2010": "-", "\u2011": "-", "\xad": None})

# Nine letters are more than nearly any word has, so text that a word segmenter has spaced already does not match.
_LONG_UNSPACED_RUN = regex.compile(rf"(?V1)(?:{UNSPACED_LETTER}\p{{M}}*){{9}}")
# A text without spaces inside it that has at least two unspaced letters in a row.
_SINGLE_UNSPACED_PHRASE = regex.compile(rf"(?V1)\s*+(?=\S*?(?:{UNSPACED_LETTER}\p{{M}}*){{2}})\S++\s*+")
_LETTER_OR_VOWEL_SIGN = regex.compile(r"(?V1)[[\p{L}\p{M}]--[\p{Inherited}\p{Common}]]")


def spaced_tokens(text: str) -> str:
    """Returns the tokens of a text as one space-separated string."""
    normalized = unicodedata.normalize("NFC", text.lower().translate(_PUNCTUATION_TO_ASCII))
    return " ".join(_TOKEN.findall(normalized))


def detokenize(tokenized_text: str) -> str:
    """Removes the spaces around the letters of scripts that are written without spaces."""
    return _SPACE_BESIDE_UNSPACED_LETTER.sub("", tokenized_text)


def cannot_split(text: str, tokenizer: str) -> bool:
    """Returns whether another tokenizer would fail to find a text's words, so that the text would score about 0."""
    if _LONG_UNSPACED_RUN.search(text) or _SINGLE_UNSPACED_PHRASE.fullmatch(text):
        return True
    if tokenizer != "ptb":
        return False

    # The PTB tokenizer also drops any letters that it does not know.
    distinct_characters = "".join(set(text))
    letters = "".join(_LETTER_OR_VOWEL_SIGN.findall(distinct_characters))
    return UNKNOWN in to_character_classes(letters)
