"""Signs that a score, though computed right, does not measure what the user thinks."""

import re
from collections.abc import Sequence

from capcritic.common.errors import DataError, listed
from capcritic.common.readers.options import option
from capcritic.common.readers.prose import word_count
from capcritic.common.readers.roles import other_text_columns, shown
from capcritic.common.readers.source import Source
from capcritic.reward_server.evaluation.pairing import Pair

_NEARLY_ALL = 0.9
_SAMPLE_SIZE = 200


def about_predictions(pairs: Sequence[Pair], source: Source, references: Source, was_named: bool) -> list[str]:
    """`was_named` says that the user chose their column."""
    sample = pairs[:: len(pairs) // _SAMPLE_SIZE + 1]
    most = _NEARLY_ALL * len(sample)
    notes = []
    if sum(_letters(pair.candidate) in map(_letters, pair.references.captions) for pair in sample) >= most:
        taken = [*source.columns, *(references.columns if references.table is source.table else ())]
        copies = f"Nearly every prediction in {source.name} equals one of its references"
        if not was_named and (others := other_text_columns(source.table, taken)):
            raise DataError(
                f"{copies}, so {listed(source.columns)} seems to be the truth, and the predictions another column:"
                f"{shown(source.table, [*others, *source.columns])}\nSay which with {option('prediction-column')}."
            )
        notes.append(f"{copies}, so the scores are those of the truth against itself.")
    wordy = sum(word_count(text) > 1 for pair in sample for text in pair.references.captions[:1]) > len(sample) / 2
    if wordy and sum(bool(pair.candidate) and word_count(pair.candidate) <= 1 for pair in sample) >= most:
        notes.append(
            f"The predictions in {source.name} look like ids, numbers or labels, not captions, such as "
            f"{sample[0].candidate[:60]!r}. To read another column, give {option('prediction-column')}."
        )
    elif len(pairs) > 2 and len({pair.candidate for pair in pairs}) == 1 and pairs[0].candidate:
        notes.append(f"Every prediction in {source.name} is the same, {pairs[0].candidate[:60]!r}. Is it the prompt?")
    return notes


def _letters(text: str) -> str:
    return re.sub(r"\W+", "", text[:500]).lower()
