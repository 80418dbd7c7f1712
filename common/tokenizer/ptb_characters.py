"""How the Java PTB tokenizer sorts the characters beyond ASCII, found by giving it each one in turn.

Its rules treat all members of a class alike. So they are matched against a text's *shape*, in which one member stands
for each class, and they need no long lists of characters.
"""

from functools import lru_cache

LETTER = "\xe9"
MARK = "\u0301"
"""Part of a word, but not of a hyphenated one or of one that starts with a digit."""
DIGIT = "\u0660"
SYMBOL = "\xa9"
"""A token by itself."""
UNKNOWN = "\ufffd"
"""Dropped, as every emoji beyond U+FFFF is."""


def _code_points(ranges: str) -> frozenset[int]:
    bounds = (each.split("-") for each in ranges.split())
    return frozenset(code for pair in bounds for code in range(int(pair[0], 16), int(pair[-1], 16) + 1))


_NAMED_BY_A_RULE = _code_points(
    "0-80 85 91-94 96-97 a0 a2-a4 ab ad b2-b3 b9 bb-be 58a 66b-66c 2000-200a 2010-2011 2013-2015 2018-201f 2026 "
    "2039-203a 2044 2070 2074-207b 2080-208b 20a0 20ac 2153-2154 3000-3001"
)
_MARKS = _code_points(
    "2c2-2c5 2d2-2df 2e5-2eb 2ed 2ef-36f 375 378-379 384-385 3f6 483-487 55a-55f 591-5bd 5bf 5c1-5c2 5c4-5c5 5c7 "
    "615-61a 64b-65e 670 6d6-6e4 6e7-6ed 6fd-6fe 70f 711 730-74c 7a6-7b0 7eb-7f3 900-903 93c 93e-94e 951-955 962-963 "
    "981-983 9bc 9be-9c4 9c7-9c8 9cb-9cd 9d7 9e2-9e3 a01-a03 a3c a3e-a4f a81-a83 abc abe-acf b82 bbe-bc2 bc6-bc8 "
    "bca-bcd c01-c03 c3e-c56 d3e-d44 d46-d48 e31 e34-e3a e47-e4e eb1 eb4-ebc ec8-ecd"
)
_SYMBOLS = _code_points(
    "a1 a5-a9 ac ae-b1 b4 b6-b8 bf d7 f7 37e 387 589 5be 5c0 5c3 5c6 5f3-5f4 600-603 606-60c 614 61b 61e-61f 66a 66d "
    "6d4 700-70d 7f6-7f8 964-965 e3f e4f 1fbd 2016-2017 2020-2023 2030-2038 203b 203e-2042 207c-207e 208c-208e 20a4 "
    "2100-2101 2103-2106 2108-2109 2114 2116-2118 211e-2123 2125 2127 2129 212e 213a-213b 2140-2144 214a-214d 214f "
    "2155-215e 2190-2bff 3002 3012 30fb ff01-ff0f ff1a-ff20 ff3b-ff40 ff5b-ff65 ffe0-ffe1 ffe5-ffe6"
)
# Letters and digits to Python, but not in the older Unicode that the Java tokenizer was built with.
_TOO_NEW = _code_points(
    "37f 528-52f 560 588 5ef 860-86a 870-887 889-88e 8a1 8ad-8c9 978 980 9fc af9 c34 c5a c5d c80 cdd d04 d54-d56 d5f "
    "de6-def e86 e89 e8c e8e-e93 e98 ea0 ea8-ea9 eac 13f5 13f8-13fd 16f1-16f8 170d 171f 1878 191d-191e 19b0-19c0 "
    "19c8-19c9 1b4c 1c80-1c8a 1c90-1cba 1cbd-1cbf 1cf2-1cf3 1cfa 2c2f 2c5f 312e-312f 31bb-31bf 4db6-4dbf 9fcd-9fff "
    "a698-a69d a78f a794-a79f a7ab-a7f7 a8fd-a8fe a9e0-a9fe aa7e-aa7f ab30-ab69 ab70-abbf"
)
_FORMER_LETTERS = _code_points("1885-1886")


def shape_of(text: str) -> str:
    """As long as the text, so that a match in the shape is a slice of the text."""
    return text if text.isascii() else "".join(map(_stand_in, text))


@lru_cache(4096)
def _stand_in(character: str) -> str:
    code = ord(character)
    if code in _NAMED_BY_A_RULE:
        return character
    if code > 0xFFFF or code in _TOO_NEW:
        return UNKNOWN
    if character.isalpha() or code in _FORMER_LETTERS:
        return LETTER
    if character.isdecimal():
        return DIGIT
    return MARK if code in _MARKS else SYMBOL if code in _SYMBOLS else UNKNOWN
