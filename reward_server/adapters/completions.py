"""What a trainer's model wrote, as an item that can always be scored; its score; and whether scores teach anything."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import PureWindowsPath
from threading import Lock
from typing import Any, Literal, Self, get_args

from capcritic.common.completions import MAX_COMPLETION_CHARACTERS, caption_in
from capcritic.common.completions.reasoning import opened_by
from capcritic.common.completions.turns import as_a_reply
from capcritic.common.errors import CapcriticWarning, DataError, RequestError, SettingError
from capcritic.common.messages import AnswerItem, ScoreItem
from capcritic.common.readers import Captions
from capcritic.common.readers.cells import as_list
from capcritic.common.readers.lines import MAX_CAPTION_CHARACTERS
from capcritic.common.readers.options import Reading
from capcritic.reward_server.rewards.needs import PROMPT
from capcritic.reward_server.rewards.request_options import TRAINING_COVERAGE_WEIGHT
from capcritic.reward_server.scorer import Label, Scorer, plain, sendable, text_of_prompt
from capcritic.reward_server.scoring.completion_batch import has_a_word

Labels = Literal["ids", "references"]
_LEAST_SIGNAL, _HIGH_SHARE, _WINDOW = 1e-3, 0.5, 64
_log = logging.getLogger("capcritic")


def least_signal(weights: Mapping[str, float]) -> float:
    """A reward, or a gap between two, below this is as good as none. CIDEr-D falls to 1e-8 without reaching 0."""
    return _LEAST_SIGNAL * sum(map(abs, weights.values()))


@dataclass(frozen=True)
class Completion:
    item: ScoreItem
    too_long: bool

    @classmethod
    def of(cls, text: str, label: Label, reading: Reading, ended: bool = True, prompt: str = "") -> Self:
        """One that is over the limit is scored as saying nothing."""
        text = sendable(text)
        if reading.extract:
            text = opened_by(prompt) + text
        if reading.extract is True and len(text) <= MAX_COMPLETION_CHARACTERS:
            text = as_a_reply(text)
        too_long = len(text) > MAX_CAPTION_CHARACTERS and (
            len(text) > MAX_COMPLETION_CHARACTERS
            or len(caption_in(text, reading.extract).caption) > MAX_CAPTION_CHARACTERS
        )
        return cls(label.item(captions=["" if too_long else text], ended=[ended]), too_long)

    @classmethod
    def labelled(cls, text: str, value: Any, labels: Labels, reading: Reading, *rest: Any) -> Self:
        """One text is an id or a reference, as `labels` says. To guess would score a mistyped id as a reference."""
        found = None
        if isinstance(value := plain(value), Mapping) and not value.keys().isdisjoint({"image_id", "references"}):
            found = Label.of(value.get("image_id"), value.get("references"), reading)
        elif isinstance(value, Real) or (isinstance(value, str) and labels == "ids" and not _spells_a_list(value)):
            found = Label.of(value, None, reading)
        elif isinstance(value, Iterable):
            found = Label.of(None, value, reading)
        if found is None:
            raise RequestError(f"A label must be an image's id or its references, not {value!r:.80}.")
        return cls.of(text, found, reading, *rest)

    def add_columns(self, names: Iterable[str], row: Mapping[str, Any]) -> None:
        """Gives the item the values that a trainer's row has of these columns. A stored set may have the others."""
        columns = {}
        for name in names:
            if name in row:
                columns[name] = [text_of_prompt(row[name]) if name == PROMPT else plain(row[name])]
        if columns:
            self.item.columns = columns

    @property
    def group(self) -> int:
        """The same for all completions of one image."""
        return hash((self.item.image_id, self.item.image and self.item.image.digest, *(self.item.references or ())))


@dataclass(frozen=True)
class Scored:
    score: float
    logs: dict[str, float]
    """Each reward before it is weighted, what filler cost, and flags as 0 or 1. Every completion has the same keys."""
    least_signal: float


def scored(
    completions: Sequence[Completion], answers: Sequence[AnswerItem], weights: Mapping[str, float]
) -> list[Scored]:
    results, least = [], least_signal(weights)
    for completion, answer in zip(completions, answers, strict=True):
        (reward,), (filler,), (caption,) = (
            answer.rewards,
            answer.filler or [0.0],
            answer.extracted or completion.item.captions,
        )
        logs = {name: values[0] for name, values in answer.components.items()} | {"filler": filler}
        flags = {
            "zero_reward": abs(reward + filler) <= least,
            "empty": not has_a_word(caption or "") and not completion.too_long,
            "too_long": completion.too_long or bool(answer.too_long),
            "extracted": answer.extracted is not None,
            "unfinished": caption is None,
        }
        results.append(Scored(reward, logs | {name: float(flag) for name, flag in flags.items()}, least))
    return results


def _spells_a_list(text: str) -> bool:
    try:
        return as_list(text) is not text
    except DataError:
        return True  # Reading it as one will say what is wrong.


class WatchedScorer(Scorer):
    """What every adapter scores with."""

    def __init__(self, source: Captions | None, labels: Labels = "ids", **options: Any) -> None:
        if labels not in get_args(Labels):
            raise SettingError(f"labels= must be 'ids' or 'references', not {labels!r}.")
        for_training: dict[str, Any] = {"end_token": True, "coverage_weight": TRAINING_COVERAGE_WEIGHT}
        super().__init__(source, **(for_training | options))
        self.labels, self.signal = labels, SignalMonitor()

    def id_of_file(self, path: str) -> str:
        """The id that the references have for that photo, or else its file's name."""
        return self._backend.id_of_file(path) or PureWindowsPath(path).name  # It takes both kinds of slash.

    def score_completions(self, completions: Sequence[Completion]) -> list[Scored]:
        # One row with references in another language must not stop a run that is under way.
        items = [completion.item for completion in completions]
        answers = self.answer(items, check_language=not self._has_scored)
        results = scored(completions, answers, self.weights)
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
            advice = (
                "chrf and soft_match give partial credit where cider gives none; if samples are alike, sample hotter."
            )
            warnings.warn(f"{shares} A tied group teaches nothing. {advice}", CapcriticWarning, stacklevel=2)


def _is_tied(group: Sequence[Scored]) -> bool:
    scores = [each.score for each in group]
    return max(scores) - min(scores) <= group[0].least_signal
