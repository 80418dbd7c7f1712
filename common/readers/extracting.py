"""Extracts a whole table's captions from the text around them, such as prompts, reasoning and answer tags."""

from collections.abc import Sequence
from itertools import chain

from capcritic.common.completions import (
    MAX_COMPLETION_CHARACTERS,
    expand_reference_list,
    extract_caption,
    may_be_wrapped,
)
from capcritic.common.completions.json_answers import starts_as_json
from capcritic.common.completions.setting import Extract, is_pattern
from capcritic.common.errors import DataError
from capcritic.common.readers.options import caption_flag, format_option
from capcritic.common.readers.paths import suggest_paths
from capcritic.common.readers.rows import Purpose
from capcritic.common.readers.table import Table

_ROWS_PER_BLOCK = 128
_ROWS_SAMPLED_FOR_JSON = 100


def extract_captions(
    captions: list[list[str]], extract: Extract, purpose: Purpose, table: Table, notes: list[str]
) -> list[list[str]]:
    """Returns each record's extracted captions, and appends to `notes` how many were changed."""
    if extract is False:
        return captions
    rows = range(len(captions)) if is_pattern(extract) else _find_possibly_wrapped_rows(captions)
    if rows:
        require_max_length(MAX_COMPLETION_CHARACTERS, captions, table)

    captions = list(captions)
    changed_count = 0
    unfinished_rows: list[int] = []
    for row in rows:
        texts = captions[row]
        if purpose != "predictions":
            texts = list(chain.from_iterable(expand_reference_list(text, extract) for text in texts))
        captions[row] = []
        for text in texts:
            result = extract_caption(text, extract)
            captions[row].append(result.caption.strip())
            if result.caption != text:
                changed_count += 1
            if result.unfinished:
                unfinished_rows.append(row)

    noun = "prediction" if purpose == "predictions" else "reference"
    if changed_count:
        notes.append(
            f"{table.source}: a prompt, reasoning, a wrapper or markers were cut from {changed_count:,} {noun}(s). "
            f"To keep them, give {format_option('extract', 'none')}."
        )
    if unfinished_rows:
        if is_pattern(extract):
            cause = "unclosed reasoning, or no match of the pattern"
        else:
            cause = "reasoning that never closes"
        place = table.place(unfinished_rows[0])
        notes.append(f"{len(unfinished_rows):,} {noun}(s) have {cause}, and so are empty. See {place}.")
    return captions


def require_no_json(captions: list[list[str]], column: str, purpose: Purpose, table: Table) -> None:
    """Raises `DataError` if most captions are still JSON objects, because no member was clearly the caption."""
    step = (len(captions) // _ROWS_SAMPLED_FOR_JSON) | 1
    sampled_rows = [row for row in range(0, len(captions), step) if captions[row]]
    json_rows = [row for row in sampled_rows if starts_as_json(captions[row][0])]
    if len(json_rows) <= len(sampled_rows) / 2:
        return

    row = json_rows[0]
    advice = suggest_paths({column: table.columns[column][row]}, caption_flag(purpose))
    raise DataError(
        f"{table.place(row)}: the caption is JSON, and no one member is plainly the text: {captions[row][0]!r:.120}. "
        f"To score it whole, give {format_option('extract', 'none')}.{advice}"
    )


def require_max_length(limit: int, captions: list[list[str]], table: Table) -> None:
    """Raises `DataError` if a caption has more than `limit` characters."""
    longest = max(map(len, chain.from_iterable(captions)), default=0)
    if longest <= limit:
        return
    for row, texts in enumerate(captions):
        if any(len(text) > limit for text in texts):
            raise DataError(f"{table.place(row)}: a caption is longer than the limit of {limit:,} characters.")


def _find_possibly_wrapped_rows(captions: list[list[str]]) -> Sequence[int]:
    """Returns the rows that may need extraction.

    Whole blocks of rows are tested first, since a large corpus has only a stray colon or bracket here and there.
    """
    rows = []
    for start in range(0, len(captions), _ROWS_PER_BLOCK):
        block = captions[start : start + _ROWS_PER_BLOCK]
        if may_be_wrapped("".join(chain.from_iterable(block))):
            rows += [row for row, texts in enumerate(block, start) if may_be_wrapped("".join(texts))]
    return rows
