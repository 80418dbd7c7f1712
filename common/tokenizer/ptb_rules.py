"""What a PTB token can be. These rules were written to give the Java tokenizer's output, oddities included.

At each position the longest match wins, and of equally long ones the earliest rule. A rule's `before` is text that
must follow the token. It counts towards the match's length, but is left for the next token.
"""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from capcritic.common.tokenizer import ptb_words
from capcritic.common.tokenizer.ptb_characters import DIGIT, LETTER, MARK, SYMBOL

Spelling = Callable[[str], str]


class Rule(NamedTuple):
    token: str
    before: str = ""
    spell: Spelling = str
    needs: str = ""
    """Characters of which the text must hold one. A rule that cannot match is neither compiled nor tried."""


def _any_of(words: Iterable[str]) -> str:
    return f"(?i:{'|'.join(words)})"


def _replacing(replacements: dict[str, str]) -> Spelling:
    pattern = re.compile("|".join(map(re.escape, replacements)))
    return lambda token: pattern.sub(lambda found: replacements[found[0]], token)


def _always(spelling: str) -> Spelling:
    return lambda _: spelling


def _without_soft_hyphens(token: str) -> str:
    return token.replace("\xad", "") or "-"


_QUOTES = {
    **dict.fromkeys(["\x91", "\u2018", "\u201b", "\u2039"], "`"),
    **dict.fromkeys(["\x92", "\u2019", "\u203a", "&apos;"], "'"),
    **dict.fromkeys(["\x93", "\xab", "\u201c"], "``"),
    **dict.fromkeys(["\x94", "\xbb", "\u201d", '"', "&quot;"], "''"),
}
_BRACKETS = {"(": "-LRB-", ")": "-RRB-", "[": "-LSB-", "]": "-RSB-", "{": "-LCB-", "}": "-RCB-"}
_RESPELT = {
    **_BRACKETS,
    **dict.fromkeys("\x80\xa4\u20a0\u20ac", "$"),
    **dict.fromkeys("\x96\x97\u2013\u2014\u2015", "--"),
    **dict.fromkeys("\x85\u2026", "..."),
    **{"\xa2": "cents", "\xa3": "#", "\xbc": "1/4", "\xbd": "1/2", "\xbe": "3/4", "\u2153": "1/3", "\u2154": "2/3"},
}
_ENTITIES = {"&amp;": "&", "&lt;": "<", "&gt;": ">", "&nbsp;": "", "&md;": "--", "&mdash;": "--", "&ndash;": "--"}
_plain_quotes = _replacing(_QUOTES)
_named_parentheses = _replacing({"(": "-LRB-", ")": "-RRB-"})

_SPACE = "[ \t\n\xa0\u2000-\u200a\u3000]"
_LETTER, _DIGIT, _ALNUM = f"[A-Za-z{LETTER}]", f"[0-9{DIGIT}]", f"[A-Za-z0-9{LETTER}{DIGIT}]"
_DIGITS = f"0123456789{DIGIT}"
_WORD_LETTER = f"(?:[A-Za-z{LETTER}{MARK}\xad]|&(?i:[aeiou](?:acute|grave|uml));)"
_WORD_PART = f"{_WORD_LETTER}(?:{_WORD_LETTER}|{_DIGIT})*"
_WORD = rf"{_WORD_PART}(?:[.!?]{_WORD_PART})*"

_APOSTROPHES = "'\x92\u2019&`\x91\u2018\u201b"
_CURLY = "(?:[\x92\u2019]|(?i:&apos;))"
_APOSTROPHE = f"(?:'|{_CURLY})"
_ANY_APOSTROPHE = f"(?:[`\x91\u2018\u201b]|{_APOSTROPHE})"
_CLITIC = f"{_APOSTROPHE}(?i:[msd]|re|ve|ll)"
_NOT = f"[nN]{_ANY_APOSTROPHE}[tT]"

_ELIDED_PART = f"(?:[dDoOlL]{_ANY_APOSTROPHE}{_ALNUM})?{_ALNUM}+"
_COMPOUND = f"{_ELIDED_PART}(?:[-_\u058a\u2010\u2011]{_ELIDED_PART})*"
_ACRONYM = r"[A-Za-z](?:\.[A-Za-z])+"
_DOTTED_COMPOUND = rf"[A-Za-z0-9][A-Za-z0-9.,\xad]*+(?:-(?:{_ACRONYM}\.|[A-Za-z0-9\xad]+))+"
_FIRM = "[A-Z]+(?:(?:(?i:&amp;)|[+&])[A-Z]+)+"
_SLASHED_PART = "[A-Za-z0-9]+(?:-[A-Za-z]+){0,2}"
_US_PAIR = r"(?i:(?:canada|sino|korean|eu|japan|non)-u\.s|u\.s\.-(?:u\.k|u\.s\.s\.r))"
_MID_SENTENCE = "[,;:\u3001]"

_TAG_NAME = "[A-Za-z][A-Za-z0-9_:.-]*+"
_ATTRIBUTE = f""" +{_TAG_NAME}(?: *= *(?:'[^'\n]*'|"[^"\n]*"))?"""
_TAG = f"<(?:[!?][A-Za-z-][^>\n]*+|{_TAG_NAME}(?:{_ATTRIBUTE})* */? *|/{_TAG_NAME} *)>"
_NOT_IN_URL = ' \t\n"<>|()'
_URL_END = f"[^{_NOT_IN_URL}.!?{{}},-]"
_URL_PATH = f"/[^{_NOT_IN_URL}]+{_URL_END}"
_WWW_HOST = rf"(?i:www)\.(?:[^{_NOT_IN_URL}.!?{{}},]++\.)+[A-Za-z]{{2,4}}"
_BARE_HOST = rf"(?:[^{_NOT_IN_URL}`'!?{{}}$,-_]++\.)+(?i:com|net|org|edu)"
_NOT_IN_EMAIL = _NOT_IN_URL + "{}\xa0"
_EMAIL = rf"(?:<|(?i:&lt;))?[A-Za-z0-9][^{_NOT_IN_EMAIL}]*@(?:[^{_NOT_IN_EMAIL}.]++\.)*[^{_NOT_IN_EMAIL}.]+>?"

_GAP = "[- \xa0]"
_PHONE_AREA = rf"\([0-9]{{2,3}}\)[ \xa0]?|\+{{0,2}}(?:[0-9]{{2,4}}{_GAP})?[0-9]{{2,4}}{_GAP}"
_EYE = "[-^x=~<>']"

RULES = [
    Rule(r"(?i:c\+\+|[cf]#)", needs="+#"),
    *(Rule(f"(?i:{word[:3]})", f"(?i:{word[3:]})", needs=word[3] + word[3].upper()) for word in ptb_words.FUSED),
    Rule("'[tT]", "(?i:is|was)", needs="'"),
    Rule(_TAG, needs="<"),
    Rule(_any_of(_ENTITIES), spell=lambda token: _ENTITIES[token.lower()], needs="&"),
    Rule("&(?i:ht|tl|ur|lr|qc|ql|qr|odq|cdq|#[0-9]+);", needs="&"),
    # Words, and words with an apostrophe.
    Rule(_WORD, _CLITIC, _without_soft_hyphens, _APOSTROPHES),
    Rule("[A-Za-z\xad]*[A-MO-Za-mo-z]\xad*", _NOT, _without_soft_hyphens, _APOSTROPHES),
    Rule(_WORD, spell=_without_soft_hyphens),
    Rule(f"{_APOSTROPHE}(?i:n{_APOSTROPHE}|em|cause|till?|[2-9]0s)|{_CURLY}[nN]", needs=_APOSTROPHES),
    Rule("'[nN]", "[ \t\n\xa0]", needs="'"),
    Rule(f"{_APOSTROPHE}[0-9][0-9]", _SPACE, needs=_APOSTROPHES),
    Rule(f"(?i:dunkin|somethin|ol|[ldj]){_APOSTROPHE}", needs=_APOSTROPHES),
    Rule(f"[A-HJ-XZn]{_ANY_APOSTROPHE}{_LETTER}{{2,}}", needs=_APOSTROPHES),
    Rule(f"{_LETTER}+[aeiouyAEIOUY]{_ANY_APOSTROPHE}[aeiouA-Z]{_LETTER}*", needs=_APOSTROPHES),
    Rule(r"(?i:cont'd\.|nor'easter|c'mon|e'er|s'mores|ev'ry|li'l|nat'l)", needs="'"),
    Rule(f"(?i:o{_ANY_APOSTROPHE}o|cap{_APOSTROPHE}n|c{_APOSTROPHE}est)", needs=_APOSTROPHES),
    Rule(f"[yY]{_APOSTROPHE}", _LETTER, needs=_APOSTROPHES),
    # Addresses.
    Rule(f"(?i:https?)://[^{_NOT_IN_URL}{{}}]+{_URL_END}", needs="/"),
    Rule(_WWW_HOST + _URL_PATH, needs="/"),
    Rule(_BARE_HOST + _URL_PATH, needs="/"),
    Rule(_WWW_HOST, needs="."),
    Rule(_BARE_HOST, needs="."),
    Rule(_EMAIL, needs="@"),
    Rule(f"@[A-Za-z_][A-Za-z0-9_]*|#{_WORD_LETTER}+", needs="@#"),
    Rule(_CLITIC, "[^A-Za-z]", _plain_quotes, _APOSTROPHES),
    Rule(_NOT, "[^A-Za-z]", _plain_quotes, _APOSTROPHES),
    # Numbers.
    Rule(f"{_DIGIT}{{1,2}}[-/]{_DIGIT}{{1,2}}[-/]{_DIGIT}{{2,4}}", needs=_DIGITS),
    Rule(f"[-+]?(?:{_DIGIT}*(?:[.:,\xad\u066b\u066c]{_DIGIT}+)+|{_DIGIT}+)", "", _without_soft_hyphens, _DIGITS),
    Rule("[\u207a\u207b\u208a\u208b]?(?:[\u2070\xb9\xb2\xb3\u2074-\u2079]+|[\u2080-\u2089]+)"),
    Rule(rf"(?:{_DIGIT}{{1,4}}{_GAP})?{_DIGIT}{{1,4}}(?:\\?/|\u2044){_DIGIT}{{1,4}}", needs=_DIGITS),
    Rule("(?i:-[lr][rcs]b-|pro-|anti-|s(?:&amp;|&)(?:p-500|ls))", "", _replacing({"&amp;": "&"}), "-&"),
    Rule(rf"{_SLASHED_PART}(?:\\?/{_SLASHED_PART}){{1,2}}", needs="/"),
    Rule(r"[A-Z]*\$", needs="$"),
    # Abbreviations.
    Rule(r"[A-Za-z]", rf"\.{_SPACE}+(?:{_any_of(ptb_words.SENTENCE_STARTERS)}|{_TAG}){_SPACE}", needs="."),
    Rule(rf"{_any_of(ptb_words.CLOSING_ABBREVIATIONS)}\.", "(?s:..)", needs="."),
    Rule(rf"(?:{_US_PAIR}|{_ACRONYM}|{_any_of(ptb_words.TITLES)}|[A-Za-z])\.", needs="."),
    Rule(_US_PAIR, _SPACE, needs="."),
    Rule(rf"{_any_of(ptb_words.BEFORE_A_NUMBER)}\.", f"{_SPACE}?{_DIGIT}", needs="."),
    Rule(r"(?i:pt[ye])\.", f"{_SPACE}(?i:ltd|lim)", needs="."),
    Rule(
        rf"(?:(?:{_WORD_LETTER}|{_DIGIT})++\.)+{_any_of(ptb_words.FILE_EXTENSIONS)}", f"(?:{_SPACE}|[.?!,])", needs="."
    ),
    Rule(rf"{_WORD}\.", _MID_SENTENCE, _without_soft_hyphens, "."),
    Rule(f"(?:{_PHONE_AREA})[0-9]{{3,4}}{_GAP}?[0-9]{{3,5}}", "", _named_parentheses, _DIGITS),
    Rule(r"(?:\+{0,2}[0-9]{2,4}\.)?[0-9]{2,4}\.[0-9]{3,4}\.[0-9]{3,5}", needs="."),
    # Faces, and punctuation.
    Rule(r"[<>]?[:;=][-o*']?[()DPdpO\\{@|\[\]]", "[^A-Za-z0-9]", _named_parentheses, ":;="),
    Rule(rf"{_EYE}_{_EYE}|\({_EYE}[_.]?{_EYE}\)|\([\^x=~<>']-[\^x=~<>'`]\)", "", _named_parentheses, "_("),
    Rule("-{2,4}", spell=_always("--"), needs="-"),
    Rule(r"\.{3,5}|(?:\.[ \xa0]){2,4}\.", spell=_always("..."), needs="."),
    Rule(r"-+|@+|#+|_+|\*+|(?:\\\*){1,3}|[?!]+|<<|>>"),
    # Compounds.
    Rule(rf"{_DOTTED_COMPOUND}\.", _MID_SENTENCE, _without_soft_hyphens, "-"),
    Rule(_DOTTED_COMPOUND, "", _without_soft_hyphens, "-"),
    Rule(rf"{_COMPOUND}\.", _MID_SENTENCE, needs="."),
    Rule(_COMPOUND),
    Rule(rf"{_FIRM}\.", _MID_SENTENCE, lambda token: token.lower().replace("&amp;", "&"), "&+"),
    Rule(_FIRM, "", lambda token: token.lower().replace("&amp;", "&"), "&+"),
    # Quotes. One before two more characters opens a quotation, and so is not the start of a clitic.
    Rule("'", "[A-Za-z][^ \t\n\xa0]", needs="'"),
    Rule(_CLITIC, "", _plain_quotes, _APOSTROPHES),
    Rule(_NOT, "", _plain_quotes, _APOSTROPHES),
    Rule("''?|\"|(?i:&apos;|&quot;)|[`\x91-\x94\xab\xbb\u2018-\u201f\u2039\u203a]{1,2}", spell=_plain_quotes),
    Rule(f"[{re.escape(''.join(_RESPELT))}]", spell=_RESPELT.__getitem__),
    Rule(rf"[%&+,./:;<=>\\^|~{SYMBOL}\u2044\u207a\u207b\u208a\u208b\u3001]"),
]
