"""What a trainer's model wrote, as an item that can always be scored, and the score that it got."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, Self, get_args

from capcritic.common.completions import MAX_COMPLETION_CHARACTERS, caption_in, opened_by
from capcritic.common.errors import DataError, RequestError, SettingError
from capcritic.common.messages import AnswerItem, ScoreItem, checked
from capcritic.common.readers.cells import as_list
from capcritic.common.readers.lines import MAX_CAPTION_CHARACTERS
from capcritic.common.readers.options import Reading
from capcritic.reward_server.scorer import Label, plain, sendable
from capcritic.reward_server.scoring.completion_batch import has_a_word

Labels = Literal["ids", "references"]
_LEAST_SIGNAL = 1e-3


def require_labels(labels: Labels) -> Labels:
    if labels not in get_args(Labels):
        raise SettingError(f"labels= must be 'ids' or 'references', not {labels!r}.")
    return labels


def least_signal(weights: Mapping[str, float]) -> float:
    """A reward, or a gap between two, below this is as good as none. CIDEr-D falls to 1e-8 without reaching 0."""
    return _LEAST_SIGNAL * sum(map(abs, weights.values()))


def label_of(value: Any, labels: Labels, reading: Reading) -> Label:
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
    return found


@dataclass(frozen=True)
class Completion:
    item: ScoreItem
    too_long: bool

    @classmethod
    def of(cls, text: str, label: Label, reading: Reading, ended: bool = True, prompt: str = "") -> Self:
        """One that is over the limit is scored as saying nothing."""
        text = (opened_by(prompt) if reading.extract else "") + sendable(text)
        too_long = len(text) > MAX_CAPTION_CHARACTERS and (
            len(text) > MAX_COMPLETION_CHARACTERS
            or len(caption_in(text, reading.extract).caption) > MAX_CAPTION_CHARACTERS
        )
        references, captions = label.references and list(label.references), ["" if too_long else text]
        item = checked(ScoreItem, image_id=label.image_id, references=references, captions=captions, ended=[ended])
        return cls(item, too_long)

    @property
    def group(self) -> int:
        """The same for all completions of one image."""
        return hash((self.item.image_id, *(self.item.references or ())))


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
            "too_long": completion.too_long,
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
