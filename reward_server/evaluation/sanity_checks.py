"""Looks for signs that the wrong column was read as the predictions: the references, ids, labels or the prompt."""

import re
from collections.abc import Sequence

from capcritic.common.errors import DataError, format_name_list
from capcritic.common.readers.options import format_option
from capcritic.common.readers.prose import word_count
from capcritic.common.readers.roles import format_column_examples, possible_prediction_columns
from capcritic.common.readers.source import CaptionSource
from capcritic.reward_server.evaluation.pairing import Pair

_SAMPLE_SIZE = 200
# The fraction of the sample that must show a sign for it to count.
_NEARLY_ALL = 0.9
_MAX_CHARACTERS_COMPARED = 500


def check_predictions(
    pairs: Sequence[Pair], predictions: CaptionSource, references: CaptionSource, column_was_named: bool
) -> list[str]:
    """Returns warnings if the predictions do not look like a model's captions.

    Raises `DataError` if they equal the references, their column was only guessed, and another column could hold them.
    """
    stride = len(pairs) // _SAMPLE_SIZE + 1
    sample = pairs[::stride]
    warnings = []

    if _are_copies_of_references(sample):
        finding = f"Nearly every prediction in {predictions.name} equals one of its references"
        if not column_was_named:
            _require_no_other_text_column(predictions, references, finding)
        warnings.append(f"{finding}, so the scores are those of the truth against itself.")

    if _look_like_labels(sample):
        warnings.append(
            f"The predictions in {predictions.name} look like ids, numbers or labels, not captions, such as "
            f"{sample[0].candidate[:60]!r}. To read another column, give {format_option('prediction-column')}."
        )
    elif _are_all_the_same(pairs):
        warnings.append(
            f"Every prediction in {predictions.name} is the same, {pairs[0].candidate[:60]!r}. Is it the prompt?"
        )
    return warnings


def _are_copies_of_references(sample: Sequence[Pair]) -> bool:
    copy_count = sum(_normalize(pair.candidate) in map(_normalize, pair.references.captions) for pair in sample)
    return copy_count >= _NEARLY_ALL * len(sample)


def _normalize(text: str) -> str:
    """Returns the start of the text in lower case, without spaces or punctuation."""
    return re.sub(r"\W+", "", text[:_MAX_CHARACTERS_COMPARED]).lower()


def _require_no_other_text_column(predictions: CaptionSource, references: CaptionSource, finding: str) -> None:
    used_columns = list(predictions.columns)
    if references.table is predictions.table:
        used_columns.extend(references.columns)

    other_columns = possible_prediction_columns(predictions.table, used_columns)
    if other_columns:
        examples = format_column_examples(predictions.table, [*other_columns, *predictions.columns])
        raise DataError(
            f"{finding}, so {format_name_list(predictions.columns)} seems to be the truth, "
            "and the predictions another column:"
            f"{examples}\nSay which with {format_option('prediction-column')}."
        )


def _look_like_labels(sample: Sequence[Pair]) -> bool:
    """Returns whether nearly all predictions are single words, although most references are longer."""
    first_references = [pair.references.captions[0] for pair in sample if pair.references.captions]
    long_reference_count = sum(word_count(reference) > 1 for reference in first_references)
    if long_reference_count <= len(sample) / 2:
        return False

    single_word_count = sum(word_count(pair.candidate) <= 1 for pair in sample if pair.candidate)
    return single_word_count >= _NEARLY_ALL * len(sample)


def _are_all_the_same(pairs: Sequence[Pair]) -> bool:
    if len(pairs) <= 2 or not pairs[0].candidate:
        return False
    return len({pair.candidate for pair in pairs}) == 1
