"""The `ptb` tokenizer: what pycocoevalcap gets from CoreNLP 3.4.1 (lower-cased, less its punctuation), without Java."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache

from capcritic.common.deadline import check_deadline
from capcritic.common.tokenizer import ptb_words as words
from capcritic.common.tokenizer.ptb_characters import shape_of
from capcritic.common.tokenizer.ptb_rules import RULES, Rule, Spelling

# pycocoevalcap also lists -LRB- and its kin, but in capitals, which lower-cased tokens never match.
_DROPPED = frozenset(["''", "'", "``", "`", ".", "?", "!", ",", ":", "-", "--", "...", ";", ""])
# Java ends a line at each of these, which hands the rest of a caption to the next image.
_LINE_BREAK = re.compile("[\n\r\x0b\x0c\u2028\u2029]")
# Java looks past a caption's end into the next one. Ours all end as if before "A ...", the likeliest start.
_AFTER_THE_END = "\nA "
# Rules that fail far ahead would make the time grow with the square of a caption's length.
LONGEST_TOKEN = 500

# Text is cut into pieces at each space that no rule looks across, and a piece's tokens are remembered. These are the
# other spaces: in a number, in a spaced ellipsis, and after what may be an abbreviation. A tag holds any.
_BINDING = r"[\d)] \d|\. \.|\.(?<! \.) "
_has_binding_space = re.compile(rf"{_BINDING}|<").search
_PIECE = re.compile(rf"(?:<.{{0,{LONGEST_TOKEN}}}>|(?={_BINDING}). +|[^ ])+")
_SPECIAL_WORDS = "|".join(["[a-z]", *words.FUSED, *words.TITLES, *words.CLOSING_ABBREVIATIONS, *words.BEFORE_A_NUMBER])
_plain_word = re.compile(rf"(?!(?i:{_SPECIAL_WORDS})\b)([A-Za-z]+)[.,]?(?![^ \n])").match
_FUSED = [word.encode() for word in words.FUSED]
_PLAIN = b"abcdefghijklmnopqrstuvwxyz "
_is_special = lru_cache(10_000)(re.compile(_SPECIAL_WORDS.replace("(?-i:", "(?:"), re.IGNORECASE).fullmatch)


class _RememberedPieces(dict[str, str]):
    """Bounded in both ways, so that new words never grow the memory for long."""

    MOST, LONGEST = 100_000, 60

    def __missing__(self, piece: str) -> str:
        plain = _plain_word(piece)
        tokens = plain[1].lower() if plain and plain.end() == len(piece) else " ".join(_scan(piece))
        if len(self) >= self.MOST:
            self.clear()
        if len(piece) <= self.LONGEST:
            self[piece] = tokens
        return tokens


_tokens_of = _RememberedPieces().__getitem__


def spaced_tokens(text: str) -> str:
    """A fraction, telephone number or tag is one token, with no-break spaces inside it."""
    if not text.isprintable():
        text = _LINE_BREAK.sub(" ", text)
        if not text.isprintable():  # Tabs and rarer spaces bind in more ways, and are too rare to hurry over.
            return " ".join(_scan(text)).rstrip()
    text = text.strip(" ")
    pieces = _PIECE.findall(text) if _has_binding_space(text) else text.split(" ")
    return " ".join(filter(None, map(_tokens_of, pieces)))


def spaced_tokens_of_all(texts: Sequence[str]) -> list[str]:
    """Nine captions in ten are only words, commas and a full stop. Those are done together, as one text."""
    whole = "\n".join([*texts, ""]).encode("ascii", "replace").lower().replace(b".\n", b"\n").replace(b",", b" ")
    if whole.count(b"\n") != len(texts):
        return [*map(spaced_tokens, texts)]
    for word in _FUSED:
        whole = whole.replace(word, b"?")
    while b"  " in whole:
        whole = whole.replace(b"  ", b" ")
    lines, leftovers = map(str.strip, whole.decode().split("\n")), whole.translate(None, _PLAIN).split(b"\n")
    return [
        spaced_tokens(text) if leftover or len(last := line.rpartition(" ")[2]) >= 20 or _is_special(last) else line
        for text, line, leftover in zip(texts, lines, leftovers, strict=False)
    ]


def _scan(text: str) -> Iterator[str]:
    shape = shape_of(text) + _AFTER_THE_END
    present = set(shape)
    rules = [_compiled(rule) for rule in RULES if not (rule.needs and present.isdisjoint(rule.needs))]
    position = 0
    while position < len(text):
        if plain := _plain_word(shape, position):
            yield plain[1].lower()
            position = plain.end(1)
            continue
        check_deadline()  # Odd text can take a thousand times as long as words do.
        reach, end, spell = position, position + 1, None
        for match, spelling in rules if text[position] != " " else ():
            if (found := match(shape, position, position + LONGEST_TOKEN)) and found.end() > reach:
                reach, end, spell = found.end(), found.end(1), spelling
        if spell and (token := spell(text[position:end]).lower().replace(" ", "\xa0")) not in _DROPPED:
            yield token
        position = end


@cache
def _compiled(rule: Rule) -> tuple[Callable[[str, int, int], re.Match[str] | None], Spelling]:
    return re.compile(f"({rule.token})(?:{rule.before})", re.ASCII).match, rule.spell
