"""The classes into which the Java PTB tokenizer sorts non-ASCII characters, found by running it on each character.

The Java tokenizer's rules treat all members of a class alike. So our rules are matched against a copy of the text in
which each character is replaced by one representative of its class, and they need no long lists of characters.
"""

from functools import lru_cache

LETTER = "\xe9"
"""The representative of non-ASCII letters."""

MARK = "\u0301"
"""The representative of marks. A mark can be part of a word, unless the word is hyphenated or starts with a digit."""

DIGIT = "\u0660"
"""The representative of non-ASCII digits."""

SYMBOL = "\xa9"
"""The representative of symbols, each of which is a token by itself."""

UNKNOWN = "\ufffd"
"""The representative of characters that the tokenizer drops, which include every emoji beyond U+FFFF."""


def _parse_code_points(ranges: str) -> frozenset[int]:
    """Parses space-separated hexadecimal code points and inclusive ranges, such as "85 91-94"."""
    code_points: set[int] = set()
    for code_range in ranges.split():
        bounds = code_range.split("-")
        first = int(bounds[0], 16)
        last = int(bounds[-1], 16)
        code_points.update(range(first, last + 1))
    return frozenset(code_points)


# ASCII, and the other characters that some rule mentions individually. They are not replaced.
_LITERAL_CHARACTERS = _parse_code_points(
    "0-80 85 91-94 96-97 a0 a2-a4 ab ad b2-b3 b9 bb-be 58a 66b-66c 2000-200a 2010-2011 2013-2015 2018-201f 2026 "
    "2039-203a 2044 2070 2074-207b 2080-208b 20a0 20ac 2153-2154 3000-3001"
)
_MARKS = _parse_code_points(
    "2c2-2c5 2d2-2df 2e5-2eb 2ed 2ef-36f 375 378-379 384-385 3f6 483-487 55a-55f 591-5bd 5bf 5c1-5c2 5c4-5c5 5c7 "
    "615-61a 64b-65e 670 6d6-6e4 6e7-6ed 6fd-6fe 70f 711 730-74c 7a6-7b0 7eb-7f3 900-903 93c 93e-94e 951-955 962-963 "
    "981-983 9bc 9be-9c4 9c7-9c8 9cb-9cd 9d7 9e2-9e3 a01-a03 a3c a3e-a4f a81-a83 abc abe-acf b82 bbe-bc2 bc6-bc8 "
    "bca-bcd c01-c03 c3e-c56 d3e-d44 d46-d48 e31 e34-e3a e47-e4e eb1 eb4-ebc ec8-ecd"
)
_SYMBOLS = _parse_code_points(
    "a1 a5-a9 ac ae-b1 b4 b6-b8 bf d7 f7 37e 387 589 5be 5c0 5c3 5c6 5f3-5f4 600-603 606-60c 614 61b 61e-61f 66a 66d "
    "6d4 700-70d 7f6-7f8 964-965 e3f e4f 1fbd 2016-2017 2020-2023 2030-2038 203b 203e-2042 207c-207e 208c-208e 20a4 "
    "2100-2101 2103-2106 2108-2109 2114 2116-2118 211e-2123 2125 2127 2129 212e 213a-213b 2140-2144 214a-214d 214f "
    "2155-215e 2190-2bff 3002 3012 30fb ff01-ff0f ff1a-ff20 ff3b-ff40 ff5b-ff65 ffe0-ffe1 ffe5-ffe6"
)
# These are letters and digits to Python, but not in the older Unicode version that the Java tokenizer was built with.
_NEWER_THAN_JAVA = _parse_code_points(
    "37f 528-52f 560 588 5ef 860-86a 870-887 889-88e 8a1 8ad-8c9 978 980 9fc af9 c34 c5a c5d c80 cdd d04 d54-d56 d5f "
    "de6-def e86 e89 e8c e8e-e93 e98 ea0 ea8-ea9 eac 13f5 13f8-13fd 16f1-16f8 170d 171f 1878 191d-191e 19b0-19c0 "
    "19c8-19c9 1b4c 1c80-1c8a 1c90-1cba 1cbd-1cbf 1cf2-1cf3 1cfa 2c2f 2c5f 312e-312f 31bb-31bf 4db6-4dbf 9fcd-9fff "
    "a698-a69d a78f a794-a79f a7ab-a7f7 a8fd-a8fe a9e0-a9fe aa7e-aa7f ab30-ab69 ab70-abbf"
)
# These were letters in that older version, but are not letters to Python.
_FORMER_LETTERS = _parse_code_points("1885-1886")


def to_character_classes(text: str) -> str:
    """Replaces each character by the representative of its class. Offsets in the result are also valid in the text."""
    if text.isascii():
        return text
    return "".join(map(_class_representative, text))


@lru_cache(4096)
def _class_representative(character: str) -> str:
    code_point = ord(character)
    if code_point in _LITERAL_CHARACTERS:
        return character
    if code_point > 0xFFFF or code_point in _NEWER_THAN_JAVA:
        return UNKNOWN
    if character.isalpha() or code_point in _FORMER_LETTERS:
        return LETTER
    if character.isdecimal():
        return DIGIT
    if code_point in _MARKS:
        return MARK
    if code_point in _SYMBOLS:
        return SYMBOL
    return UNKNOWN
