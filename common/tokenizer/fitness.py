"""Noticing text that a tokenizer cannot split, which would otherwise just score about 0."""

import regex

from capcritic.common.tokenizer.any_script import UNSPACED
from capcritic.common.tokenizer.ptb_characters import UNKNOWN, shape_of

# Longer than nearly any word, so that text which a segmenter has spaced already is left in peace.
_has_a_long_run = regex.compile(rf"(?V1)(?:{UNSPACED}\p{{M}}*){{9}}").search
_is_one_unspaced_phrase = regex.compile(rf"(?V1)\s*+(?=\S*?(?:{UNSPACED}\p{{M}}*){{2}})\S++\s*+").fullmatch
_letters_and_vowel_signs = regex.compile(r"(?V1)[[\p{L}\p{M}]--[\p{Inherited}\p{Common}]]").findall


def cannot_split(text: str, tokenizer: str) -> bool:
    if _has_a_long_run(text) or _is_one_unspaced_phrase(text):
        return True
    return tokenizer == "ptb" and UNKNOWN in shape_of("".join(_letters_and_vowel_signs(text)))
