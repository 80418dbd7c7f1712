"""The lexer rules of the PTB tokenizer, written to reproduce the Java tokenizer's output, including its oddities.

At each position the longest match wins, and among equally long matches the earliest rule. The patterns are matched
against the output of `to_character_classes`.
"""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from capcritic.common.tokenizer import ptb_words
from capcritic.common.tokenizer.ptb_characters import DIGIT, LETTER, MARK, SYMBOL

Normalizer = Callable[[str], str]
"""A function that turns the matched text into the token, such as a curly quote into a straight one."""


class Rule(NamedTuple):
    """One kind of token."""

    token: str
    """The regular expression for the token."""
    followed_by: str = ""
    """A regular expression for what must follow. It counts towards the match's length, but is not consumed."""
    normalize: Normalizer = str
    triggers: str = ""
    """The rule is compiled and tried only if the text has one of these characters. If empty, it is always tried."""


def _any_of(patterns: Iterable[str]) -> str:
    """Returns a case-insensitive pattern that matches any of the patterns."""
    return f"(?i:{'|'.join(patterns)})"


def _make_replacer(replacements: dict[str, str]) -> Normalizer:
    """Returns a normalizer that replaces each occurrence of a key by its value."""
    pattern = re.compile("|".join(map(re.escape, replacements)))

    def replace(token: str) -> str:
        return pattern.sub(lambda match: replacements[match[0]], token)

    return replace


def _remove_soft_hyphens(token: str) -> str:
    return token.replace("\xad", "") or "-"


def _decode_entity(token: str) -> str:
    return _HTML_ENTITIES[token.lower()]


def _decode_ampersands(token: str) -> str:
    return token.lower().replace("&amp;", "&")


def _fused_word_rule(word: str) -> Rule:
    """Returns the rule that splits a word such as "cannot" after its third letter."""
    first_part = word[:3]
    second_part = word[3:]
    trigger = second_part[0]
    return Rule(f"(?i:{first_part})", followed_by=f"(?i:{second_part})", triggers=trigger + trigger.upper())


_QUOTE_REPLACEMENTS = {
    **dict.fromkeys(["\x91", "\u2018", "\u201b", "\u2039"], "`"),
    **dict.fromkeys(["\x92", "\u2019", "\u203a", "&apos;"], "'"),
    **dict.fromkeys(["\x93", "\xab", "\u201c"], "``"),
    **dict.fromkeys(["\x94", "\xbb", "\u201d", '"', "&quot;"], "''"),
}
_BRACKETS = {"(": "-LRB-", ")": "-RRB-", "[": "-LSB-", "]": "-RSB-", "{": "-LCB-", "}": "-RCB-"}
_CHARACTER_REPLACEMENTS = {
    **_BRACKETS,
    **dict.fromkeys("\x80\xa4\u20a0\u20ac", "$"),
    **dict.fromkeys("\x96\x97\u2013\u2014\u2015", "--"),
    **dict.fromkeys("\x85\u2026", "..."),
    **{"\xa2": "cents", "\xa3": "#", "\xbc": "1/4", "\xbd": "1/2", "\xbe": "3/4", "\u2153": "1/3", "\u2154": "2/3"},
}
_HTML_ENTITIES = {"&amp;": "&", "&lt;": "<", "&gt;": ">", "&nbsp;": "", "&md;": "--", "&mdash;": "--", "&ndash;": "--"}
_normalize_quotes = _make_replacer(_QUOTE_REPLACEMENTS)
_escape_parentheses = _make_replacer({"(": "-LRB-", ")": "-RRB-"})

_SPACE = "[ \t\n\xa0\u2000-\u200a\u3000]"
_LETTER = f"[A-Za-z{LETTER}]"
_DIGIT = f"[0-9{DIGIT}]"
_ALNUM = f"[A-Za-z0-9{LETTER}{DIGIT}]"
_DIGIT_TRIGGERS = f"0123456789{DIGIT}"
_WORD_LETTER = f"(?:[A-Za-z{LETTER}{MARK}\xad]|&(?i:[aeiou](?:acute|grave|uml));)"
_WORD_PART = f"{_WORD_LETTER}(?:{_WORD_LETTER}|{_DIGIT})*"
_WORD = rf"{_WORD_PART}(?:[.!?]{_WORD_PART})*"

_APOSTROPHE_TRIGGERS = "'\x92\u2019&`\x91\u2018\u201b"
_CURLY_APOSTROPHE = "(?:[\x92\u2019]|(?i:&apos;))"
_APOSTROPHE = f"(?:'|{_CURLY_APOSTROPHE})"
_APOSTROPHE_OR_BACKQUOTE = f"(?:[`\x91\u2018\u201b]|{_APOSTROPHE})"
# The endings 'm, 's, 'd, 're, 've, 'll and n't are tokens of their own.
_CLITIC = f"{_APOSTROPHE}(?i:[msd]|re|ve|ll)"
_NEGATION = f"[nN]{_APOSTROPHE_OR_BACKQUOTE}[tT]"

# One part of a compound, which may start with an elision, as "o'clock" does.
_ELIDED_PART = f"(?:[dDoOlL]{_APOSTROPHE_OR_BACKQUOTE}{_ALNUM})?{_ALNUM}+"
_COMPOUND = f"{_ELIDED_PART}(?:[-_\u058a\u2010\u2011]{_ELIDED_PART})*"
_ACRONYM = r"[A-Za-z](?:\.[A-Za-z])+"
_DOTTED_COMPOUND = rf"[A-Za-z0-9][A-Za-z0-9.,\xad]*+(?:-(?:{_ACRONYM}\.|[A-Za-z0-9\xad]+))+"
# A name such as "AT&T".
_COMPANY_NAME = "[A-Z]+(?:(?:(?i:&amp;)|[+&])[A-Z]+)+"
_SLASHED_PART = "[A-Za-z0-9]+(?:-[A-Za-z]+){0,2}"
_US_COMPOUND = r"(?i:(?:canada|sino|korean|eu|japan|non)-u\.s|u\.s\.-(?:u\.k|u\.s\.s\.r))"
_MID_SENTENCE_PUNCTUATION = "[,;:\u3001]"

_TAG_NAME = "[A-Za-z][A-Za-z0-9_:.-]*+"
_ATTRIBUTE = f""" +{_TAG_NAME}(?: *= *(?:'[^'\n]*'|"[^"\n]*"))?"""
_SGML_TAG = f"<(?:[!?][A-Za-z-][^>\n]*+|{_TAG_NAME}(?:{_ATTRIBUTE})* */? *|/{_TAG_NAME} *)>"
_NOT_IN_URL = ' \t\n"<>|()'
_URL_END = f"[^{_NOT_IN_URL}.!?{{}},-]"
_URL_PATH = f"/[^{_NOT_IN_URL}]+{_URL_END}"
_WWW_HOST = rf"(?i:www)\.(?:[^{_NOT_IN_URL}.!?{{}},]++\.)+[A-Za-z]{{2,4}}"
_BARE_HOST = rf"(?:[^{_NOT_IN_URL}`'!?{{}}$,-_]++\.)+(?i:com|net|org|edu)"
_NOT_IN_EMAIL = _NOT_IN_URL + "{}\xa0"
_EMAIL = rf"(?:<|(?i:&lt;))?[A-Za-z0-9][^{_NOT_IN_EMAIL}]*@(?:[^{_NOT_IN_EMAIL}.]++\.)*[^{_NOT_IN_EMAIL}.]+>?"

_NUMBER_SEPARATOR = "[- \xa0]"
_PHONE_AREA_CODE = (
    rf"\([0-9]{{2,3}}\)[ \xa0]?|\+{{0,2}}(?:[0-9]{{2,4}}{_NUMBER_SEPARATOR})?[0-9]{{2,4}}{_NUMBER_SEPARATOR}"
)
_EMOTICON_EYE = "[-^x=~<>']"

RULES = [
    # Special cases: C++, "cannot", "'tis", SGML tags and HTML entities.
    Rule(r"(?i:c\+\+|[cf]#)", triggers="+#"),
    *map(_fused_word_rule, ptb_words.FUSED_WORDS),
    Rule("'[tT]", followed_by="(?i:is|was)", triggers="'"),
    Rule(_SGML_TAG, triggers="<"),
    Rule(_any_of(_HTML_ENTITIES), normalize=_decode_entity, triggers="&"),
    Rule("&(?i:ht|tl|ur|lr|qc|ql|qr|odq|cdq|#[0-9]+);", triggers="&"),
    # Words, and words with an apostrophe.
    Rule(_WORD, followed_by=_CLITIC, normalize=_remove_soft_hyphens, triggers=_APOSTROPHE_TRIGGERS),
    Rule(
        "[A-Za-z\xad]*[A-MO-Za-mo-z]\xad*",
        followed_by=_NEGATION,
        normalize=_remove_soft_hyphens,
        triggers=_APOSTROPHE_TRIGGERS,
    ),
    Rule(_WORD, normalize=_remove_soft_hyphens),
    Rule(
        f"{_APOSTROPHE}(?i:n{_APOSTROPHE}|em|cause|till?|[2-9]0s)|{_CURLY_APOSTROPHE}[nN]",
        triggers=_APOSTROPHE_TRIGGERS,
    ),
    Rule("'[nN]", followed_by="[ \t\n\xa0]", triggers="'"),
    Rule(f"{_APOSTROPHE}[0-9][0-9]", followed_by=_SPACE, triggers=_APOSTROPHE_TRIGGERS),
    Rule(f"(?i:dunkin|somethin|ol|[ldj]){_APOSTROPHE}", triggers=_APOSTROPHE_TRIGGERS),
    Rule(f"[A-HJ-XZn]{_APOSTROPHE_OR_BACKQUOTE}{_LETTER}{{2,}}", triggers=_APOSTROPHE_TRIGGERS),
    Rule(f"{_LETTER}+[aeiouyAEIOUY]{_APOSTROPHE_OR_BACKQUOTE}[aeiouA-Z]{_LETTER}*", triggers=_APOSTROPHE_TRIGGERS),
    Rule(r"(?i:cont'd\.|nor'easter|c'mon|e'er|s'mores|ev'ry|li'l|nat'l)", triggers="'"),
    Rule(f"(?i:o{_APOSTROPHE_OR_BACKQUOTE}o|cap{_APOSTROPHE}n|c{_APOSTROPHE}est)", triggers=_APOSTROPHE_TRIGGERS),
    Rule(f"[yY]{_APOSTROPHE}", followed_by=_LETTER, triggers=_APOSTROPHE_TRIGGERS),
    # URLs, email addresses, user names and hashtags.
    Rule(f"(?i:https?)://[^{_NOT_IN_URL}{{}}]+{_URL_END}", triggers="/"),
    Rule(_WWW_HOST + _URL_PATH, triggers="/"),
    Rule(_BARE_HOST + _URL_PATH, triggers="/"),
    Rule(_WWW_HOST, triggers="."),
    Rule(_BARE_HOST, triggers="."),
    Rule(_EMAIL, triggers="@"),
    Rule(f"@[A-Za-z_][A-Za-z0-9_]*|#{_WORD_LETTER}+", triggers="@#"),
    # Clitics at the end of a word.
    Rule(_CLITIC, followed_by="[^A-Za-z]", normalize=_normalize_quotes, triggers=_APOSTROPHE_TRIGGERS),
    Rule(_NEGATION, followed_by="[^A-Za-z]", normalize=_normalize_quotes, triggers=_APOSTROPHE_TRIGGERS),
    # Dates, numbers, superscripts and subscripts, and fractions.
    Rule(f"{_DIGIT}{{1,2}}[-/]{_DIGIT}{{1,2}}[-/]{_DIGIT}{{2,4}}", triggers=_DIGIT_TRIGGERS),
    Rule(
        f"[-+]?(?:{_DIGIT}*(?:[.:,\xad\u066b\u066c]{_DIGIT}+)+|{_DIGIT}+)",
        normalize=_remove_soft_hyphens,
        triggers=_DIGIT_TRIGGERS,
    ),
    Rule("[\u207a\u207b\u208a\u208b]?(?:[\u2070\xb9\xb2\xb3\u2074-\u2079]+|[\u2080-\u2089]+)"),
    Rule(
        rf"(?:{_DIGIT}{{1,4}}{_NUMBER_SEPARATOR})?{_DIGIT}{{1,4}}(?:\\?/|\u2044){_DIGIT}{{1,4}}",
        triggers=_DIGIT_TRIGGERS,
    ),
    # Escaped brackets and fixed forms, words joined by slashes, and currencies such as "US$".
    Rule(
        "(?i:-[lr][rcs]b-|pro-|anti-|s(?:&amp;|&)(?:p-500|ls))", normalize=_make_replacer({"&amp;": "&"}), triggers="-&"
    ),
    Rule(rf"{_SLASHED_PART}(?:\\?/{_SLASHED_PART}){{1,2}}", triggers="/"),
    Rule(r"[A-Z]*\$", triggers="$"),
    # Abbreviations and file names.
    Rule(
        r"[A-Za-z]",
        followed_by=rf"\.{_SPACE}+(?:{_any_of(ptb_words.SENTENCE_STARTERS)}|{_SGML_TAG}){_SPACE}",
        triggers=".",
    ),
    Rule(rf"{_any_of(ptb_words.SENTENCE_FINAL_ABBREVIATIONS)}\.", followed_by="(?s:..)", triggers="."),
    Rule(rf"(?:{_US_COMPOUND}|{_ACRONYM}|{_any_of(ptb_words.TITLES)}|[A-Za-z])\.", triggers="."),
    Rule(_US_COMPOUND, followed_by=_SPACE, triggers="."),
    Rule(rf"{_any_of(ptb_words.NUMBER_ABBREVIATIONS)}\.", followed_by=f"{_SPACE}?{_DIGIT}", triggers="."),
    Rule(r"(?i:pt[ye])\.", followed_by=f"{_SPACE}(?i:ltd|lim)", triggers="."),
    Rule(
        rf"(?:(?:{_WORD_LETTER}|{_DIGIT})++\.)+{_any_of(ptb_words.FILE_EXTENSIONS)}",
        followed_by=f"(?:{_SPACE}|[.?!,])",
        triggers=".",
    ),
    Rule(rf"{_WORD}\.", followed_by=_MID_SENTENCE_PUNCTUATION, normalize=_remove_soft_hyphens, triggers="."),
    # Telephone numbers.
    Rule(
        f"(?:{_PHONE_AREA_CODE})[0-9]{{3,4}}{_NUMBER_SEPARATOR}?[0-9]{{3,5}}",
        normalize=_escape_parentheses,
        triggers=_DIGIT_TRIGGERS,
    ),
    Rule(r"(?:\+{0,2}[0-9]{2,4}\.)?[0-9]{2,4}\.[0-9]{3,4}\.[0-9]{3,5}", triggers="."),
    # Emoticons, and runs of punctuation.
    Rule(
        r"[<>]?[:;=][-o*']?[()DPdpO\\{@|\[\]]",
        followed_by="[^A-Za-z0-9]",
        normalize=_escape_parentheses,
        triggers=":;=",
    ),
    Rule(
        rf"{_EMOTICON_EYE}_{_EMOTICON_EYE}|\({_EMOTICON_EYE}[_.]?{_EMOTICON_EYE}\)|\([\^x=~<>']-[\^x=~<>'`]\)",
        normalize=_escape_parentheses,
        triggers="_(",
    ),
    Rule("-{2,4}", normalize=lambda _: "--", triggers="-"),
    Rule(r"\.{3,5}|(?:\.[ \xa0]){2,4}\.", normalize=lambda _: "...", triggers="."),
    Rule(r"-+|@+|#+|_+|\*+|(?:\\\*){1,3}|[?!]+|<<|>>"),
    # Compounds.
    Rule(rf"{_DOTTED_COMPOUND}\.", followed_by=_MID_SENTENCE_PUNCTUATION, normalize=_remove_soft_hyphens, triggers="-"),
    Rule(_DOTTED_COMPOUND, normalize=_remove_soft_hyphens, triggers="-"),
    Rule(rf"{_COMPOUND}\.", followed_by=_MID_SENTENCE_PUNCTUATION, triggers="."),
    Rule(_COMPOUND),
    Rule(rf"{_COMPANY_NAME}\.", followed_by=_MID_SENTENCE_PUNCTUATION, normalize=_decode_ampersands, triggers="&+"),
    Rule(_COMPANY_NAME, normalize=_decode_ampersands, triggers="&+"),
    # Quotes. An apostrophe before a letter and one more character opens a quotation, and so does not start a clitic.
    Rule("'", followed_by="[A-Za-z][^ \t\n\xa0]", triggers="'"),
    Rule(_CLITIC, normalize=_normalize_quotes, triggers=_APOSTROPHE_TRIGGERS),
    Rule(_NEGATION, normalize=_normalize_quotes, triggers=_APOSTROPHE_TRIGGERS),
    Rule("''?|\"|(?i:&apos;|&quot;)|[`\x91-\x94\xab\xbb\u2018-\u201f\u2039\u203a]{1,2}", normalize=_normalize_quotes),
    # Any other single character that is kept.
    Rule(f"[{re.escape(''.join(_CHARACTER_REPLACEMENTS))}]", normalize=_CHARACTER_REPLACEMENTS.__getitem__),
    Rule(rf"[%&+,./:;<=>\\^|~{SYMBOL}\u2044\u207a\u207b\u208a\u208b\u3001]"),
]
