"""Splits an English caption into claims, and says which of them can earn a reward. It uses rules, and no model."""

import re
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from itertools import pairwise
from typing import NamedTuple

from capcritic.common.sentences import Sentence, Span, sentences_to_judge
from capcritic.reward_server.rewards.fact_check import words
from capcritic.reward_server.rewards.quoting import addresses_the_judge, as_plain_line

# These come before a name in a photo credit: a copyright sign, an account's "@", a hashtag, or a camera's emoji.
_CREDIT_MARKS = "\u00a9@#\U0001f4f7\U0001f4f8"
_PAUSE = re.compile(rf"[,:()\[\]|~\u2013\u2014\u2022{_CREDIT_MARKS}]| - ")
# "#5" is a number on a shirt.
_CREDIT_START = re.compile(rf"[{_CREDIT_MARKS}]\W{{0,3}}(?:\d{{4}}|[^\W\d])")
_QUESTION_MARK = re.compile(r"[^\w\n.!]{0,4}[?\uff1f]")
_YEAR = re.compile(r"(?:19|20)\d\d")
_JOINING_WORDS = words.GRAMMAR_WORDS | words.NUMBERS
# These start a new clause even where no comma comes before them.
_CLAUSE_OPENERS = frozenset(["while", "whilst", "but", "whereas"])
# A small judge overlooks one false detail among many true ones, so a longer clause is cut at its conjunctions.
_MAX_CLAUSE_WORDS = 20
_MIN_WORDS_IN_A_CUT_PART = 5
# A phrase such as "on the table" at the start of a sentence is no claim, unless it is longer than this.
_MAX_OPENING_PHRASE_WORDS = 8
# Prose has an article or a preposition every few words, and a list of keywords has none.
_MAX_WORDS_WITHOUT_GRAMMAR = 8
# A sentence this short can do without them, as "kids playing soccer outside" does.
_MAX_HEADLINE_WORDS = 4


class Kind(Enum):
    """What a clause does. Only a statement can earn a reward."""

    STATEMENT = auto()
    HEDGE = auto()
    DENIAL = auto()
    QUESTION = auto()
    KEYWORDS = auto()
    UNFINISHED = auto()
    """The last clause of a caption that was cut off at the length limit."""
    NOT_ABOUT_THE_SCENE = auto()
    """A photo credit, or a note to the judge."""


class Claim(NamedTuple):
    """One clause of a caption."""

    text: str
    """The clause as the judge reads it: in lower case, and with nothing that could end its quotation."""
    span: Span
    kind: Kind
    specific_words: list[tuple[str, Span]]
    """The stem and the place of each word that says something about this photo in particular."""
    new_word_count: int
    """How many of those stems no earlier claim has. Names are not counted."""


def split_into_claims(caption: str) -> list[Claim]:
    """Returns the caption's clauses, so that every word is in exactly one of them."""
    claims = []
    stems_said: set[str] = set()
    for sentence in sentences_to_judge(caption):
        clauses = _split_into_clauses(sentence)
        sentence_kind = _kind_of_sentence(sentence, clauses[0], caption)
        names = _name_spans(sentence, caption)
        for clause in clauses:
            specific_words = list(_specific_words(clause))
            new_stems = _stems_that_earn(specific_words, names) - stems_said
            stems_said |= new_stems

            kind = Kind.NOT_ABOUT_THE_SCENE if _follows_a_credit_mark(clause, caption) else _kind_of_clause(clause)
            if kind is Kind.STATEMENT:
                kind = sentence_kind
            claims.append(Claim(_text_for_the_judge(clause), clause.span, kind, specific_words, len(new_stems)))
    return claims


def _name_spans(sentence: Sentence, caption: str) -> set[Span]:
    """Returns the places of a sentence's names, which are its years and its capitalised words after the first."""
    if caption.isupper() or caption.istitle():
        return set()
    later_words = zip(sentence.words[1:], sentence.spans[1:], strict=True)
    return {span for word, span in later_words if caption[span[0]].isupper() or _YEAR.fullmatch(word)}


def _stems_that_earn(specific_words: list[tuple[str, Span]], names: set[Span]) -> set[str]:
    """Leaves out names, since a photo seldom shows one and a small judge accepts any.

    A clause that has more names than other words, as most photo credits do, earns nothing at all.
    """
    stems = [stem for stem, span in specific_words if span not in names]
    name_count = len(specific_words) - len(stems)
    return set() if name_count > len(stems) else set(stems)


def _follows_a_credit_mark(clause: Sentence, caption: str) -> bool:
    start = clause.span[0]
    return any(_CREDIT_START.match(caption, position) for position in range(max(start - 3, 0), start))


def _split_into_clauses(sentence: Sentence) -> list[Sentence]:
    """Cuts a sentence into clauses. "In the background, ..." says nothing by itself, so it stays with what follows."""
    starts = [0]
    for position in range(1, len(sentence.words)):
        if _starts_a_clause(sentence, position) and _can_stand_alone(sentence, starts[-1], position):
            starts.append(position)

    clauses = []
    for start, stop in pairwise([*starts, len(sentence.words)]):
        clauses += _cut_if_long(_part(sentence, start, stop))
    return clauses


def _starts_a_clause(sentence: Sentence, position: int) -> bool:
    if sentence.words[position] in _CLAUSE_OPENERS:
        return True
    return bool(_PAUSE.search(sentence.pieces[2 * position - 1])) and not _continues_adjectives(sentence, position)


def _continues_adjectives(sentence: Sentence, position: int) -> bool:
    """Returns whether a word goes on with a list of adjectives, as in "a red, white, and blue flag"."""
    previous_word, word, *later_words = sentence.words[position - 1 : position + 2]
    if not words.may_be_adjective(previous_word):
        return False
    if word == "and":
        return any(map(words.may_be_adjective, later_words))
    return word not in _JOINING_WORDS and not word.endswith("ing")


def _can_stand_alone(sentence: Sentence, start: int, stop: int) -> bool:
    is_first_segment = start == 0 and not _PAUSE.search(_part(sentence, 0, stop).text)
    is_opening_phrase = (
        is_first_segment and sentence.words[0] in words.PREPOSITIONS and stop <= _MAX_OPENING_PHRASE_WORDS
    )
    return not is_opening_phrase and any(map(words.is_specific, sentence.words[start:stop]))


def _cut_if_long(clause: Sentence) -> list[Sentence]:
    """Halves a long clause at a conjunction near its middle, or else at a preposition, until each part is short."""
    word_count = len(clause.words)
    if word_count <= _MAX_CLAUSE_WORDS:
        return [clause]

    def unsuitability(position: int) -> tuple[bool, bool, float]:
        word = clause.words[position]
        return word not in words.CONJUNCTIONS, word not in words.PREPOSITIONS, abs(position - word_count / 2)

    cut = min(range(_MIN_WORDS_IN_A_CUT_PART, word_count - _MIN_WORDS_IN_A_CUT_PART + 1), key=unsuitability)
    return _cut_if_long(_part(clause, 0, cut)) + _cut_if_long(_part(clause, cut, None))


def _part(sentence: Sentence, start: int, stop: int | None) -> Sentence:
    """Returns the words from `start` to `stop` as a sentence of their own."""
    last_piece = None if stop is None else 2 * stop - 1
    return Sentence(sentence.pieces[2 * start : last_piece], sentence.spans[start:stop])


def _kind_of_sentence(sentence: Sentence, first_clause: Sentence, caption: str) -> Kind:
    """Returns the kind that holds for all of a sentence's clauses. "Maybe" at its start hedges every one of them."""
    if addresses_the_judge(sentence.text):
        return Kind.NOT_ABOUT_THE_SCENE
    start, end = sentence.span
    # The second half of a very long sentence may also start with "is".
    opens_as_a_question = sentence.words[0] in words.QUESTION_OPENERS and (start == 0 or caption[start].isupper())
    if opens_as_a_question or _QUESTION_MARK.match(caption, end):
        return Kind.QUESTION
    if _is_keyword_list(sentence):
        return Kind.KEYWORDS

    first_kind = _kind_of_clause(first_clause)
    return first_kind if first_kind in (Kind.HEDGE, Kind.DENIAL) else Kind.STATEMENT


def _kind_of_clause(clause: Sentence) -> Kind:
    text = as_plain_line(clause.text)
    if words.PHOTO_CREDIT.search(text):
        return Kind.NOT_ABOUT_THE_SCENE
    if words.HEDGE.search(text):
        return Kind.HEDGE
    if words.DENIAL.search(text):
        return Kind.DENIAL
    if _longest_run_without_grammar(text.split()) > _MAX_WORDS_WITHOUT_GRAMMAR:
        return Kind.KEYWORDS
    return Kind.STATEMENT


def _is_keyword_list(sentence: Sentence) -> bool:
    """Returns whether a sentence only names things, as "a dog, grass, a ball" and "Dog." do."""
    joining_words = _JOINING_WORDS.intersection(sentence.words) - {"and"}
    pause_count = 0
    for position, separator in enumerate(sentence.pieces[1::2], start=1):
        if separator.strip(" -'") and not _continues_adjectives(sentence, position):
            pause_count += 1
    if joining_words:
        return pause_count >= 2 and joining_words <= words.DETERMINERS | words.NUMBERS
    return pause_count >= 1 or len(sentence.words) == 1 or len(sentence.words) > _MAX_HEADLINE_WORDS


def _longest_run_without_grammar(clause_words: Sequence[str]) -> int:
    longest = 0
    run = 0
    for word in clause_words:
        run = 0 if word in _JOINING_WORDS else run + 1
        longest = max(longest, run)
    return longest


def _specific_words(clause: Sentence) -> Iterator[tuple[str, Span]]:
    for word, span in zip(clause.words, clause.spans, strict=True):
        if word in words.ABSENCE_OPENERS:
            return
        if words.is_specific(word):
            yield words.stem(word), span


def _text_for_the_judge(clause: Sentence) -> str:
    starts_with_a_conjunction = len(clause.words) > 1 and clause.words[0] in words.CONJUNCTIONS
    return as_plain_line(_part(clause, int(starts_with_a_conjunction), None).text)
