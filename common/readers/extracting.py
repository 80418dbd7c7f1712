"""Cuts the captions of a whole table out of what was written around them."""

from collections.abc import Sequence
from itertools import chain

from capcritic.common.completions import MAX_COMPLETION_CHARACTERS, caption_in, may_be_wrapped, references_inside
from capcritic.common.completions.json_answers import starts_as_json
from capcritic.common.completions.setting import Extract, is_pattern
from capcritic.common.errors import DataError
from capcritic.common.readers.options import caption_flag, option
from capcritic.common.readers.paths import advice_on_paths
from capcritic.common.readers.rows import Purpose
from capcritic.common.readers.table import Table

_BLOCK = 128


def extracted(
    captions: list[list[str]], extract: Extract, purpose: Purpose, table: Table, notes: list[str]
) -> list[list[str]]:
    """Returns each record's captions. `notes` is told how many were changed."""
    if extract is False:
        return captions
    rows = range(len(captions)) if is_pattern(extract) else _rows_that_may_be_wrapped(captions)
    if rows:
        require_within(MAX_COMPLETION_CHARACTERS, captions, table)
    captions = list(captions)
    changed = 0
    unfinished: list[int] = []
    for row in rows:
        texts = captions[row]
        if purpose != "predictions":
            texts = [*chain.from_iterable(references_inside(text, extract) for text in texts)]
        results = [caption_in(text, extract) for text in texts]
        changed += sum(text != result.caption for text, result in zip(texts, results, strict=True))
        unfinished += [row for result in results if result.unfinished]
        captions[row] = [result.caption.strip() for result in results]

    what = "prediction" if purpose == "predictions" else "reference"
    if changed:
        notes.append(
            f"{table.source}: a prompt, reasoning, a wrapper or markers were cut from {changed:,} {what}(s). To keep "
            f"them, give {option('extract', 'none')}."
        )
    if unfinished:
        cause = (
            "unclosed reasoning, or no match of the pattern" if is_pattern(extract) else "reasoning that never closes"
        )
        notes.append(f"{len(unfinished):,} {what}(s) have {cause}, and so are empty. See {table.place(unfinished[0])}.")
    return captions


def require_no_json(captions: list[list[str]], column: str, purpose: Purpose, table: Table) -> None:
    """Refuses a column of JSON objects that do not say which member is the caption."""
    rows = [row for row in range(0, len(captions), len(captions) // 100 | 1) if captions[row]]
    with_json = [row for row in rows if starts_as_json(captions[row][0])]
    if len(with_json) <= len(rows) / 2:
        return
    row = with_json[0]
    paths = advice_on_paths({column: table.columns[column][row]}, caption_flag(purpose))
    raise DataError(
        f"{table.place(row)}: the caption is JSON, and no one member is plainly the text: {captions[row][0]!r:.120}. "
        f"To score it whole, give {option('extract', 'none')}.{paths}"
    )


def require_within(limit: int, captions: list[list[str]], table: Table) -> None:
    if max(map(len, chain.from_iterable(captions)), default=0) > limit:
        row = next(row for row, cell in enumerate(captions) if any(len(text) > limit for text in cell))
        raise DataError(f"{table.place(row)}: a caption is longer than the limit of {limit:,} characters.")


def _rows_that_may_be_wrapped(captions: list[list[str]]) -> Sequence[int]:
    """Blocks of rows are looked at first, since a large corpus has only a stray colon or bracket here and there."""
    rows = []
    for start in range(0, len(captions), _BLOCK):
        block = captions[start : start + _BLOCK]
        if may_be_wrapped("".join(chain.from_iterable(block))):
            rows += [row for row, cell in enumerate(block, start) if may_be_wrapped("".join(cell))]
    return rows
