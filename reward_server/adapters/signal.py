"""Scoring completions, while noticing rewards that teach nothing: those near 0, and groups that are all alike."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Sequence
from threading import Lock
from typing import Any

from capcritic.common.errors import CapcriticWarning
from capcritic.common.readers import Captions
from capcritic.reward_server.adapters.completions import Completion, Scored, scored
from capcritic.reward_server.scorer import Scorer

_WINDOW = 64
_HIGH_SHARE = 0.5
_log = logging.getLogger("capcritic")


class WatchedScorer(Scorer):
    """What every adapter scores with."""

    def __init__(self, source: Captions | None, **options: Any) -> None:
        super().__init__(source, **{"end_token": True, **options})
        self.signal = SignalMonitor()

    def score_completions(self, completions: Sequence[Completion]) -> list[Scored]:
        results = scored(completions, self.answer([each.item for each in completions]), self.weights)
        self.signal.see(completions, results)
        return results


class SignalMonitor:
    """Counts across calls, since a trainer may send one completion at a time, or part of a group."""

    def __init__(self) -> None:
        self._groups: dict[int, list[Scored]] = defaultdict(list)
        self._lock, self._warned = Lock(), False
        self.tied_share = 0.0
        """Of the groups of two or more among the latest completions."""

    def see(self, completions: Sequence[Completion], results: Sequence[Scored]) -> None:
        with self._lock:
            for completion, result in zip(completions, results, strict=True):
                self._groups[completion.group].append(result)
            if groups := [group for group in self._groups.values() if len(group) > 1]:
                self.tied_share = sum(map(_is_tied, groups)) / len(groups)
            if (count := sum(map(len, self._groups.values()))) >= _WINDOW:
                zeros = sum(each.logs["zero_reward"] for group in self._groups.values() for each in group)
                self._groups.clear()
                self._report(count, zeros / count)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return SignalMonitor, ()

    def _report(self, count: int, zero_share: float) -> None:
        shares = (
            f"Of the last {count:,} completions, {zero_share:.0%} got a reward of 0 or nearly, and "
            f"{self.tied_share:.0%} of their groups were tied."
        )
        _log.info(shares)
        if max(zero_share, self.tied_share) > _HIGH_SHARE and not self._warned:
            self._warned = True
            advice = "chrf and hinge give partial credit where cider gives none; if samples are alike, sample hotter."
            warnings.warn(f"{shares} A tied group teaches nothing. {advice}", CapcriticWarning, stacklevel=2)


def _is_tied(group: Sequence[Scored]) -> bool:
    scores = [each.score for each in group]
    return max(scores) - min(scores) <= group[0].least_signal
