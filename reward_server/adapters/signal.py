"""Noticing rewards that teach nothing: those that are 0, and groups in which all are the same."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Sequence
from threading import Lock

from capcritic.common.errors import CapcriticWarning
from capcritic.reward_server.adapters.completions import Completion, Scored

_WINDOW = 64
_HIGH_SHARE = 0.5
_log = logging.getLogger("capcritic")


class SignalMonitor:
    """Counts across calls, since a trainer may send one completion at a time, or part of a group."""

    def __init__(self) -> None:
        self._groups: dict[int, list[float]] = defaultdict(list)
        self._lock, self._warned = Lock(), False
        self.tied_share = 0.0
        """Of the groups of two or more among the latest completions."""

    def see(self, completions: Sequence[Completion], results: Sequence[Scored]) -> None:
        with self._lock:
            for completion, result in zip(completions, results, strict=True):
                self._groups[completion.group].append(result.score)
            if groups := [scores for scores in self._groups.values() if len(scores) > 1]:
                self.tied_share = sum(min(scores) == max(scores) for scores in groups) / len(groups)
            if (count := sum(map(len, self._groups.values()))) >= _WINDOW:
                zeros = sum(scores.count(0) for scores in self._groups.values())
                self._groups.clear()
                self._report(count, zeros / count)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return SignalMonitor, ()

    def _report(self, count: int, zero_share: float) -> None:
        shares = (
            f"Of the last {count:,} completions, {zero_share:.0%} got a reward of 0, and {self.tied_share:.0%} of "
            "their groups were tied."
        )
        _log.info(shares)
        if max(zero_share, self.tied_share) > _HIGH_SHARE and not self._warned:
            self._warned = True
            advice = "chrf and hinge give partial credit where cider gives none; if samples are alike, sample hotter."
            warnings.warn(f"{shares} A tied group teaches nothing. {advice}", CapcriticWarning, stacklevel=2)
