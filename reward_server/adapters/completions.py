"""The steps that all adapters share for scoring a completion, which is the text that a trainer's model generated.

`Completion` turns any text into an item that can be scored, `build_completion_results` turns the answers into rewards
and logged metrics, and `WeakSignalMonitor` warns if those rewards give the model little to learn from.
"""

import logging
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from numbers import Real
from threading import Lock
from typing import Any, Literal, Self

from capcritic.common.batching import batches_by_weight
from capcritic.common.completions import MAX_COMPLETION_CHARACTERS, extract_caption
from capcritic.common.completions.reasoning import trailing_reasoning_tag
from capcritic.common.completions.turns import mark_as_assistant_reply
from capcritic.common.errors import CapcriticWarning, DataError, RequestError
from capcritic.common.messages import AnswerItem, ScoreItem
from capcritic.common.readers.cells import parse_list_literal
from capcritic.common.readers.lines import MAX_CAPTION_CHARACTERS
from capcritic.common.readers.options import ReadOptions
from capcritic.reward_server.labels import Label
from capcritic.reward_server.rewards.needs import PROMPT
from capcritic.reward_server.scorer_arguments import json_safe_text, prompt_as_text, to_python
from capcritic.reward_server.scoring.completion_batch import has_letter_or_digit

LabelKind = Literal["ids", "references"]
"""How a trainer's label is read when it is a single string: as an image's id, or as the image's one reference."""

# An exact comparison with zero would miss rewards that are as good as zero. CIDEr-D can fall to 1e-8 and stay positive.
_ZERO_TOLERANCE_PER_UNIT_WEIGHT = 1e-3
# The monitor reports each time that it has seen at least this many completions.
_REPORT_WINDOW_COMPLETIONS = 64
# The monitor warns if more than this fraction of the rewards are zero, or of the groups are tied.
_WARNING_FRACTION = 0.5

# An item is never split between requests, so its text must be far below what a service takes in one.
_MAX_CHARACTERS_PER_ITEM = 100_000
# Even a tiny completion counts as this long, so that an item also stays below the limit on captions in a request.
_MIN_CHARACTERS_PER_COMPLETION = 500

_logger = logging.getLogger("capcritic")


def zero_reward_tolerance(weights: Mapping[str, float]) -> float:
    """Returns the size up to which a reward, or the difference between two rewards, counts as zero."""
    total_weight = sum(abs(weight) for weight in weights.values())
    return _ZERO_TOLERANCE_PER_UNIT_WEIGHT * total_weight


@dataclass(frozen=True)
class Completion:
    """One completion, as a request item with a single caption."""

    item: ScoreItem
    too_long: bool
    """Whether the text was over the length limit, in which case the item has an empty caption in its place."""

    @classmethod
    def from_text(cls, text: str, label: Label, reading: ReadOptions, ended: bool = True, prompt: str = "") -> Self:
        """Prepares a model's text for scoring. Text that is too long is scored as empty, so it cannot stop a run.

        `ended` is False if the text was cut off. `prompt` is only used to see whether it opens a reasoning tag.
        """
        text = json_safe_text(text)
        if reading.extract:
            text = trailing_reasoning_tag(prompt) + text
        if reading.extract is True and len(text) <= MAX_COMPLETION_CHARACTERS:
            text = mark_as_assistant_reply(text)

        # Extraction only shortens a text, so a short text needs no further check.
        too_long = len(text) > MAX_CAPTION_CHARACTERS and _is_too_long_after_extraction(text, reading)
        caption = "" if too_long else text
        return cls(label.to_score_item(captions=[caption], ended=[ended]), too_long)

    def add_columns(self, names: Iterable[str], row: Mapping[str, Any]) -> None:
        """Copies the named columns from a row of the trainer's data into the item.

        A column that the row lacks is skipped, because the reference set may have it.
        """
        columns = {}
        for name in names:
            if name in row:
                value = prompt_as_text(row[name]) if name == PROMPT else to_python(row[name])
                columns[name] = [value]
        if columns:
            self.item.columns = columns

    @property
    def group_key(self) -> int:
        """A hash that is the same for all completions of one image."""
        photo_digest = self.item.image.digest if self.item.image else None
        references = self.item.references or ()
        key = (self.item.image_id, photo_digest, *references)
        return hash(key if any(key) else repr(self.item.columns))


def merge_into_items(completions: Sequence[Completion]) -> list[ScoreItem]:
    """Returns the items of a request for the completions, in their order.

    Adjacent completions that bring the same photo or references share an item, so that those are sent and read once.
    """
    all_singles = [completion.item for completion in completions]
    if not any(item.image or item.references for item in all_singles):
        return all_singles  # Merging would save nothing, and a pool of scorers shares its work out by items.

    items = []
    for _, same_image in groupby(all_singles, key=_what_an_item_shares):
        for singles in batches_by_weight(same_image, _share_of_an_item, _MAX_CHARACTERS_PER_ITEM):
            items.append(_merge_items(singles))
    return items


def _what_an_item_shares(item: ScoreItem) -> tuple[Any, ...]:
    return item.image_id, item.references, item.image, list(item.columns or ())


def _share_of_an_item(single: ScoreItem) -> int:
    """Returns about how many characters an item with one caption adds to a merged item."""
    characters = len(single.captions[0]) + len(str(single.columns))
    return max(characters, _MIN_CHARACTERS_PER_COMPLETION)


def _merge_items(singles: Sequence[ScoreItem]) -> ScoreItem:
    """Merges items that have one caption each."""
    first = singles[0]
    if len(singles) == 1:
        return first

    captions = []
    ended: list[bool] = []
    columns: dict[str, list[Any]] = {name: [] for name in first.columns or ()}
    for item in singles:
        captions += item.captions
        ended += item.ended or [True]
        for name, values in (item.columns or {}).items():
            columns[name] += values
    return first.model_copy(update={"captions": captions, "ended": ended, "columns": columns or None})


def _is_too_long_after_extraction(text: str, reading: ReadOptions) -> bool:
    """Returns whether the caption inside a text is over its limit, or the text is too long to search."""
    if len(text) > MAX_COMPLETION_CHARACTERS:
        return True
    return len(extract_caption(text, reading.extract).caption) > MAX_CAPTION_CHARACTERS


def parse_trainer_label(value: Any, label_kind: LabelKind, reading: ReadOptions) -> Label:
    """Reads the one value that verl, EasyR1 and OpenRLHF pass from each row: an id, references, or a dict of both.

    `label_kind` says whether a single string is an id or a reference. It is not guessed, because a mistyped id would
    then be scored as a reference.
    """
    value = to_python(value)
    label = None
    if isinstance(value, Mapping) and ("image_id" in value or "references" in value):
        label = Label.from_row(value.get("image_id"), value.get("references"), reading)
    elif _is_image_id(value, label_kind):
        label = Label.from_row(value, None, reading)
    elif isinstance(value, Iterable):
        label = Label.from_row(None, value, reading)

    if label is None:
        raise RequestError(f"A label must be an image's id or its references, not {value!r:.80}.")
    return label


def _is_image_id(value: Any, label_kind: LabelKind) -> bool:
    if isinstance(value, str):
        return label_kind == "ids" and not _is_list_literal(value)
    return isinstance(value, Real)


def _is_list_literal(text: str) -> bool:
    """Returns whether the text is a list that was written out, such as `["a dog", "a cat"]`."""
    try:
        return parse_list_literal(text) is not text
    except DataError:
        # The text is a malformed list. Reading it as references will raise an error that says what is wrong.
        return True


@dataclass(frozen=True)
class CompletionResult:
    """The reward of one completion, and the metrics that the trainer logs for it."""

    score: float
    logs: dict[str, float]
    """The unweighted rewards, the filler penalty, and flags as 0 or 1. All results have the same keys."""
    zero_tolerance: float
    """The size up to which this reward, or its difference from another reward, counts as zero."""


def build_completion_results(
    completions: Sequence[Completion], answers: Sequence[AnswerItem], weights: Mapping[str, float]
) -> list[CompletionResult]:
    """Returns each completion's result, given the answers to the items that hold them, and the rewards' weights."""
    tolerance = zero_reward_tolerance(weights)
    places = []
    for answer in answers:
        places += [(answer, index) for index in range(len(answer.rewards))]
    return [
        _build_result(completion, answer, index, tolerance)
        for completion, (answer, index) in zip(completions, places, strict=True)
    ]


def _build_result(completion: Completion, answer: AnswerItem, index: int, tolerance: float) -> CompletionResult:
    """Returns the result of the completion that is caption number `index` of its answer."""
    reward = answer.rewards[index]
    filler_penalty = answer.filler[index] if answer.filler else 0.0
    (text,) = completion.item.captions
    # The extracted caption is None if the completion's reasoning never closed.
    caption = answer.extracted[index] if answer.extracted else text
    has_too_many_sentences = answer.too_long[index] if answer.too_long else False

    logs = {name: values[index] for name, values in answer.components.items()}
    logs["filler"] = filler_penalty
    logs["zero_reward"] = float(abs(reward + filler_penalty) <= tolerance)
    logs["empty"] = float(not has_letter_or_digit(caption or "") and not completion.too_long)
    logs["too_long"] = float(completion.too_long or has_too_many_sentences)
    logs["extracted"] = float(caption != text)
    logs["unfinished"] = float(caption is None)
    return CompletionResult(reward, logs, tolerance)


class WeakSignalMonitor:
    """Warns once if most rewards are zero or most groups are tied, because the policy then has little to learn from.

    A group is the completions of one image, and it is tied if they all got the same reward. The counts carry over from
    one call to the next, because a trainer may send one completion at a time, or only part of a group.
    """

    tied_fraction: float
    """The fraction of the recent groups that are tied. A group with only one completion is not counted."""

    def __init__(self) -> None:
        self.tied_fraction = 0.0
        self._results_by_group: dict[int, list[CompletionResult]] = defaultdict(list)
        self._lock = Lock()
        self._has_warned = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickles as a new monitor, because a lock cannot be pickled."""
        return WeakSignalMonitor, ()

    def record_results(self, completions: Sequence[Completion], results: Sequence[CompletionResult]) -> None:
        """Records the results of these completions, and reports on the window of recent results if it is full."""
        with self._lock:
            for completion, result in zip(completions, results, strict=True):
                self._results_by_group[completion.group_key].append(result)

            comparable_groups = [group for group in self._results_by_group.values() if len(group) > 1]
            if comparable_groups:
                self.tied_fraction = sum(map(_is_tied, comparable_groups)) / len(comparable_groups)

            completion_count = sum(map(len, self._results_by_group.values()))
            if completion_count >= _REPORT_WINDOW_COMPLETIONS:
                zero_fraction = self._count_zero_rewards() / completion_count
                self._results_by_group.clear()
                self._report(completion_count, zero_fraction)

    def _count_zero_rewards(self) -> float:
        count = 0.0
        for group in self._results_by_group.values():
            for result in group:
                count += result.logs["zero_reward"]
        return count

    def _report(self, completion_count: int, zero_fraction: float) -> None:
        summary = (
            f"Of the last {completion_count:,} completions, {zero_fraction:.0%} got a reward of 0 or nearly, and "
            f"{self.tied_fraction:.0%} of their groups were tied."
        )
        _logger.info(summary)

        is_weak_signal = max(zero_fraction, self.tied_fraction) > _WARNING_FRACTION
        if is_weak_signal and not self._has_warned:
            self._has_warned = True
            advice = (
                "The policy learns nothing from a group whose rewards are all the same. chrf and soft_match give "
                "partial credit where cider gives none. If the samples are alike, raise the sampling temperature."
            )
            warnings.warn(f"{summary} {advice}", CapcriticWarning, stacklevel=2)


def _is_tied(group: Sequence[CompletionResult]) -> bool:
    scores = [result.score for result in group]
    return max(scores) - min(scores) <= group[0].zero_tolerance
