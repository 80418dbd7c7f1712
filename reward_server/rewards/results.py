"""Checks what a reward returned, so that a failed reward is an error and never a number."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from capcritic.common.errors import RequestError, RewardCodeError
from capcritic.reward_server.rewards.base import FloatArray, Scores, Span


@dataclass(frozen=True)
class CheckedScores:
    """`Scores` whose numbers are known to be finite, with one for each caption."""

    values: FloatArray
    parts: dict[str, FloatArray]
    spans: list[list[Span]] | None


def check_scores(name: str, scores: Scores, captions: Sequence[str]) -> CheckedScores:
    """Returns the scores as checked arrays. Raises an error if the reward called `name` did not score each caption."""
    values = check_numbers(name, scores.values, captions)
    parts = check_parts(name, scores.parts, captions)
    spans = None if scores.spans is None else _check_spans(name, scores.spans, captions)
    return CheckedScores(values, parts, spans)


def weighted_sum(scores: Mapping[str, CheckedScores], weights: Mapping[str, float], caption_count: int) -> FloatArray:
    """Returns the weighted sum of the rewards in `scores` for each caption. Raises `RequestError` if one overflows."""
    total = np.zeros(caption_count)
    with np.errstate(over="ignore", invalid="ignore"):
        for name, reward_scores in scores.items():
            total += weights[name] * reward_scores.values
    if not np.isfinite(total).all():
        raise RequestError(f"The rewards {weights} gave a number that is not finite.")
    return total


def check_parts(name: str, parts: Any, captions: Sequence[str]) -> dict[str, FloatArray]:
    if not isinstance(parts, Mapping):
        raise RewardCodeError(f"The reward {name} must give its parts as a dict of lists, and gave {parts!r:.80}.")
    return {str(part): check_numbers(f"{name}.{part}", values, captions) for part, values in parts.items()}


def check_numbers(name: str, result: Any, captions: Sequence[str]) -> FloatArray:
    """Returns a list, array or tensor as a float64 array, if it has one finite number for each caption."""
    is_array = isinstance(result, np.ndarray) and result.dtype.kind == "f" and result.shape == (len(captions),)
    if is_array and np.isfinite(result).all():
        return np.asarray(result, np.float64)

    values = _as_list(result)
    if not _has_an_entry_for_each(values, captions):
        raise RewardCodeError(
            f"The reward {name} must give a list of {len(captions)} numbers, one for each caption, "
            f"and gave {values!r:.80}."
        )
    for value, caption in zip(values, captions, strict=True):
        if not _is_finite_number(value):
            raise RewardCodeError(f"The reward {name} gave {value!r:.80} for {caption!r:.80}: no finite number.")
    return np.array([float(value) for value in values], np.float64)


def check_statistics(name: str, result: Any, caption_count: int) -> FloatArray:
    """Returns a corpus metric's statistics as an array, if they have a row of finite numbers for each caption."""
    rows = np.asarray(result, np.float64)
    if rows.ndim != 2 or len(rows) != caption_count or not np.isfinite(rows).all():
        raise RewardCodeError(
            f"The statistics of {name} must be {caption_count} rows of finite numbers, one for each caption, "
            f"and are {rows.tolist()!r:.80}."
        )
    return rows


def check_corpus_scores(name: str, result: Any, row_count: int) -> FloatArray:
    """Returns what `from_statistics` gave as an array, if it has a finite number for each row."""
    scores = np.asarray(result, np.float64)
    if scores.shape != (row_count,) or not np.isfinite(scores).all():
        raise RewardCodeError(
            f"The from_statistics of {name} must give a finite number for each of {row_count} rows, "
            f"and gave {scores.tolist()!r:.80}."
        )
    return scores


def _check_spans(name: str, spans: Any, captions: Sequence[str]) -> list[list[Span]]:
    if not _has_an_entry_for_each(spans, captions):
        raise RewardCodeError(
            f"The reward {name} must give {len(captions)} lists of spans, one for each caption, and gave {spans!r:.80}."
        )
    checked = []
    for caption_spans, caption in zip(spans, captions, strict=True):
        checked.append([_check_span(name, span, caption) for span in caption_spans])
    return checked


def _check_span(name: str, span: Any, caption: str) -> Span:
    if isinstance(span, list | tuple) and len(span) == 3:
        start, end, credit = span
        are_offsets = isinstance(start, Integral) and isinstance(end, Integral)
        if are_offsets and 0 <= start <= end <= len(caption) and _is_finite_number(credit):
            return int(start), int(end), float(credit)
    raise RewardCodeError(
        f"The reward {name} gave the span {span!r:.80} for {caption!r:.80}. A span is (start, end, credit), with "
        f"0 <= start <= end <= {len(caption)} and a finite credit."
    )


def _as_list(result: Any) -> Any:
    return result.tolist() if hasattr(result, "tolist") else result


def _has_an_entry_for_each(values: Any, captions: Sequence[str]) -> bool:
    return isinstance(values, list | tuple) and len(values) == len(captions)


def _is_finite_number(value: Any) -> bool:
    is_number = isinstance(value, float | int) or (hasattr(value, "__float__") and np.shape(value) == ())
    return is_number and math.isfinite(value)
