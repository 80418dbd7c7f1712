"""Tells whether the lines of the text files beside photos are references, or the parts of one long caption.

The whole folder is judged at once, since one file is little to go on. The thresholds come from real data: two of COCO's
or Flickr8k's references share about 0.4 of their content words, and two sentences of one DOCCI description 0.15.
"""

import re
from collections.abc import Sequence
from itertools import chain, pairwise
from statistics import fmean

from capcritic.common.readers.lines import is_blank
from capcritic.common.readers.prose import ends_a_sentence, overlap, share

_MOST_FILES_JUDGED = 200
_MOST = 0.8
_FEW = 0.25
# The share of their words that two texts about one photo have in common.
_OVERLAP_OF_REFERENCES = 0.3
_OVERLAP_OF_PARTS = 0.2
_OVERLAP_OF_STRANGERS = 0.08
_FEWEST_STRANGERS = 8
_SHARE_THAT_READS_ON = 0.35
_FEWEST_LINES_FOR_A_WIDTH = 4

_reads_on = re.compile(
    r"(?:the|its?|they|their|he|she|his|her|there|behind|in|on|at|to|above|below|overall|additionally|one|both|other"
    r"|another|some|each)\b",
    re.IGNORECASE,
).match
_needs_a_next_word = re.compile(r"(?:,|\b(?:a|an|the|of|and|with|in|on|to|at|its|is|are))\Z").search
_is_markdown = re.compile(r"#{1,6} |\*\*|.*:\Z").match
_is_an_item = re.compile(r"(?:[-*\u2022#|]|\d{1,2}[.)] )").match
_starts_a_caption = re.compile(r"(?i)(?:a|an|the|two|three|some) ").match
_has_two_sentences = re.compile(r"[.!?] +[A-Z]").search


def lines_are_references(files: Sequence[Sequence[str]]) -> bool | None:
    """Takes the stripped lines of each file. False means that a file is one caption, and None that neither fits."""
    several = [lines for lines in files if len(filled(lines)) > 1]
    several = several[:: len(several) // _MOST_FILES_JUDGED + 1]
    if not several:
        return True
    laid_out = [lines for lines in several if _is_wrapped(lines) or _has_markdown(lines)]
    spaced = [lines for lines in several if _has_paragraphs(lines) and lines not in laid_out]
    if len(laid_out) + len(spaced) <= _FEW * len(several):
        return None if _read_as_one_text(several) else True
    if len(laid_out) + len(spaced) < _MOST * len(several):
        return None
    return False if len(laid_out) >= len(spaced) else _spaced_lines_are_references(spaced)


def one_caption(lines: Sequence[str], keep_paragraphs: bool) -> str:
    """Wrapped lines are joined. A list's items keep their own lines, which is all that shows where they end."""
    caption = ""
    after_a_blank = False
    for line in lines:
        if is_blank(line):
            after_a_blank = True
            continue
        if after_a_blank and keep_paragraphs:
            caption += "\n\n"
        else:
            caption += "\n" if _is_an_item(line) else " "
        caption += line
        after_a_blank = False
    return caption.strip()


def filled(lines: Sequence[str]) -> list[str]:
    return [line for line in lines if not is_blank(line)]


def _has_markdown(lines: Sequence[str]) -> bool:
    """A list of references may have bullets too, but then its first line has one."""
    first, *later = filled(lines)
    return any(map(_is_markdown, lines)) or (not _is_an_item(first) and any(map(_is_an_item, later)))


def _has_paragraphs(lines: Sequence[str]) -> bool:
    starts = [line for before, line in pairwise(["", *lines]) if is_blank(before) and not is_blank(line)]
    return len(starts) > 1


def _is_wrapped(lines: Sequence[str]) -> bool:
    """Whether most of its lines break off in the middle of a sentence."""
    texts = filled(lines)
    is_punctuated = ends_a_sentence(texts[-1])
    is_capitalised = texts[0][0].isupper()

    def breaks_off(line: str, following: str) -> bool:
        if ends_a_sentence(line):
            return False
        goes_on = is_capitalised and following[0].islower()
        return is_punctuated or goes_on or bool(_needs_a_next_word(line))

    breaks = [breaks_off(*pair) for pair in pairwise(lines) if not any(map(is_blank, pair))]
    # A reference whose writer left out the full stop breaks off too, but the next one starts as a sentence does.
    says_it_again = overlap(texts[:10]) >= _OVERLAP_OF_REFERENCES
    restarts = share(texts[1:], lambda line: _starts_a_caption(line) and (line[0].isupper() or says_it_again))
    return restarts < 0.5 and (_fills_its_width(texts) or (bool(breaks) and fmean(breaks) >= 0.5))


def _fills_its_width(lines: Sequence[str]) -> bool:
    """Whether each line ends where its next word would no longer fit, which shows wrapping without punctuation."""
    if len(lines) < _FEWEST_LINES_FOR_A_WIDTH or share(lines, ends_a_sentence) > 0.5:
        return False
    width = max(map(len, lines))
    return all(len(line) + 1 + len(following.split()[0]) > width for line, following in pairwise(lines))


def _read_as_one_text(files: Sequence[Sequence[str]]) -> bool:
    """Whether whole sentences, one on each line, go on from each other and do not say the same again."""
    common = _mean_overlap(files)
    lines = [*chain.from_iterable(map(filled, files))]
    if common < _OVERLAP_OF_STRANGERS and len(lines) >= _FEWEST_STRANGERS and share(lines, ends_a_sentence) >= _MOST:
        return True
    return common < _OVERLAP_OF_REFERENCES and _share_that_reads_on(files) >= _SHARE_THAT_READS_ON


def _spaced_lines_are_references(files: Sequence[Sequence[str]]) -> bool | None:
    """Empty lines stand between paragraphs, and also between references that were typed double-spaced."""
    blocks = [line for lines in files for line in filled(lines)]
    if share(blocks, ends_a_sentence) < 0.5:
        return True
    common = _mean_overlap(files)
    reads_on = _share_that_reads_on(files) >= _SHARE_THAT_READS_ON
    if common >= _OVERLAP_OF_REFERENCES and share(blocks, _has_two_sentences) <= _FEW:
        return None if reads_on else True
    return False if reads_on or common < _OVERLAP_OF_PARTS else None


def _share_that_reads_on(files: Sequence[Sequence[str]]) -> float:
    """The share of later lines that start as "Its deck" or "Behind it" do. Starting like the first does not count."""

    def in_one_file(lines: Sequence[str]) -> float:
        first, *later = filled(lines)
        opening = first.lower().split()[:2]
        return share(later, lambda line: _reads_on(line) and line.lower().split()[:2] != opening)

    return fmean(map(in_one_file, files))


def _mean_overlap(files: Sequence[Sequence[str]]) -> float:
    return fmean(overlap(filled(lines)[:10]) for lines in files)
