"""The `ptb` (Penn Treebank) tokenizer, which reproduces pycocoevalcap's tokens without Java.

pycocoevalcap runs CoreNLP 3.4.1 with lower-casing, and then drops punctuation. `_scan` is the complete lexer. The rest
of this module consists of fast paths that give the same tokens.
"""

import re
import string
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import chain, islice

from capcritic.common.deadline import check_deadline
from capcritic.common.tokenizer import ptb_words
from capcritic.common.tokenizer.ptb_characters import to_character_classes
from capcritic.common.tokenizer.ptb_rules import RULES, Normalizer, Rule

# The tokens that pycocoevalcap drops. It also lists -LRB- and the other brackets, but in capitals, which lower-cased
# tokens never match.
_DROPPED_TOKENS = frozenset(["''", "'", "``", "`", ".", "?", "!", ",", ":", "-", "--", "...", ";", ""])
# Java ends a line at each of these, which would give the rest of a caption to the next image. Here these characters are
# treated as spaces.
_LINE_BREAK = re.compile("[\n\r\x0b\x0c\u2028\u2029]")
# Java looks past the end of a caption into the next one. Here every caption is followed by the likeliest start, "A ".
_NEXT_CAPTION_START = "\nA "
# Without a limit, rules that fail far ahead would take time quadratic in a caption's length.
_MAX_TOKEN_CHARACTERS = 500

# A text is split into chunks at each space that no rule looks across, and each chunk's tokens are cached. Rules do look
# across a space in a number, in a spaced ellipsis, after a possible abbreviation, and anywhere in an SGML tag.
_JOINING_SPACE = r"[\d)] \d|\. \.|\.(?<! \.) "
_may_have_joining_space = re.compile(rf"{_JOINING_SPACE}|<").search
_CHUNK = re.compile(rf"(?:<.{{0,{_MAX_TOKEN_CHARACTERS}}}>|(?={_JOINING_SPACE}). +|[^ ])+")

# The words that some rule treats specially. A single letter is among them, since it may be an initial.
_SPECIAL_WORD = "|".join(
    [
        "[a-z]",
        *ptb_words.FUSED_WORDS,
        *ptb_words.TITLES,
        *ptb_words.SENTENCE_FINAL_ABBREVIATIONS,
        *ptb_words.NUMBER_ABBREVIATIONS,
    ]
)
# Matches any other ASCII word, with an optional full stop or comma, if a space or the end follows.
_match_ordinary_word = re.compile(rf"(?!(?i:{_SPECIAL_WORD})\b)([A-Za-z]+)[.,]?(?![^ \n])").match

# The batch fast path sees lower-cased text, so it must ignore the letter case that some special words require.
_SPECIAL_WORD_IN_ANY_CASE = re.compile(_SPECIAL_WORD.replace("(?-i:", "(?:"), re.IGNORECASE)
_is_special_word = lru_cache(10_000)(_SPECIAL_WORD_IN_ANY_CASE.fullmatch)
# Longer words are kept out of that cache, to bound its memory.
_MAX_CACHED_WORD_CHARACTERS = 19
_FUSED_WORD_BYTES = [word.encode() for word in ptb_words.FUSED_WORDS]
_FULL_STOP_BEFORE_A_LETTER = re.compile(r"\. +(?=[^\W\d_])")
_ASCII_LETTERS = frozenset(string.ascii_letters)
_LETTERS_AND_SPACE = b"abcdefghijklmnopqrstuvwxyz "

_Matcher = Callable[[str, int, int], re.Match[str] | None]


class _ChunkCache(dict[str, str]):
    """A map from a chunk of text to its space-separated tokens, which tokenizes the chunk on a cache miss.

    The number and the length of its keys are both limited, so that new words cannot keep growing the memory.
    """

    MAX_ENTRIES = 100_000
    MAX_CHUNK_CHARACTERS = 60

    def __missing__(self, chunk: str) -> str:
        word = _match_ordinary_word(chunk)
        tokens = word[1].lower() if word and word.end() == len(chunk) else " ".join(_scan(chunk))

        if len(self) >= self.MAX_ENTRIES:
            self.clear()
        if len(chunk) <= self.MAX_CHUNK_CHARACTERS:
            self[chunk] = tokens
        return tokens


_tokenize_chunk = _ChunkCache().__getitem__


def spaced_tokens(text: str) -> str:
    """Returns the tokens of a text as one space-separated string.

    A fraction, a telephone number or an SGML tag is one token, with no-break spaces inside it.
    """
    if not text.isprintable():
        text = _LINE_BREAK.sub(" ", text)
        if not text.isprintable():
            # Rules look across tabs and unusual spaces in more ways. They are too rare to need a fast path.
            return " ".join(_scan(text)).rstrip()

    text = text.strip(" ")
    chunks = _CHUNK.findall(text) if _may_have_joining_space(text) else text.split(" ")
    # A chunk of only punctuation has no tokens, and `filter` drops its empty string.
    return " ".join(filter(None, map(_tokenize_chunk, chunks)))


def tokenize_batch(texts: Sequence[str]) -> list[str]:
    """Returns the tokens of each text as one space-separated string."""
    joined = "|".join(texts)
    if ". " not in joined and "\n" not in joined:
        return _tokenize_sentences(texts)

    # A long caption nearly always has something that needs the lexer, but most of its sentences do not.
    sentences_by_text = [_split_at_plain_full_stops(text) for text in texts]
    tokenized_sentences = iter(_tokenize_sentences(list(chain.from_iterable(sentences_by_text))))
    tokenized_texts = []
    for sentences in sentences_by_text:
        tokenized = islice(tokenized_sentences, len(sentences))
        tokenized_texts.append(" ".join(filter(None, tokenized)))
    return tokenized_texts


def _split_at_plain_full_stops(text: str) -> list[str]:
    """Splits a text, wherever that cannot change its tokens, into parts that have no line break."""
    text = _LINE_BREAK.sub(" ", text)
    if "<" in text:  # An SGML tag may hold full stops.
        return [text]

    sentences = []
    start = 0
    for full_stop in _FULL_STOP_BEFORE_A_LETTER.finditer(text):
        word_start = text.rfind(" ", 0, full_stop.start()) + 1
        if _is_plain_word(text[word_start : full_stop.start()]):
            sentences.append(text[start : full_stop.start() + 1])
            start = full_stop.end()
    sentences.append(text[start:])
    return sentences


def _is_plain_word(word: str) -> bool:
    """Returns whether a word is sure to be no abbreviation, so that no rule looks past a full stop after it."""
    if not word.isalpha() or len(word) > _MAX_CACHED_WORD_CHARACTERS:
        return False
    if word.isascii():
        return not _is_special_word(word)
    # The lexer drops some letters, and the ASCII letters that are left could be an abbreviation.
    return _ASCII_LETTERS.isdisjoint(word)


def _tokenize_sentences(texts: Sequence[str]) -> list[str]:
    """Returns the tokens of texts that have no line break.

    Nine sentences in ten have only words, commas and a final full stop. Those are tokenized together, as one string of
    bytes with a line for each. Any other sentence falls back to `spaced_tokens`.
    """
    corpus = "\n".join([*texts, ""]).encode("ascii", "replace").lower()
    corpus = corpus.replace(b".\n", b"\n").replace(b",", b" ")
    for word in _FUSED_WORD_BYTES:
        corpus = corpus.replace(word, b"?")  # The question mark makes the caption fall back.
    while b"  " in corpus:
        corpus = corpus.replace(b"  ", b" ")

    lines = map(str.strip, corpus.decode().split("\n"))
    other_characters_by_line = corpus.translate(None, delete=_LETTERS_AND_SPACE).split(b"\n")

    tokenized_texts = []
    for text, line, other_characters in zip(texts, lines, other_characters_by_line, strict=False):
        # The last word may be an abbreviation that should have kept its full stop.
        last_word = line.rpartition(" ")[2]
        if other_characters or len(last_word) > _MAX_CACHED_WORD_CHARACTERS or _is_special_word(last_word):
            tokenized_texts.append(spaced_tokens(text))
        else:
            tokenized_texts.append(line)
    return tokenized_texts


def _scan(text: str) -> Iterator[str]:
    """Yields the tokens of a text, by applying the rule with the longest match at each position."""
    classes = to_character_classes(text) + _NEXT_CAPTION_START
    characters_present = set(classes)
    rules = [
        _compile_rule(rule) for rule in RULES if not rule.triggers or not characters_present.isdisjoint(rule.triggers)
    ]

    position = 0
    while position < len(text):
        word = _match_ordinary_word(classes, position)
        if word:
            yield word[1].lower()
            position = word.end(1)
            continue

        check_deadline()  # Unusual text can take a thousand times as long as ordinary words do.
        if text[position] == " ":
            position += 1
            continue

        token_end, normalize = _find_longest_match(rules, classes, position)
        if normalize is not None:
            token = normalize(text[position:token_end]).lower().replace(" ", "\xa0")
            if token not in _DROPPED_TOKENS:
                yield token
        position = token_end


def _find_longest_match(
    rules: list[tuple[_Matcher, Normalizer]], classes: str, start: int
) -> tuple[int, Normalizer | None]:
    """Returns the end of the token at `start`, and the normalizer of the rule that matches it.

    If no rule matches, the token is one character long and has no normalizer, which means that it is dropped.
    """
    longest_match_end = start
    token_end = start + 1
    best_normalizer = None
    search_end = start + _MAX_TOKEN_CHARACTERS
    for match_rule, normalizer in rules:
        match = match_rule(classes, start, search_end)
        if match and match.end() > longest_match_end:
            longest_match_end = match.end()
            token_end = match.end(1)
            best_normalizer = normalizer
    return token_end, best_normalizer


@cache
def _compile_rule(rule: Rule) -> tuple[_Matcher, Normalizer]:
    """Returns a rule's match function, whose group 1 is the token, and the rule's normalizer."""
    pattern = re.compile(f"({rule.token})(?:{rule.followed_by})", re.ASCII)
    return pattern.match, rule.normalize
