"""What a trainer's model wrote, as an item that can always be scored, and the score that it got."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, Self, get_args

from capcritic.common.errors import RequestError, SettingError
from capcritic.common.messages import AnswerItem
from capcritic.common.readers.lines import MAX_CAPTION_CHARACTERS
from capcritic.reward_server.service.messages import ScoreItem
from capcritic.reward_server.service.parsing import checked

Labels = Literal["ids", "references"]
_has_a_word = re.compile(r"[^\W_]").search


def require_labels(labels: Labels) -> Labels:
    if labels not in get_args(Labels):
        raise SettingError(f"labels= must be 'ids' or 'references', not {labels!r}.")
    return labels


@dataclass(frozen=True)
class Completion:
    item: ScoreItem
    empty: bool
    too_long: bool

    @classmethod
    def of(cls, text: str, image_id: Any, references: Any, ended: bool = True) -> Self:
        """One with no letter or digit, or one over the limit, is scored as saying nothing."""
        empty, too_long = not _has_a_word(text), len(text) > MAX_CAPTION_CHARACTERS
        # Half a surrogate pair cannot be sent as JSON.
        caption = "" if empty or too_long else text.encode(errors="replace").decode()
        image_id = "" if image_id is None else _plain(image_id)
        references = [references] if isinstance(references, str) else _plain(references)
        item = checked(ScoreItem, image_id=image_id, references=references, captions=[caption], ended=[ended])
        return cls(item, empty and not too_long, too_long)

    @classmethod
    def labelled(cls, text: str, label: Any, labels: Labels, ended: bool = True) -> Self:
        """One text is an id or a reference, as `labels` says. To guess would score a mistyped id as a reference."""
        if isinstance(label, Mapping):
            return cls.of(text, label.get("image_id"), label.get("references"), ended)
        if isinstance(label, Integral) or (isinstance(label, str) and labels == "ids"):
            return cls.of(text, label, None, ended)
        if isinstance(label, Iterable):
            return cls.of(text, None, label, ended)
        raise RequestError(f"A label must be an image's id or its references, not {label!r:.80}.")

    @property
    def group(self) -> int:
        """The same for all completions of one image."""
        return hash((self.item.image_id, *(self.item.references or ())))


@dataclass(frozen=True)
class Scored:
    score: float
    logs: dict[str, float]
    """Each reward before it is weighted, and flags as 0 or 1. Every completion has the same keys."""


def scored(completions: Sequence[Completion], answers: Sequence[AnswerItem]) -> list[Scored]:
    results = []
    for completion, answer in zip(completions, answers, strict=True):
        flags = {"zero_reward": answer.rewards[0] == 0, "empty": completion.empty, "too_long": completion.too_long}
        logs = {name: values[0] for name, values in answer.components.items()}
        results.append(Scored(answer.rewards[0], logs | {name: float(flag) for name, flag in flags.items()}))
    return results


def _plain(value: Any) -> Any:
    """Data sets hand over numpy's arrays and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value
