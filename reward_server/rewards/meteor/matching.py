"""Every way in which words of a caption may stand for words of a reference."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from capcritic.common.compiler import helper
from capcritic.reward_server.rewards.meteor.language import english
from capcritic.reward_server.rewards.meteor.paraphrases import LONGEST_PHRASE, Paraphrases

EXACT, STEM, SYNONYM, PARAPHRASE = range(4)
# The columns of a match: where it is in the caption and in the reference, its kind, and the next match at its place.
OURS, OUR_LENGTH, THEIRS, THEIR_LENGTH, KIND, NEXT = range(6)
Numbers = NDArray[np.int32]


class Texts(NamedTuple):
    """Sentence `i` is `words[starts[i]:starts[i + 1]]`, which are numbers in a vocabulary of these texts alone."""

    words: Numbers
    starts: Numbers
    phrases: Numbers
    """As `Paraphrases.phrases_in` gives them."""
    stems: Numbers
    is_function: Numbers
    sense_starts: Numbers
    senses: Numbers

    @classmethod
    def of(cls, sentences: Sequence[Sequence[str]], table: Paraphrases, also_function: str) -> Self:
        numbers = {word: number for number, word in enumerate(dict.fromkeys(chain.from_iterable(sentences)))}
        known, stems = [*map(english().word, numbers)], dict[str, int]()
        columns = (
            map(numbers.__getitem__, chain.from_iterable(sentences)),
            np.cumsum([0, *map(len, sentences)]),
            (stems.setdefault(each.stem, len(stems)) for each in known),
            (each.is_function or word == also_function for word, each in zip(numbers, known, strict=True)),
            np.cumsum([0, *(len(each.senses) for each in known)]),
            chain.from_iterable(each.senses for each in known),
        )
        words, starts, *of_words = (np.fromiter(each, np.int32) for each in columns)
        return cls(words, starts, table.phrases_in(sentences), *of_words)


class Matches(NamedTuple):
    rows: Numbers
    first: Numbers
    """For each word of the reference, the first match that starts there, or -1. They keep the order of finding."""
    last: Numbers
    ours_covered: Numbers
    theirs_covered: Numbers
    """How many matches each word is in."""
    slots: Numbers
    """A hash table of one sentence's phrases."""

    @classmethod
    def with_room(cls, matches: int, words: int) -> Self:
        by_word = (np.empty(words, np.int32) for _ in range(4))
        slots = np.empty(1 << (4 * LONGEST_PHRASE * words).bit_length(), np.int32)
        return cls(np.empty((matches, NEXT + 1), np.int32), *by_word, slots)  # type: ignore[call-arg]


@helper
def find_matches(texts: Texts, table: Paraphrases, caption: int, reference: int, found: Matches) -> int:
    """Gives how many there are. If that is more than there is room for, they are not all written."""
    words, starts = texts[0], texts[1]
    _, first, _, ours_covered, theirs_covered, _ = found
    ours, theirs = words[starts[caption] : starts[caption + 1]], words[starts[reference] : starts[reference + 1]]
    are_equal = len(ours) == len(theirs)
    for at in range(len(ours)):
        ours_covered[at] = 0
        are_equal = are_equal and ours[at] == theirs[at]
    for place in range(len(theirs)):
        first[place], theirs_covered[place] = -1, 0

    count = 0
    for kind in range(STEM if are_equal else PARAPHRASE):
        for place in range(len(theirs)):
            for at in range(len(ours)):
                if _is_a_match(texts, ours[at], theirs[place], kind):
                    count = _add(found, count, at, 1, place, 1, kind)
    if not are_equal:
        count = _add_paraphrases(texts, table, reference, caption, False, found, count)
        count = _add_paraphrases(texts, table, caption, reference, True, found, count)
    return count


@helper
def _is_a_match(texts: Texts, word: int, other: int, kind: int) -> bool:
    _, _, _, stems, _, sense_starts, senses = texts
    if kind == EXACT or word == other:
        return kind == EXACT and word == other
    if kind == STEM:
        return bool(stems[word] == stems[other])
    left, right = sense_starts[word], sense_starts[other]
    while left < sense_starts[word + 1] and right < sense_starts[other + 1]:
        if senses[left] == senses[right]:
            return True
        if senses[left] < senses[right]:
            left += 1
        else:
            right += 1
    return False


@helper
def _add_paraphrases(
    texts: Texts, table: Paraphrases, source: int, target: int, is_ours: bool, found: Matches, count: int
) -> int:
    """For each phrase of sentence `source`, its paraphrases that are in sentence `target`."""
    starts, phrases, slots = texts[1], texts[2], found[5]
    _, partner_starts, partners = table
    own, others = phrases[starts[source] : starts[source + 1]], phrases[starts[target] : starts[target + 1]]
    mask = _fill(slots, others)
    for start in range(len(own)):
        for length in range(1, LONGEST_PHRASE + 1):
            phrase = own[start, length - 1]
            if phrase < 0:
                continue
            for partner in partners[partner_starts[phrase] : partner_starts[phrase + 1]]:
                slot = partner & mask
                while slots[slot] >= 0:
                    other, other_length = slots[slot] // LONGEST_PHRASE, slots[slot] % LONGEST_PHRASE + 1
                    if others[other, other_length - 1] == partner:
                        if is_ours:
                            count = _add(found, count, start, length, other, other_length, PARAPHRASE)
                        else:
                            count = _add(found, count, other, other_length, start, length, PARAPHRASE)
                    slot = (slot + 1) & mask
    return count


@helper
def _fill(slots: Numbers, phrases: Numbers) -> int:
    """With the flat places of a sentence's phrases, in order. Gives the mask of the slots that it uses."""
    mask = 1
    while mask < 2 * phrases.size:
        mask = 2 * mask + 1
    for slot in range(mask + 1):
        slots[slot] = -1
    for entry in range(phrases.size):
        phrase = phrases[entry // LONGEST_PHRASE, entry % LONGEST_PHRASE]
        if phrase >= 0:
            slot = phrase & mask
            while slots[slot] >= 0:
                slot = (slot + 1) & mask
            slots[slot] = entry
    return mask


@helper
def _add(found: Matches, count: int, at: int, our_length: int, place: int, their_length: int, kind: int) -> int:
    rows, first, last, ours_covered, theirs_covered, _ = found
    if count < len(rows):
        row = rows[count]
        row[OURS], row[OUR_LENGTH], row[THEIRS], row[THEIR_LENGTH] = at, our_length, place, their_length
        row[KIND], row[NEXT] = kind, -1
        if first[place] < 0:
            first[place] = count
        else:
            rows[last[place], NEXT] = count
        last[place] = count
        for word in range(at, at + our_length):
            ours_covered[word] += 1
        for word in range(place, place + their_length):
            theirs_covered[word] += 1
    return count + 1
