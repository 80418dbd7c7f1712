"""What becomes of each photo, and the two interfaces of a captioning job: its model, and its output."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from capcritic.common.dataset import Prediction


class PhotoCaption(NamedTuple):
    """The caption that is kept for one photo."""

    path: str
    text: str
    cut_off: bool
    """Whether the length limit ended the caption."""
    score: float | None = None
    """The caption's reward, if it was scored."""

    def as_columns(self) -> dict[str, Any]:
        """Returns the columns that every output has beside the photo."""
        score = {} if self.score is None else {"score": self.score}
        return {"caption": self.text, **score, "cut_off": self.cut_off}


@dataclass
class BatchResult:
    """The captions of a batch of photos, and an error message for each photo that got none."""

    captions: list[PhotoCaption] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


@dataclass
class Candidates:
    """What a model wrote for a batch of photos, before one caption is chosen for each."""

    by_path: dict[str, list[Prediction]] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)


class CaptionModel(Protocol):
    """A model in this process, or one on a server."""

    def write_candidates(self, paths: Sequence[str]) -> Candidates:
        """Returns one caption for each photo, or with `--best-of`, that many samples."""


class Output(Protocol):
    """Where the captions go."""

    def remaining(self, paths: list[str]) -> list[str]:
        """Returns those of the photos that have no caption here yet."""

    def write(self, captions: Sequence[PhotoCaption]) -> None: ...
