"""The `Scorer` that every adapter uses."""

from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import Any, get_args

from capcritic.common.errors import SettingError
from capcritic.common.readers import CaptionData
from capcritic.reward_server.adapters.completions import (
    Completion,
    CompletionResult,
    LabelKind,
    WeakSignalMonitor,
    build_completion_results,
    merge_into_items,
)
from capcritic.reward_server.rewards.request_options import TRAINING_COVERAGE_WEIGHT
from capcritic.reward_server.scorer import Scorer

_TRAINING_DEFAULTS: dict[str, Any] = {"end_token": True, "coverage_weight": TRAINING_COVERAGE_WEIGHT}


class CompletionScorer(Scorer):
    """A `Scorer` with the default options for training, which also warns if its rewards are a weak signal."""

    def __init__(self, source: CaptionData | None, labels: LabelKind = "ids", **options: Any) -> None:
        if labels not in get_args(LabelKind):
            raise SettingError(f"labels= must be 'ids' or 'references', not {labels!r}.")
        options = _TRAINING_DEFAULTS | options
        super().__init__(source, **options)
        self.label_kind = labels
        self.monitor = WeakSignalMonitor()

    def image_id_for_photo(self, path: str) -> str:
        """Returns the id that the references give to the photo at this path, or else the photo's file name."""
        # A Windows path is split at both kinds of slash, so this works for a path from any system.
        return self._source.find_image_id(path) or PureWindowsPath(path).name

    def score_completions(self, completions: Sequence[Completion]) -> list[CompletionResult]:
        """Scores the completions in one request, and records their results in the monitor."""
        items = merge_into_items(completions)
        # One row with references in another language must not stop a run that is under way.
        answers = self.answer(items, check_language=not self._has_scored)
        results = build_completion_results(completions, answers, self.weights)
        self.monitor.record_results(completions, results)
        return results
