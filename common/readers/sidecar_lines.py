"""Decides whether the lines of the text files beside photos are separate references, or parts of one long caption.

The whole folder is judged at once, since one file is little to go on. The thresholds come from real data: two of COCO's
or Flickr8k's references share about 0.4 of their content words, and two sentences of one DOCCI description 0.15.
"""

import re
from collections.abc import Sequence
from itertools import chain, pairwise
from statistics import fmean

from capcritic.common.readers.lines import is_blank
from capcritic.common.readers.prose import fraction_passing, has_sentence_ending, word_overlap

_MAX_FILES_JUDGED = 200
_MAX_LINES_COMPARED = 10
_LARGE_FRACTION = 0.8
_SMALL_FRACTION = 0.25

# Thresholds for the fraction of content words that the lines of one file have in common.
_MIN_OVERLAP_OF_REFERENCES = 0.3
_MAX_OVERLAP_OF_PARAGRAPHS = 0.2
_MAX_OVERLAP_OF_UNRELATED_LINES = 0.08
_MIN_UNRELATED_LINES = 8

_MIN_CONTINUATION_FRACTION = 0.35
_MIN_LINES_TO_INFER_WIDTH = 4

_starts_as_continuation = re.compile(
    r"(?:the|its?|they|their|he|she|his|her|there|behind|in|on|at|to|above|below|overall|additionally|one|both|other"
    r"|another|some|each)\b",
    re.IGNORECASE,
).match
_ends_mid_phrase = re.compile(r"(?:,|\b(?:a|an|the|of|and|with|in|on|to|at|its|is|are))\Z").search
_is_heading = re.compile(r"#{1,6} |\*\*|.*:\Z").match
_is_list_item = re.compile(r"(?:[-*\u2022#|]|\d{1,2}[.)] )").match
_starts_as_caption = re.compile(r"(?i)(?:a|an|the|two|three|some) ").match
_has_two_sentences = re.compile(r"[.!?] +[A-Z]").search


def lines_are_references(files: Sequence[Sequence[str]]) -> bool | None:
    """Returns True if each line is a reference, False if each file is one caption, and None if that is unclear.

    `files` has the stripped lines of each file.
    """
    multiline_files = [lines for lines in files if len(non_blank_lines(lines)) > 1]
    sample = multiline_files[:: len(multiline_files) // _MAX_FILES_JUDGED + 1]
    if not sample:
        return True

    formatted_count = 0
    files_with_paragraphs = []
    for lines in sample:
        if _is_wrapped(lines) or _has_markdown(lines):
            formatted_count += 1
        elif _has_paragraphs(lines):
            files_with_paragraphs.append(lines)

    structured_count = formatted_count + len(files_with_paragraphs)
    if structured_count <= _SMALL_FRACTION * len(sample):
        return None if _lines_form_one_text(sample) else True
    if structured_count < _LARGE_FRACTION * len(sample):
        return None
    if formatted_count >= len(files_with_paragraphs):
        return False
    return _paragraphs_are_references(files_with_paragraphs)


def join_caption_lines(lines: Sequence[str], keep_paragraphs: bool) -> str:
    """Returns the lines as one caption.

    List items keep their own lines, because only the line break shows where an item ends.
    """
    caption = ""
    follows_blank_line = False
    for line in lines:
        if is_blank(line):
            follows_blank_line = True
            continue
        if follows_blank_line and keep_paragraphs:
            caption += "\n\n"
        elif _is_list_item(line):
            caption += "\n"
        else:
            caption += " "
        caption += line
        follows_blank_line = False
    return caption.strip()


def non_blank_lines(lines: Sequence[str]) -> list[str]:
    return [line for line in lines if not is_blank(line)]


def _has_markdown(lines: Sequence[str]) -> bool:
    """Returns whether the text has a heading, or a list that starts after the first line.

    A list of references may have bullets too, but then its first line has a bullet as well.
    """
    if any(_is_heading(line) for line in lines):
        return True
    first_line, *later_lines = non_blank_lines(lines)
    return not _is_list_item(first_line) and any(_is_list_item(line) for line in later_lines)


def _has_paragraphs(lines: Sequence[str]) -> bool:
    paragraph_count = sum(is_blank(previous) and not is_blank(line) for previous, line in pairwise(["", *lines]))
    return paragraph_count > 1


def _is_wrapped(lines: Sequence[str]) -> bool:
    """Returns whether most lines break off in the middle of a sentence, as in word-wrapped text."""
    texts = non_blank_lines(lines)

    # A reference whose writer left out the full stop breaks off too, but then the next line starts a new caption.
    lines_overlap = word_overlap(texts[:_MAX_LINES_COMPARED]) >= _MIN_OVERLAP_OF_REFERENCES

    def starts_new_caption(line: str) -> bool:
        return bool(_starts_as_caption(line)) and (line[0].isupper() or lines_overlap)

    if fraction_passing(texts[1:], starts_new_caption) >= 0.5:
        return False
    if _fills_its_width(texts):
        return True

    is_punctuated = has_sentence_ending(texts[-1])
    is_capitalised = texts[0][0].isupper()

    def breaks_off(line: str, next_line: str) -> bool:
        if has_sentence_ending(line):
            return False
        next_line_continues = is_capitalised and next_line[0].islower()
        return is_punctuated or next_line_continues or bool(_ends_mid_phrase(line))

    breaks = [
        breaks_off(line, next_line)
        for line, next_line in pairwise(lines)
        if not is_blank(line) and not is_blank(next_line)
    ]
    return bool(breaks) and fmean(breaks) >= 0.5


def _fills_its_width(lines: Sequence[str]) -> bool:
    """Returns whether each line ends where its next word would not fit, which shows wrapping without punctuation."""
    if len(lines) < _MIN_LINES_TO_INFER_WIDTH or fraction_passing(lines, has_sentence_ending) > 0.5:
        return False
    width = max(len(line) for line in lines)
    return all(len(line) + 1 + len(next_line.split()[0]) > width for line, next_line in pairwise(lines))


def _lines_form_one_text(files: Sequence[Sequence[str]]) -> bool:
    """Returns whether the lines are whole sentences that continue each other, and do not say the same thing again."""
    overlap = _mean_overlap(files)
    lines = non_blank_lines(list(chain.from_iterable(files)))
    are_unrelated = overlap < _MAX_OVERLAP_OF_UNRELATED_LINES and len(lines) >= _MIN_UNRELATED_LINES
    if are_unrelated and fraction_passing(lines, has_sentence_ending) >= _LARGE_FRACTION:
        return True
    return overlap < _MIN_OVERLAP_OF_REFERENCES and _continuation_fraction(files) >= _MIN_CONTINUATION_FRACTION


def _paragraphs_are_references(files: Sequence[Sequence[str]]) -> bool | None:
    """Returns True for double-spaced references, False for the paragraphs of one caption, and None if it is unclear."""
    paragraphs = non_blank_lines(list(chain.from_iterable(files)))
    if fraction_passing(paragraphs, has_sentence_ending) < 0.5:
        return True

    overlap = _mean_overlap(files)
    are_continuations = _continuation_fraction(files) >= _MIN_CONTINUATION_FRACTION
    if overlap >= _MIN_OVERLAP_OF_REFERENCES and fraction_passing(paragraphs, _has_two_sentences) <= _SMALL_FRACTION:
        return None if are_continuations else True
    if are_continuations or overlap < _MAX_OVERLAP_OF_PARAGRAPHS:
        return False
    return None


def _continuation_fraction(files: Sequence[Sequence[str]]) -> float:
    """Returns the mean fraction of a file's later lines that refer back, as "Its deck" or "Behind it" does.

    A line that starts with the same two words as the file's first line does not count.
    """

    def fraction_in_file(lines: Sequence[str]) -> float:
        first_line, *later_lines = non_blank_lines(lines)
        opening = first_line.lower().split()[:2]
        return fraction_passing(
            later_lines, lambda line: _starts_as_continuation(line) and line.lower().split()[:2] != opening
        )

    return fmean(fraction_in_file(lines) for lines in files)


def _mean_overlap(files: Sequence[Sequence[str]]) -> float:
    return fmean(word_overlap(non_blank_lines(lines)[:_MAX_LINES_COMPARED]) for lines in files)
