"""What METEOR knows of English words. The lists are read from pycocoevalcap's jar, as from any zip file."""

import re
import zipfile
from functools import cache, lru_cache
from typing import NamedTuple

from capcritic.common.errors import RewardError, needs_extra
from capcritic.reward_server.rewards.english import coco_folder

_LETTER = "A-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u017e\u0400-\u0527\ua640-\ua66e\ua67e-\ua697\u1d00-\u1d7f"
_WORDY = f"0-9{_LETTER}"
_SPACE = r" \t\n\x0b\f\r"
_has_a_letter, _is_plain = re.compile(f"[{_LETTER}]").search, re.compile("[a-z0-9 ]*").fullmatch
# In order. A match uses up the characters beside its mark, so in "a-b-c" only the first hyphen goes, as in the jar.
_SPLITS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (rf"([^{_WORDY}{_SPACE}.'`,\-\u2018\u2019])", r" \1 "),
        (r"(\.\.+)", r" \1 "),
        (r"([^0-9]),([^0-9])", r"\1 , \2"),
        (r"([0-9]),([^0-9])", r"\1 , \2"),
        (r"([^0-9]),([0-9])", r"\1 , \2"),
        ("[`\u2018\u2019]", "'"),
        ("[\u201c\u201d]|''", ' " '),
        ("\u2013", "-"),
        ("--", "-"),
        (rf"([{_WORDY}.])-([{_WORDY}])", r"\1 \2"),
        (rf"([^{_LETTER}])'([^{_LETTER}])", r"\1 ' \2"),
        (rf"([^{_WORDY}])'([{_LETTER}])", r"\1 ' \2"),
        (rf"([{_LETTER}])'([^{_LETTER}])", r"\1 ' \2"),
        (rf"([{_LETTER}])'([{_LETTER}])", r"\1 '\2"),
        (r"([0-9])'s", r"\1 's"),
    )
]
# WordNet's rules for the base of a noun, a verb and an adjective.
_RULES = "s: ses:s xes:x zes:z ches:ch shes:sh men:man ies:y es:e es: ed:e ed: ing:e ing: er: est: er:e est:e"
_ENDINGS = [rule.split(":") for rule in _RULES.split()]
_WORDS_REMEMBERED = 100_000


class Word(NamedTuple):
    stem: str
    is_function: bool
    senses: tuple[int, ...]
    """WordNet's, of the word and of its base, in order."""


class English:
    def __init__(self) -> None:
        with needs_extra("meteor"):
            from snowballstemmer.english_stemmer import EnglishStemmer
        path = coco_folder("meteor") / "meteor-1.5.jar"
        names = ("function/english.words", "nonbreaking/english.prefixes", "synonym/english.synsets")
        try:
            with zipfile.ZipFile(path) as jar:
                function, prefixes, senses, forms = (
                    jar.read(name).decode().splitlines() for name in (*names, "synonym/english.exceptions")
                )
        except (OSError, KeyError, zipfile.BadZipFile) as error:
            raise RewardError(
                f"Cannot read METEOR's word lists in {path} ({error}). Install pycocoevalcap again."
            ) from error
        self._function_words, self._senses = set(function), dict(zip(senses[::2], senses[1::2], strict=True))
        self._bases: dict[str, list[str]] = {}
        for base, inflected in zip(forms[::2], forms[1::2], strict=True):
            for form in inflected.split():
                self._bases.setdefault(form, []).append(base)
        listed = [line.split() for line in prefixes if line.strip() and not line.startswith("#")]
        self._only_before_a_number = {words[0]: len(words) > 1 for words in listed}
        self._stemmer = EnglishStemmer
        self.word = lru_cache(_WORDS_REMEMBERED)(self._word)

    def words_of(self, text: str) -> list[str]:
        """METEOR splits tokenized text once more, in its own way."""
        if _is_plain(text):
            return text.split()
        text = f" {text} "
        for pattern, replacement in _SPLITS:
            text = pattern.sub(replacement, text)
        words = re.findall(f"[^{_SPACE}]+", text)  # Until the end, a no-break space is a word.
        return " ".join(map(self._with_its_stop, words, [*words[1:], ""])).lower().split()

    def _with_its_stop(self, word: str, following: str) -> str:
        if not (word.endswith(".") and (body := word[:-1]).strip(".")):
            return word
        if "." in body and _has_a_letter(body):
            return word.replace(".", "")
        needs_a_number = self._only_before_a_number.get(body)
        goes_on = "a" <= following[:1] <= "z" or (needs_a_number and "0" <= following[:1] <= "9")
        return word if needs_a_number is False or goes_on else f"{body} ."

    def _word(self, word: str) -> Word:
        spellings = [word, *(self._bases.get(word) or [self._base_by_rule(word)])]
        senses = {int(sense) for each in spellings for sense in self._senses.get(each, "").split()}
        stem = self._stemmer().stemWord(word)  # A stemmer keeps its word in itself, so threads cannot share one.
        return Word(stem, word in self._function_words, tuple(sorted(senses)))

    def _base_by_rule(self, word: str) -> str:
        if word.endswith("ss") or len(word) <= 2:
            return word
        bases = (word.removesuffix(old) + new for old, new in _ENDINGS if word.endswith(old))
        return next((base for base in bases if base in self._senses), word)


english = cache(English)
