"""Choosing among the matches, so that no word is in two, and counting what was matched.

The search goes along the reference with a beam. It is not exact, so to give the jar's numbers it also has the jar's
beam, order and ties.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from capcritic.common.compiler import helper, kernel
from capcritic.common.errors import DataError
from capcritic.reward_server.rewards.meteor.matching import (
    EXACT,
    KIND,
    NEXT,
    OUR_LENGTH,
    OURS,
    THEIR_LENGTH,
    THEIRS,
    Matches,
    Numbers,
    Texts,
    find_matches,
)
from capcritic.reward_server.rewards.meteor.paraphrases import Paraphrases

# A row of counts has a column for the caption and one for the reference, of: its words, its function words, and for
# each kind of match, the content words and then the function words that it covers. The chunks come last.
WORDS, FUNCTION_WORDS, MATCHED, CHUNKS = 0, 2, 4, 20
_BEAM, _BITS = 40, 62
_USUAL_MATCHES, _MOST_MATCHES = 2**12, 2**21
# The columns of a partial alignment. The first three rank it. After `_REACHED`, the reference's words are free.
_COVERAGE, _CHUNKS, _DISTANCE, _REACHED, _OPEN_AT, _PARENT, _MATCH = range(7)


class _Beam(NamedTuple):
    paths: Numbers
    """By place in the reference, and then by slot."""
    order: Numbers
    """By place, the slots from the best down."""
    used: NDArray[np.int64]
    """For this place and the next, a bit for each word of the caption."""

    @classmethod
    def with_room(cls, words: int) -> Self:
        by_place = (np.empty((words + 2, _BEAM, *more), np.int32) for more in ((_MATCH + 1,), ()))
        return cls(*by_place, np.empty((2, _BEAM, words // _BITS + 1), np.int64))  # type: ignore[call-arg]


def count_aligned(texts: Texts, table: Paraphrases, pairs: Numbers) -> Numbers:
    """A row of counts for each pair of a caption's number and a reference's."""
    counts, longest = np.zeros((len(pairs), CHUNKS + 1), np.int32), int(np.diff(texts.starts).max(initial=1))
    beam, room, done = _Beam.with_room(longest), _USUAL_MATCHES, 0
    while True:
        done += _count(texts, table, pairs[done:], Matches.with_room(room, longest), beam, counts[done:])
        if done == len(pairs):
            return counts
        if (room := 8 * room) > _MOST_MATCHES:
            raise DataError(
                f"A caption's words match a reference's in over {_MOST_MATCHES:,} ways, too many for METEOR."
            )


@kernel
def _count(texts: Texts, table: Paraphrases, pairs: Numbers, found: Matches, beam: _Beam, counts: Numbers) -> int:
    """Gives how many pairs were done before one had too many matches."""
    words, starts, is_function, rows, paths = texts[0], texts[1], texts[4], found[0], beam[0]
    for pair in range(len(pairs)):
        own = counts[pair]
        if find_matches(texts, table, pairs[pair, 0], pairs[pair, 1], found) > len(rows):
            return pair
        for side in range(2):
            for word in words[starts[pairs[pair, side]] : starts[pairs[pair, side] + 1]]:
                own[WORDS + side] += 1
                own[FUNCTION_WORDS + side] += is_function[word]
        slot = _best_alignment(found, own[WORDS], own[WORDS + 1], beam)
        own[CHUNKS] = paths[own[WORDS + 1] + 1, slot, _CHUNKS]
        for place in range(own[WORDS + 1] + 1, 0, -1):
            match, slot = paths[place, slot, _MATCH], paths[place, slot, _PARENT]
            for side in range(2 if match >= 0 else 0):
                start = starts[pairs[pair, side]] + rows[match, OURS + 2 * side]
                for word in words[start : start + rows[match, OUR_LENGTH + 2 * side]]:
                    own[MATCHED + 4 * rows[match, KIND] + 2 * is_function[word] + side] += 1
    return len(pairs)


@helper
def _best_alignment(found: Matches, our_words: int, their_words: int, beam: _Beam) -> int:
    """Its slot at the place after the last."""
    (rows, first, _, _, _, _), (paths, order, used), blocks = found, beam, our_words // _BITS + 1
    for column in range(_MATCH + 1):
        paths[0, 0, column] = -1 if column >= _OPEN_AT else 0
    for block in range(blocks):
        used[0, 0, block] = 0
    order[0, 0], size = 0, 1
    for place in range(their_words + 1):
        kept, now = 0, place % 2
        is_certain = place < their_words and first[place] >= 0 and _has_no_rival(found, first[place])
        for slot in order[place, :size]:
            path = paths[place, slot]
            coverage, chunks, distance, open_at = path[_COVERAGE], path[_CHUNKS], path[_DISTANCE], path[_OPEN_AT]
            if place < path[_REACHED]:
                kept = _offer(beam, place, kept, (coverage, chunks, distance, path[_REACHED], open_at, slot, -1))
                continue
            match = first[place] if place < their_words else -1
            while match >= 0:
                row = rows[match]
                if _are_free(used[now, slot], row[OURS], row[OUR_LENGTH]):
                    ours, theirs, gap = row[OUR_LENGTH], row[THEIR_LENGTH], abs(place - row[OURS])
                    # A match that is not exact counts half of its words on each side, rounded down.
                    gain = ours + theirs if row[KIND] == EXACT else ours // 2 + theirs // 2
                    breaks = open_at >= 0 and open_at != row[OURS]
                    ranked = (coverage + gain, chunks + breaks, distance + gap * is_certain)
                    kept = _offer(beam, place, kept, (*ranked, place + theirs, row[OURS] + ours, slot, match))
                    distance += gap  # The jar charges it to the choices that follow, and not to this one.
                match = row[NEXT]
            if not is_certain:
                kept = _offer(beam, place, kept, (coverage, chunks + (open_at >= 0), distance, place + 1, -1, slot, -1))
        size = kept
        for slot in range(size):
            parent, match = paths[place + 1, slot, _PARENT], paths[place + 1, slot, _MATCH]
            for block in range(blocks):
                used[1 - now, slot, block] = used[now, parent, block]
            if match >= 0:
                for word in range(rows[match, OURS], rows[match, OURS] + rows[match, OUR_LENGTH]):
                    used[1 - now, slot, word // _BITS] |= 1 << (word % _BITS)
    return order[their_words + 1, 0]


@helper
def _has_no_rival(found: Matches, match: int) -> bool:
    rows, _, _, ours_covered, theirs_covered, _ = found
    row, covers = rows[match], 0
    for word in range(row[OURS], row[OURS] + row[OUR_LENGTH]):
        covers += ours_covered[word]
    for word in range(row[THEIRS], row[THEIRS] + row[THEIR_LENGTH]):
        covers += theirs_covered[word]
    return bool(covers == row[OUR_LENGTH] + row[THEIR_LENGTH])


@helper
def _are_free(used: NDArray[np.int64], start: int, length: int) -> bool:
    taken = 0
    for word in range(start, start + length):
        taken |= used[word // _BITS] >> (word % _BITS) & 1
    return taken == 0


@helper
def _offer(beam: _Beam, place: int, kept: int, path: tuple[int, ...]) -> int:
    """Puts a path among the next place's, after those that are no worse. Gives how many those now are."""
    paths, order, rank = beam[0][place + 1], beam[1][place + 1], kept
    coverage, chunks, distance, reached, open_at, parent, match = path
    while rank:
        other = paths[order[rank - 1]]
        if (-coverage, chunks, distance) >= (-other[_COVERAGE], other[_CHUNKS], other[_DISTANCE]):
            break
        rank -= 1
    if rank == _BEAM:
        return kept
    slot = kept if kept < _BEAM else order[_BEAM - 1]
    for later in range(min(kept, _BEAM - 1), rank, -1):
        order[later] = order[later - 1]
    order[rank], own = slot, paths[slot]
    own[_COVERAGE], own[_CHUNKS], own[_DISTANCE] = coverage, chunks, distance
    own[_REACHED], own[_OPEN_AT], own[_PARENT], own[_MATCH] = reached, open_at, parent, match
    return min(kept + 1, _BEAM)
