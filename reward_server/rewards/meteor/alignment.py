"""METEOR's aligner, which chooses matches so that each word has at most one match, and counts what was matched.

The aligner is a beam search along the reference. That search is not exact, so to give the same numbers as METEOR's Java
implementation, it has the same beam size, order of expansion and tie-breaking.

A kernel receives a named tuple as a plain tuple, so the compiled functions here unpack their arguments by position.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from capcritic.common.compiler import kernel, kernel_helper
from capcritic.common.errors import DataError
from capcritic.reward_server.rewards.meteor.matching import (
    CAPTION_LENGTH,
    CAPTION_START,
    EXACT,
    KIND,
    NEXT_MATCH,
    REFERENCE_LENGTH,
    REFERENCE_START,
    Ints,
    Matches,
    Texts,
    find_matches,
)
from capcritic.reward_server.rewards.meteor.paraphrases import Paraphrases

# The offsets in a row of counts. Every count but the chunks has two columns: one for the caption, and then one for the
# reference.
WORDS = 0
FUNCTION_WORDS = 2
MATCHED = 4  # This starts the matched words, laid out as [kind of match, content or function word, side].
CHUNKS = 20  # A chunk is a run of matches that is contiguous in both sentences.
_CAPTION_SIDE = 0
_REFERENCE_SIDE = 1

_BEAM_SIZE = 40
_BITS_PER_BLOCK = 62  # The bits of an int64 that a bit set uses, which keeps clear of the sign.
_INITIAL_MATCH_CAPACITY = 2**12
_CAPACITY_GROWTH = 8
_MAX_MATCHES = 2**21

# The columns of a path, which is a partial alignment. Paths are ranked by the first three.
_COVERAGE = 0  # The number of matched words. More is better.
_CHUNK_COUNT = 1  # The number of finished chunks. Fewer is better.
_DISTANCE = 2  # The summed offsets between the matches' positions in the two sentences. Less is better.
_NEXT_FREE_POSITION = 3  # The first position in the reference that comes after all of the path's matches.
_OPEN_CHUNK_END = 4  # The position in the caption where a match would continue the last chunk, or -1.
_PARENT_SLOT = 5  # The slot of the path that this one extends.
_LAST_MATCH = 6  # The match that this path adds to its parent, or -1.
_PATH_COLUMNS = 7


class _Beam(NamedTuple):
    """The beam search's working memory. Step `i` holds the paths that have passed `i` words of the reference."""

    paths: Ints
    """The paths, as [step, slot, column]."""
    ranking: Ints
    """The slots of each step's paths from best to worst, as [step, rank]."""
    used_words: NDArray[np.int64]
    """A bit set of the caption words that each path has matched, as [step % 2, slot, block]."""

    @classmethod
    def allocate(cls, max_words: int) -> Self:
        steps = max_words + 2
        return cls(
            paths=np.empty((steps, _BEAM_SIZE, _PATH_COLUMNS), np.int32),
            ranking=np.empty((steps, _BEAM_SIZE), np.int32),
            used_words=np.empty((2, _BEAM_SIZE, max_words // _BITS_PER_BLOCK + 1), np.int64),
        )


def count_aligned(texts: Texts, table: Paraphrases, pairs: Ints) -> Ints:
    """Aligns pairs of a caption and a reference, given as indices into `texts`.

    Returns a row of counts for each pair.
    """
    counts = np.zeros((len(pairs), CHUNKS + 1), np.int32)
    max_words = int(np.diff(texts.starts).max(initial=1))
    beam = _Beam.allocate(max_words)

    # A kernel cannot allocate. So it stops at a pair that has too many matches, and is restarted with more room.
    capacity = _INITIAL_MATCH_CAPACITY
    finished = 0
    while True:
        matches = Matches.allocate(capacity, max_words)
        finished += _align_pairs(texts, table, pairs[finished:], matches, beam, counts[finished:])
        if finished == len(pairs):
            return counts

        capacity *= _CAPACITY_GROWTH
        if capacity > _MAX_MATCHES:
            raise DataError(
                f"A caption's words match a reference's in over {_MAX_MATCHES:,} ways, too many for METEOR."
            )


@kernel
def _align_pairs(texts: Texts, table: Paraphrases, pairs: Ints, matches: Matches, beam: _Beam, counts: Ints) -> int:
    """Fills `counts`, and returns the number of pairs that were aligned.

    It stops at the first pair whose matches do not fit in the buffer.
    """
    words, starts, _, _, is_function, _, _ = texts
    match_rows, _, _, _, _, _ = matches
    paths, _, _ = beam

    for pair_index in range(len(pairs)):
        pair = pairs[pair_index]
        pair_counts = counts[pair_index]
        match_count = find_matches(texts, table, pair[_CAPTION_SIDE], pair[_REFERENCE_SIDE], matches)
        if match_count > len(match_rows):
            return pair_index

        for side in range(2):
            sentence = pair[side]
            for word in words[starts[sentence] : starts[sentence + 1]]:
                pair_counts[WORDS + side] += 1
                pair_counts[FUNCTION_WORDS + side] += is_function[word]

        caption_words = pair_counts[WORDS + _CAPTION_SIDE]
        reference_words = pair_counts[WORDS + _REFERENCE_SIDE]
        slot = _beam_search(matches, caption_words, reference_words, beam)
        last_step = reference_words + 1
        pair_counts[CHUNKS] = paths[last_step, slot, _CHUNK_COUNT]

        # Follow the best path back to its start.
        for step in range(last_step, 0, -1):
            match = paths[step, slot, _LAST_MATCH]
            if match >= 0:
                _count_matched_words(texts, pair, match_rows[match], pair_counts)
            slot = paths[step, slot, _PARENT_SLOT]
    return len(pairs)


@kernel_helper
def _count_matched_words(texts: Texts, pair: Ints, match_row: Ints, pair_counts: Ints) -> None:
    """Adds the words on both sides of one match to the pair's counts."""
    words, starts, _, _, is_function, _, _ = texts
    for side in range(2):
        start = match_row[CAPTION_START] if side == _CAPTION_SIDE else match_row[REFERENCE_START]
        length = match_row[CAPTION_LENGTH] if side == _CAPTION_SIDE else match_row[REFERENCE_LENGTH]
        first_word = starts[pair[side]] + start
        for word in words[first_word : first_word + length]:
            pair_counts[MATCHED + 4 * match_row[KIND] + 2 * is_function[word] + side] += 1


@kernel_helper
def _beam_search(matches: Matches, caption_words: int, reference_words: int, beam: _Beam) -> int:
    """Fills the beam, and returns the slot of the best path at step `reference_words + 1`."""
    match_rows, first_match, _, _, _, _ = matches
    paths, ranking, used_words = beam
    block_count = caption_words // _BITS_PER_BLOCK + 1

    _start_beam(beam, block_count)
    path_count = 1

    # The extra position after the reference's last word has no matches, and only closes the last chunk.
    for position in range(reference_words + 1):
        first_candidate = first_match[position] if position < reference_words else -1
        # A match whose words are in no other match is taken by every path.
        is_forced = first_candidate >= 0 and _is_unambiguous(matches, first_candidate)

        next_count = 0
        for slot in ranking[position, :path_count]:
            path = paths[position, slot]
            coverage = path[_COVERAGE]
            chunks = path[_CHUNK_COUNT]
            distance = path[_DISTANCE]
            open_chunk_end = path[_OPEN_CHUNK_END]

            if position < path[_NEXT_FREE_POSITION]:  # The path's last match is a phrase that covers this word.
                unchanged = (coverage, chunks, distance, path[_NEXT_FREE_POSITION], open_chunk_end, slot, -1)
                next_count = _insert_path(beam, position + 1, next_count, unchanged)
                continue

            match = first_candidate
            while match >= 0:
                row = match_rows[match]
                if _are_unused(used_words[position % 2, slot], row[CAPTION_START], row[CAPTION_LENGTH]):
                    offset = abs(position - row[CAPTION_START])
                    closes_chunk = open_chunk_end >= 0 and open_chunk_end != row[CAPTION_START]
                    extended = (
                        coverage + _match_coverage(row),
                        chunks + 1 if closes_chunk else chunks,
                        distance + offset if is_forced else distance,
                        position + row[REFERENCE_LENGTH],
                        row[CAPTION_START] + row[CAPTION_LENGTH],
                        slot,
                        match,
                    )
                    next_count = _insert_path(beam, position + 1, next_count, extended)
                    # The Java implementation adds the offset to the alternatives that follow, and not to this one.
                    distance += offset
                match = row[NEXT_MATCH]

            if not is_forced:  # The path may also leave this word unmatched, which closes any open chunk.
                if open_chunk_end >= 0:
                    chunks += 1
                skipped = (coverage, chunks, distance, position + 1, -1, slot, -1)
                next_count = _insert_path(beam, position + 1, next_count, skipped)

        path_count = next_count
        _update_used_words(beam, match_rows, position + 1, path_count, block_count)

    return ranking[reference_words + 1, 0]


@kernel_helper
def _start_beam(beam: _Beam, block_count: int) -> None:
    """Makes the empty alignment the only path at step 0."""
    paths, ranking, used_words = beam
    path = paths[0, 0]
    path[_COVERAGE] = 0
    path[_CHUNK_COUNT] = 0
    path[_DISTANCE] = 0
    path[_NEXT_FREE_POSITION] = 0
    path[_OPEN_CHUNK_END] = -1
    path[_PARENT_SLOT] = -1
    path[_LAST_MATCH] = -1

    ranking[0, 0] = 0
    for block in range(block_count):
        used_words[0, 0, block] = 0


@kernel_helper
def _update_used_words(beam: _Beam, match_rows: Ints, step: int, path_count: int, block_count: int) -> None:
    """Sets the used caption words of each path of this step: its parent's words, plus the words of its last match."""
    paths, _, used_words = beam
    current = step % 2
    previous = 1 - current
    for slot in range(path_count):
        parent_slot = paths[step, slot, _PARENT_SLOT]
        for block in range(block_count):
            used_words[current, slot, block] = used_words[previous, parent_slot, block]

        match = paths[step, slot, _LAST_MATCH]
        if match >= 0:
            start = match_rows[match, CAPTION_START]
            for word in range(start, start + match_rows[match, CAPTION_LENGTH]):
                used_words[current, slot, word // _BITS_PER_BLOCK] |= 1 << (word % _BITS_PER_BLOCK)


@kernel_helper
def _match_coverage(row: Ints) -> int:
    """Returns what a match adds to a path's coverage.

    An inexact match counts half of each side's words, rounded down.
    """
    if row[KIND] == EXACT:
        return row[CAPTION_LENGTH] + row[REFERENCE_LENGTH]
    return row[CAPTION_LENGTH] // 2 + row[REFERENCE_LENGTH] // 2


@kernel_helper
def _is_unambiguous(matches: Matches, match: int) -> bool:
    """Returns whether none of a match's words, on either side, is in another match."""
    match_rows, _, _, caption_match_counts, reference_match_counts, _ = matches
    row = match_rows[match]
    total = 0
    for word in range(row[CAPTION_START], row[CAPTION_START] + row[CAPTION_LENGTH]):
        total += caption_match_counts[word]
    for word in range(row[REFERENCE_START], row[REFERENCE_START] + row[REFERENCE_LENGTH]):
        total += reference_match_counts[word]
    return bool(total == row[CAPTION_LENGTH] + row[REFERENCE_LENGTH])


@kernel_helper
def _are_unused(used_words: NDArray[np.int64], start: int, length: int) -> bool:
    """Returns whether none of these caption words is in the bit set."""
    any_used = 0
    for word in range(start, start + length):
        any_used |= (used_words[word // _BITS_PER_BLOCK] >> (word % _BITS_PER_BLOCK)) & 1
    return any_used == 0


@kernel_helper
def _insert_path(beam: _Beam, step: int, path_count: int, columns: tuple[int, ...]) -> int:
    """Inserts a new path into this step's ranking, and returns the new number of paths.

    The new path goes after all paths that are at least as good. If the beam is full, the worst path is dropped, which
    may be the new path.
    """
    all_paths, all_rankings, _ = beam
    paths = all_paths[step]
    ranking = all_rankings[step]
    coverage, chunks, distance, next_free_position, open_chunk_end, parent_slot, last_match = columns

    rank = path_count
    while rank > 0:
        rival = paths[ranking[rank - 1]]
        if (-coverage, chunks, distance) >= (-rival[_COVERAGE], rival[_CHUNK_COUNT], rival[_DISTANCE]):
            break
        rank -= 1
    if rank == _BEAM_SIZE:
        return path_count

    slot = path_count if path_count < _BEAM_SIZE else ranking[_BEAM_SIZE - 1]
    for worse_rank in range(min(path_count, _BEAM_SIZE - 1), rank, -1):
        ranking[worse_rank] = ranking[worse_rank - 1]
    ranking[rank] = slot

    path = paths[slot]
    path[_COVERAGE] = coverage
    path[_CHUNK_COUNT] = chunks
    path[_DISTANCE] = distance
    path[_NEXT_FREE_POSITION] = next_free_position
    path[_OPEN_CHUNK_END] = open_chunk_end
    path[_PARENT_SLOT] = parent_slot
    path[_LAST_MATCH] = last_match
    return min(path_count + 1, _BEAM_SIZE)
