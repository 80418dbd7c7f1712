"""The `unicode` tokenizer: lower-cased words in any script, and single characters in scripts without spaces."""

import unicodedata

import regex

from capcritic.common.tokenizer.ptb_characters import UNKNOWN, shape_of

_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
# The long-vowel and voicing signs of Japanese belong to no one script.
UNSPACED = rf"[[{_SCRIPTS}\u3006\u30fc\uff70\uff9e\uff9f]&&[\p{{L}}\p{{Nl}}]]"
_LETTER = rf"[[\p{{L}}\p{{N}}]--{UNSPACED}]"
_RUN = rf"{_LETTER}(?:{_LETTER}|\p{{M}}|[\u200c\u200d](?={_LETTER}))*"
_JOINER = r"(?:[-']|(?<=\d)[.,:](?=\d))"
_TOKEN = regex.compile(rf"(?V1){UNSPACED}\p{{M}}*|{_RUN}(?:{_JOINER}{_RUN})*|[\p{{Sc}}\p{{So}}]")
_NEEDLESS_SPACE = regex.compile(rf"(?V1)(?<={UNSPACED}\p{{M}}*) | (?={UNSPACED})")
_PLAINER = str.maketrans({"\u2019": "'", "\u2010": "-", "\u2011": "-", "\xad": None})


def spaced_tokens(text: str) -> str:
    return " ".join(_TOKEN.findall(unicodedata.normalize("NFC", text.lower().translate(_PLAINER))))


def as_written(spaced: str) -> str:
    return _NEEDLESS_SPACE.sub("", spaced)


# Longer than nearly any word, so that text which a segmenter has spaced already is left in peace.
_has_a_long_run = regex.compile(rf"(?V1)(?:{UNSPACED}\p{{M}}*){{9}}").search
_is_one_unspaced_phrase = regex.compile(rf"(?V1)\s*+(?=\S*?(?:{UNSPACED}\p{{M}}*){{2}})\S++\s*+").fullmatch
_letters_and_vowel_signs = regex.compile(r"(?V1)[[\p{L}\p{M}]--[\p{Inherited}\p{Common}]]").findall


def cannot_split(text: str, tokenizer: str) -> bool:
    """Whether the text needs this tokenizer, because it would score about 0 with that one."""
    if _has_a_long_run(text) or _is_one_unspaced_phrase(text):
        return True
    return tokenizer == "ptb" and UNKNOWN in shape_of("".join(_letters_and_vowel_signs(text)))
