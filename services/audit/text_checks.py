"""Finds the problems that show in a caption's text alone. Only the lists of words are particular to English."""

import re
from collections import Counter
from collections.abc import Sequence

import regex

from capcritic.common.readers.prose import is_tag_list
from capcritic.common.sentences import Sentence, all_words, repeated_word_positions, split_sentences
from capcritic.reward_server.rewards.english import detect_foreign_language, detect_other_language
from capcritic.services.audit.entries import Entry, Problem

_REFUSAL = re.compile(
    r"\W*(?:(?:i'm|i am) (?:\w+ )?(?:sorry|afraid)\b|sorry, (?:but )?i\b|i apologi[sz]e|as an? (?:ai|language model)\b"
    r"|(?:unfortunately, )?i(?: can't| cannot| can not| won't| will not|(?:'m| am) (?:unable|not able) to) "
    r"(?:help|assist|provide|describe|identify|process|view|see (?:the|any|an) (?:image|photo|picture)|analy[sz]e"
    r"|generate|comply|fulfill?|create|caption|access|open)\b|i (?:don't|do not) see (?:an|any) (?:image|photo|picture)"
    r"|no (?:image|photo|picture) (?:was|has been|is) (?:provided|attached)|quality issues are too severe)",
    re.IGNORECASE,
)
# What tools write where they have no caption.
_PLACEHOLDERS = frozenset(["n a", "na", "nan", "none", "null", "undefined", "no caption", "todo"])

# People repeat a phrase now and then, as in "a man in a blue shirt and a boy in a blue shirt".
_MIN_LOOPING_WORDS = 6
_MIN_LOOPING_FRACTION = 0.25

_ENDS_A_SENTENCE = regex.compile(r"[\p{Sentence_Terminal}\p{Extended_Pictographic}][^\p{L}\p{N}]*$")
_BREAKS_OFF = re.compile(r"(?:\u2026|\w ?\.\.\.|[,:(])\s*$")
_NEVER_LAST = frozenset("a an the and or but while whilst of with into onto from as their its is are".split())
# A word seldom ends a caption if the data has it this often, and less than this share of its uses end a sentence.
_MIN_USES_OF_A_WORD = 4
_SELDOM_LAST_FRACTION = 0.08
_MAX_CAPTIONS_SAMPLED = 20_000
_ENDING_CHARACTERS = 20
# If this share of a data set's captions end in a full stop, one without it is suspect.
_MOSTLY_PUNCTUATED = 0.8
# If this share do, one without it was cut off.
_ALWAYS_PUNCTUATED = 0.97
_MIN_SENTENCES_OF_A_DESCRIPTION = 3


class TextChecks:
    """Checks each caption against the habits of its data set: its language, and how its sentences end."""

    def __init__(self, all_captions: Sequence[str]) -> None:
        written = [caption for caption in all_captions if caption.strip()]
        punctuated = [caption for caption in written if _ENDS_A_SENTENCE.search(caption[-_ENDING_CHARACTERS:])]
        self.language = (detect_foreign_language(written) if written else None) or "en"
        self._punctuated_fraction = len(punctuated) / max(len(written), 1)
        self._seldom_last_words = _find_seldom_last_words(punctuated)

    def problems_of(self, caption: str) -> list[Problem]:
        """Returns the problems that a caption has by itself."""
        sentences = split_sentences(caption)
        words = all_words(sentences)
        if not words or " ".join(words) in _PLACEHOLDERS:
            return [Problem.EMPTY]

        has_problem = {
            Problem.REFUSAL: bool(_REFUSAL.match(caption.replace("\u2019", "'"))),
            Problem.LOOPING: _is_looping(sentences, len(words)),
            Problem.CUT_OFF: self._is_cut_off(caption, sentences),
            Problem.OTHER_LANGUAGE: detect_other_language(caption, self.language) is not None,
        }
        return [problem for problem, is_present in has_problem.items() if is_present]

    def _is_cut_off(self, caption: str, sentences: Sequence[Sentence]) -> bool:
        ending = caption.rstrip()[-_ENDING_CHARACTERS:]
        if _BREAKS_OFF.search(ending):
            return not is_tag_list(caption)
        if _ENDS_A_SENTENCE.search(ending):
            return False
        if self._punctuated_fraction >= _ALWAYS_PUNCTUATED:
            return True

        is_mostly_punctuated = self._punctuated_fraction >= _MOSTLY_PUNCTUATED
        if is_mostly_punctuated and len(sentences) >= _MIN_SENTENCES_OF_A_DESCRIPTION:
            return True

        last_word = sentences[-1].words[-1]
        if self.language == "en" and last_word in _NEVER_LAST:
            return True
        # "A dog plays" may be whole, so such an ending counts only where a full stop is to be expected.
        return is_mostly_punctuated and last_word in self._seldom_last_words


def mark_duplicates(entries: Sequence[Entry]) -> None:
    """Marks each caption that has the same words as an earlier one with no problem, so that one good copy is left."""
    sound_texts: set[str] = set()
    for entry in entries:
        text = " ".join(all_words(split_sentences(entry.caption)))
        if text in sound_texts:
            entry.problems.append(Problem.DUPLICATE)
        elif not entry.problems:
            sound_texts.add(text)


def _find_seldom_last_words(whole_captions: Sequence[str]) -> set[str]:
    uses: Counter[str] = Counter()
    uses_as_last: Counter[str] = Counter()
    stride = len(whole_captions) // _MAX_CAPTIONS_SAMPLED + 1
    for caption in whole_captions[::stride]:
        for sentence in split_sentences(caption):
            uses.update(sentence.words)
            uses_as_last[sentence.words[-1]] += 1

    common_words = [word for word, count in uses.items() if count >= _MIN_USES_OF_A_WORD]
    return {word for word in common_words if uses_as_last[word] < _SELDOM_LAST_FRACTION * uses[word]}


def _is_looping(sentences: Sequence[Sentence], word_count: int) -> bool:
    repeated_count = len(repeated_word_positions(sentences))
    return repeated_count >= max(_MIN_LOOPING_WORDS, _MIN_LOOPING_FRACTION * word_count)
