"""What a trainer's model wrote, as an item that can always be scored, and the score that it got."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, Self, get_args

from capcritic.common.completions import MAX_COMPLETION_CHARACTERS, caption_in, opened_by
from capcritic.common.errors import DataError, RequestError, SettingError
from capcritic.common.messages import AnswerItem
from capcritic.common.readers.cells import as_list, references_in
from capcritic.common.readers.keys import checked_id
from capcritic.common.readers.lines import MAX_CAPTION_CHARACTERS
from capcritic.common.readers.options import Reading
from capcritic.reward_server.completion_batch import has_a_word
from capcritic.reward_server.service.messages import ScoreItem
from capcritic.reward_server.service.parsing import checked

Labels = Literal["ids", "references"]
_LEAST_SIGNAL = 1e-3


def require_labels(labels: Labels) -> Labels:
    if labels not in get_args(Labels):
        raise SettingError(f"labels= must be 'ids' or 'references', not {labels!r}.")
    return labels


def least_signal(weights: Mapping[str, float]) -> float:
    """A reward, or a gap between two, below this is as good as none. CIDEr-D falls to 1e-8 without reaching 0."""
    return _LEAST_SIGNAL * sum(map(abs, weights.values()))


@dataclass(frozen=True)
class Label:
    """What a completion is scored against: the references of an image in the set, or its own."""

    image_id: str
    references: list[str] | None

    @classmethod
    def of(cls, image_id: Any, references: Any, reading: Reading) -> Self | None:
        """None if it has neither, as a row of another task has."""
        try:
            known_as = checked_id(_plain(image_id))
            texts = [text for text in references_in(_plain(references), reading.reference_separator) if text.strip()]
        except DataError as error:
            raise RequestError(f"In a label, {error}") from None
        return cls("" if known_as is None else str(known_as), texts or None) if texts or known_as is not None else None

    @classmethod
    def of_one_value(cls, label: Any, labels: Labels, reading: Reading) -> Self:
        """One text is an id or a reference, as `labels` says. To guess would score a mistyped id as a reference."""
        found = None
        if isinstance(label := _plain(label), Mapping) and not label.keys().isdisjoint({"image_id", "references"}):
            found = cls.of(label.get("image_id"), label.get("references"), reading)
        elif isinstance(label, Real) or (isinstance(label, str) and labels == "ids" and not _spells_a_list(label)):
            found = cls.of(label, None, reading)
        elif isinstance(label, Iterable):
            found = cls.of(None, label, reading)
        if found is None:
            raise RequestError(f"A label must be an image's id or its references, not {label!r:.80}.")
        return found


@dataclass(frozen=True)
class Completion:
    item: ScoreItem
    too_long: bool

    @classmethod
    def of(cls, text: str, label: Label, reading: Reading, ended: bool = True, prompt: str = "") -> Self:
        """One that is over the limit is scored as saying nothing."""
        if not isinstance(text, str):
            raise RequestError(f"A completion must be text, not {text!r:.80}.")
        text = opened_by(prompt) + text if reading.extract else text
        too_long = len(text) > MAX_CAPTION_CHARACTERS and (
            len(text) > MAX_COMPLETION_CHARACTERS
            or len(caption_in(text, reading.extract).caption) > MAX_CAPTION_CHARACTERS
        )
        # Half a surrogate pair cannot be sent as JSON.
        captions = ["" if too_long else text.encode(errors="replace").decode()]
        item = checked(
            ScoreItem, image_id=label.image_id, references=label.references, captions=captions, ended=[ended]
        )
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


def _plain(value: Any) -> Any:
    """Data sets hand over numpy's arrays and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value
