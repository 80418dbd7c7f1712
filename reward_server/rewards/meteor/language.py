"""METEOR's English resources: its text normalizer, function words, stemmer and WordNet synonyms.

The word lists are read from pycocoevalcap's METEOR jar, which is a zip file, so no Java is needed.
"""

import re
import zipfile
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from capcritic.common.errors import RewardError, needs_extra
from capcritic.reward_server.rewards.english import pycocoevalcap_folder

# These three are the contents of character classes in regular expressions.
_LETTER = "A-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u017e\u0400-\u0527\ua640-\ua66e\ua67e-\ua697\u1d00-\u1d7f"
_ALPHANUMERIC = f"0-9{_LETTER}"
_SPACE = r" \t\n\x0b\f\r"

_ANY_LETTER = re.compile(f"[{_LETTER}]")
_ALREADY_NORMALIZED = re.compile("[a-z0-9 ]*")
# These rules are applied in order. A match consumes the characters on both sides of its punctuation, so in "a-b-c" only
# the first hyphen is removed, as in the Java implementation.
_NORMALIZATION_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (rf"([^{_ALPHANUMERIC}{_SPACE}.'`,\-\u2018\u2019])", r" \1 "),
        (r"(\.\.+)", r" \1 "),
        (r"([^0-9]),([^0-9])", r"\1 , \2"),
        (r"([0-9]),([^0-9])", r"\1 , \2"),
        (r"([^0-9]),([0-9])", r"\1 , \2"),
        ("[`\u2018\u2019]", "'"),
        ("[\u201c\u201d]|''", ' " '),
        ("\u2013", "-"),
        ("--", "-"),
        (rf"([{_ALPHANUMERIC}.])-([{_ALPHANUMERIC}])", r"\1 \2"),
        (rf"([^{_LETTER}])'([^{_LETTER}])", r"\1 ' \2"),
        (rf"([^{_ALPHANUMERIC}])'([{_LETTER}])", r"\1 ' \2"),
        (rf"([{_LETTER}])'([^{_LETTER}])", r"\1 ' \2"),
        (rf"([{_LETTER}])'([{_LETTER}])", r"\1 '\2"),
        (r"([0-9])'s", r"\1 's"),
    )
]
# WordNet's rules for finding a word's base form, each as a suffix and its replacement. The first that fits is used.
_NOUN_RULES = [("s", ""), ("ses", "s"), ("xes", "x"), ("zes", "z"), ("ches", "ch"), ("shes", "sh"), ("men", "man")]
_VERB_RULES = [("ies", "y"), ("es", "e"), ("es", ""), ("ed", "e"), ("ed", ""), ("ing", "e"), ("ing", "")]
_ADJECTIVE_RULES = [("er", ""), ("est", ""), ("er", "e"), ("est", "e")]
_SUFFIX_RULES = _NOUN_RULES + _VERB_RULES + _ADJECTIVE_RULES
_MAX_CACHED_WORDS = 100_000


class LexiconEntry(NamedTuple):
    """What METEOR needs to know about one word."""

    stem: str
    is_function: bool
    """Whether it is a function word, such as "the", and not a content word."""
    synsets: tuple[int, ...]
    """The sorted ids of the WordNet synsets of the word and of its base forms."""


class _WordLists(NamedTuple):
    """The lines of the four English word lists in the jar."""

    function_words: list[str]
    nonbreaking_prefixes: list[str]
    synsets: list[str]
    """Pairs of lines: a word, and then the ids of its synsets."""
    irregular_forms: list[str]
    """Pairs of lines: a base form, and then its irregular inflections."""


class English:
    """METEOR's normalizer and lexicon for English. `english()` returns a shared instance."""

    def __init__(self) -> None:
        with needs_extra("meteor"):
            from snowballstemmer.english_stemmer import EnglishStemmer

        word_lists = _read_word_lists()
        self._function_words = set(word_lists.function_words)
        self._synsets = dict(zip(word_lists.synsets[::2], word_lists.synsets[1::2], strict=True))
        self._irregular_bases = _parse_irregular_forms(word_lists.irregular_forms)
        self._prefix_needs_number = _parse_nonbreaking_prefixes(word_lists.nonbreaking_prefixes)
        self._stemmer_class = EnglishStemmer
        self.look_up = lru_cache(_MAX_CACHED_WORDS)(self._look_up)

    def normalize_and_split(self, text: str) -> list[str]:
        """Splits a text into lower-case words with METEOR's own normalizer, which it applies after tokenization."""
        if _ALREADY_NORMALIZED.fullmatch(text):
            return text.split()

        text = f" {text} "
        for pattern, replacement in _NORMALIZATION_RULES:
            text = pattern.sub(replacement, text)

        # `str.split` would also split at a no-break space, which counts as a word until the last step.
        words = re.findall(f"[^{_SPACE}]+", text)
        next_words = [*words[1:], ""]
        normalized = " ".join(map(self._normalize_final_period, words, next_words))
        return normalized.lower().split()

    def _normalize_final_period(self, word: str, next_word: str) -> str:
        """Splits off a word's final period if it ends a sentence, and removes the periods of an acronym."""
        if not word.endswith("."):
            return word
        body = word[:-1]
        if not body.strip("."):
            return word

        is_acronym = "." in body and _ANY_LETTER.search(body)
        if is_acronym:
            return word.replace(".", "")

        next_character = next_word[:1]
        if "a" <= next_character <= "z":  # The sentence goes on.
            return word
        if body in self._prefix_needs_number:
            is_before_number = "0" <= next_character <= "9"
            if is_before_number or not self._prefix_needs_number[body]:
                return word
        return f"{body} ."

    def _look_up(self, word: str) -> LexiconEntry:
        base_forms = self._irregular_bases.get(word) or [self._regular_base_form(word)]
        synsets: set[int] = set()
        for form in [word, *base_forms]:
            synsets.update(int(synset) for synset in self._synsets.get(form, "").split())

        # A stemmer holds the word that it is working on, so threads cannot share a stemmer.
        stem = self._stemmer_class().stemWord(word)
        return LexiconEntry(stem, is_function=word in self._function_words, synsets=tuple(sorted(synsets)))

    def _regular_base_form(self, word: str) -> str:
        """Returns the first base form from the suffix rules that WordNet knows, or else the word itself."""
        if word.endswith("ss") or len(word) <= 2:
            return word
        for suffix, replacement in _SUFFIX_RULES:
            if word.endswith(suffix):
                base_form = word.removesuffix(suffix) + replacement
                if base_form in self._synsets:
                    return base_form
        return word


@cache
def english() -> English:
    """Returns the shared `English`, which is loaded on first use."""
    return English()


def _read_word_lists() -> _WordLists:
    path = pycocoevalcap_folder("meteor") / "meteor-1.5.jar"
    try:
        with zipfile.ZipFile(path) as jar:
            return _WordLists(
                function_words=_read_lines(jar, "function/english.words"),
                nonbreaking_prefixes=_read_lines(jar, "nonbreaking/english.prefixes"),
                synsets=_read_lines(jar, "synonym/english.synsets"),
                irregular_forms=_read_lines(jar, "synonym/english.exceptions"),
            )
    except (OSError, KeyError, zipfile.BadZipFile) as error:
        raise RewardError(
            f"Cannot read METEOR's word lists in {path} ({error}). Install pycocoevalcap again."
        ) from error


def _read_lines(jar: zipfile.ZipFile, name: str) -> list[str]:
    return jar.read(name).decode().splitlines()


def _parse_irregular_forms(lines: Sequence[str]) -> dict[str, list[str]]:
    """Returns the base forms of each irregular inflection, such as "goose" for "geese"."""
    base_forms: dict[str, list[str]] = {}
    for base_form, inflections in zip(lines[::2], lines[1::2], strict=True):
        for inflection in inflections.split():
            base_forms.setdefault(inflection, []).append(base_form)
    return base_forms


def _parse_nonbreaking_prefixes(lines: Sequence[str]) -> dict[str, bool]:
    """Returns the abbreviations whose period does not end a sentence, such as "Mr".

    The value says whether that holds only before a number, as for "No".
    """
    needs_number = {}
    for line in lines:
        if line.strip() and not line.startswith("#"):
            prefix, *flags = line.split()
            needs_number[prefix] = bool(flags)
    return needs_number
