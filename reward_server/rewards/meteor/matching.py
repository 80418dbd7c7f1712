"""Finds every possible METEOR match between a caption and a reference: exact, stem, synonym and paraphrase.

A kernel receives a named tuple as a plain tuple, so the compiled functions here unpack their arguments by position.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from capcritic.common.compiler import kernel_helper
from capcritic.reward_server.rewards.meteor.language import english
from capcritic.reward_server.rewards.meteor.paraphrases import MAX_PHRASE_WORDS, Paraphrases

# The kinds of match, in the order in which they are searched for.
EXACT = 0
STEM = 1
SYNONYM = 2
PARAPHRASE = 3

# The columns of a match. Starts and lengths are in words.
CAPTION_START = 0
CAPTION_LENGTH = 1
REFERENCE_START = 2
REFERENCE_LENGTH = 3
KIND = 4
NEXT_MATCH = 5  # The next match with the same start in the reference, or -1.
_MATCH_COLUMNS = 6

Ints = NDArray[np.int32]


class Texts(NamedTuple):
    """Sentences as flat arrays of word ids. The ids refer to a vocabulary of these sentences alone."""

    words: Ints
    starts: Ints
    """The offsets of the sentences: sentence `i` is `words[starts[i]:starts[i + 1]]`."""
    phrases: Ints
    """The id of the phrase of each length that starts at each of `words`, from `Paraphrases.find_phrases`."""
    stems: Ints
    """The id of each word id's stem."""
    is_function: Ints
    """A flag for each word id, which is 1 for a function word and 0 for a content word."""
    synset_starts: Ints
    synsets: Ints
    """The sorted WordNet synsets of each word id `i`, at `synsets[synset_starts[i]:synset_starts[i + 1]]`."""

    @classmethod
    def from_sentences(cls, sentences: Sequence[Sequence[str]], table: Paraphrases, extra_function_word: str) -> Self:
        """Builds the arrays from sentences that are split into words. `extra_function_word` is for the end token."""
        all_words = list(chain.from_iterable(sentences))
        word_ids = {word: word_id for word_id, word in enumerate(dict.fromkeys(all_words))}

        look_up = english().look_up
        stem_ids: dict[str, int] = {}
        stems = []
        is_function = []
        synsets: list[int] = []
        synset_starts = [0]
        for word in word_ids:
            entry = look_up(word)
            stems.append(stem_ids.setdefault(entry.stem, len(stem_ids)))
            is_function.append(entry.is_function or word == extra_function_word)
            synsets += entry.synsets
            synset_starts.append(len(synsets))

        return cls(
            words=np.fromiter(map(word_ids.__getitem__, all_words), np.int32),
            starts=np.cumsum([0, *map(len, sentences)]).astype(np.int32),
            phrases=table.find_phrases(sentences),
            stems=np.array(stems, np.int32),
            is_function=np.array(is_function, np.int32),
            synset_starts=np.array(synset_starts, np.int32),
            synsets=np.array(synsets, np.int32),
        )


class Matches(NamedTuple):
    """The buffers that `find_matches` fills for one caption and one reference."""

    rows: Ints
    """The matches, as [match, column]."""
    first_match: Ints
    """The first match that starts at each word of the reference, or -1. `NEXT_MATCH` links the rest, in order."""
    last_match: Ints
    """The last match that starts at each word of the reference."""
    caption_match_counts: Ints
    """The number of matches that each word of the caption is in."""
    reference_match_counts: Ints
    """The number of matches that each word of the reference is in."""
    phrase_slots: Ints
    """A hash table of one sentence's phrases."""

    @classmethod
    def allocate(cls, max_matches: int, max_words: int) -> Self:
        slot_count = 1 << (4 * MAX_PHRASE_WORDS * max_words).bit_length()
        return cls(
            rows=np.empty((max_matches, _MATCH_COLUMNS), np.int32),
            first_match=np.empty(max_words, np.int32),
            last_match=np.empty(max_words, np.int32),
            caption_match_counts=np.empty(max_words, np.int32),
            reference_match_counts=np.empty(max_words, np.int32),
            phrase_slots=np.empty(slot_count, np.int32),
        )


@kernel_helper
def find_matches(texts: Texts, table: Paraphrases, caption: int, reference: int, matches: Matches) -> int:
    """Fills `matches` for two sentences of `texts`, and returns the number of matches.

    Matches that do not fit in the buffer are counted but not stored.
    """
    words, starts, _, _, _, _, _ = texts
    _, first_match, _, caption_match_counts, reference_match_counts, _ = matches
    caption_words = words[starts[caption] : starts[caption + 1]]
    reference_words = words[starts[reference] : starts[reference + 1]]

    for position in range(len(caption_words)):
        caption_match_counts[position] = 0
    for position in range(len(reference_words)):
        reference_match_counts[position] = 0
        first_match[position] = -1

    # Identical sentences get only exact matches.
    are_identical = _are_identical(caption_words, reference_words)
    last_word_kind = EXACT if are_identical else SYNONYM

    count = 0
    for kind in range(last_word_kind + 1):
        for reference_position in range(len(reference_words)):
            for caption_position in range(len(caption_words)):
                if _words_match(texts, caption_words[caption_position], reference_words[reference_position], kind):
                    count = _add_match(matches, count, (caption_position, 1), (reference_position, 1), kind)

    if not are_identical:
        count = _add_paraphrases(texts, table, matches, count, reference, caption, source_is_caption=False)
        count = _add_paraphrases(texts, table, matches, count, caption, reference, source_is_caption=True)
    return count


@kernel_helper
def _are_identical(caption_words: Ints, reference_words: Ints) -> bool:
    if len(caption_words) != len(reference_words):
        return False
    for position in range(len(caption_words)):  # noqa: SIM110 (numba cannot compile a generator expression)
        if caption_words[position] != reference_words[position]:
            return False
    return True


@kernel_helper
def _words_match(texts: Texts, word: int, other_word: int, kind: int) -> bool:
    """Returns whether two word ids make a match of this kind. The same word makes only an exact match."""
    _, _, _, stems, _, synset_starts, synsets = texts
    if kind == EXACT:
        return word == other_word
    if word == other_word:
        return False
    if kind == STEM:
        return bool(stems[word] == stems[other_word])

    # Synonyms share a synset. Both lists are sorted, so they are walked together.
    index = synset_starts[word]
    other_index = synset_starts[other_word]
    while index < synset_starts[word + 1] and other_index < synset_starts[other_word + 1]:
        if synsets[index] == synsets[other_index]:
            return True
        if synsets[index] < synsets[other_index]:
            index += 1
        else:
            other_index += 1
    return False


@kernel_helper
def _add_paraphrases(
    texts: Texts, table: Paraphrases, matches: Matches, count: int, source: int, target: int, source_is_caption: bool
) -> int:
    """Adds a match wherever a phrase of sentence `source` has a paraphrase in `target`. Returns the new count."""
    _, starts, phrases, _, _, _, _ = texts
    _, partner_starts, partners = table
    _, _, _, _, _, slots = matches
    source_phrases = phrases[starts[source] : starts[source + 1]]
    target_phrases = phrases[starts[target] : starts[target + 1]]
    mask = _fill_phrase_slots(slots, target_phrases)

    for source_start in range(len(source_phrases)):
        for source_length in range(1, MAX_PHRASE_WORDS + 1):
            phrase = source_phrases[source_start, source_length - 1]
            if phrase < 0:
                continue

            for paraphrase in partners[partner_starts[phrase] : partner_starts[phrase + 1]]:
                # The target may have the paraphrase several times, so the probe goes on until an empty slot.
                slot = paraphrase & mask
                while slots[slot] >= 0:
                    target_start = slots[slot] // MAX_PHRASE_WORDS
                    target_length = slots[slot] % MAX_PHRASE_WORDS + 1
                    if target_phrases[target_start, target_length - 1] == paraphrase:
                        source_span = (source_start, source_length)
                        target_span = (target_start, target_length)
                        if source_is_caption:
                            count = _add_match(matches, count, source_span, target_span, PARAPHRASE)
                        else:
                            count = _add_match(matches, count, target_span, source_span, PARAPHRASE)
                    slot = (slot + 1) & mask
    return count


@kernel_helper
def _fill_phrase_slots(slots: Ints, phrases: Ints) -> int:
    """Builds a hash table, with linear probing, from each phrase of a sentence to its flat index in `phrases`.

    Returns the mask of the slots that the table uses.
    """
    mask = 1
    while mask < 2 * phrases.size:
        mask = 2 * mask + 1
    for slot in range(mask + 1):
        slots[slot] = -1

    for flat_index in range(phrases.size):
        phrase = phrases[flat_index // MAX_PHRASE_WORDS, flat_index % MAX_PHRASE_WORDS]
        if phrase >= 0:
            slot = phrase & mask
            while slots[slot] >= 0:
                slot = (slot + 1) & mask
            slots[slot] = flat_index
    return mask


@kernel_helper
def _add_match(
    matches: Matches, count: int, caption_span: tuple[int, int], reference_span: tuple[int, int], kind: int
) -> int:
    """Writes a match as row number `count` if there is room, and returns `count + 1`. A span is (start, length)."""
    rows, first_match, last_match, caption_match_counts, reference_match_counts, _ = matches
    if count >= len(rows):
        return count + 1

    caption_start, caption_length = caption_span
    reference_start, reference_length = reference_span
    row = rows[count]
    row[CAPTION_START] = caption_start
    row[CAPTION_LENGTH] = caption_length
    row[REFERENCE_START] = reference_start
    row[REFERENCE_LENGTH] = reference_length
    row[KIND] = kind
    row[NEXT_MATCH] = -1

    if first_match[reference_start] < 0:
        first_match[reference_start] = count
    else:
        rows[last_match[reference_start], NEXT_MATCH] = count
    last_match[reference_start] = count

    for position in range(caption_start, caption_start + caption_length):
        caption_match_counts[position] += 1
    for position in range(reference_start, reference_start + reference_length):
        reference_match_counts[position] += 1
    return count + 1
