"""Protocols for the optional things that a reward can do. A reward opts in to a protocol by defining its members."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol, runtime_checkable

from numpy.typing import ArrayLike
from pydantic import BaseModel

from capcritic.common.explanations import Explanation
from capcritic.embedder.serving.models import Input, Model
from capcritic.reward_server.rewards.base import FloatArray, Reward
from capcritic.reward_server.rewards.batch import Batch
from capcritic.reward_server.sets.caption_set import CaptionSet


@runtime_checkable
class CorpusMetric(Protocol):
    """A metric whose corpus score is not the mean of its captions' scores, as with BLEU."""

    def statistics(self, batch: Batch, state: Any) -> ArrayLike:
        """Returns a row of numbers for each caption.

        The sum of any captions' rows must be the statistics of those captions as a corpus.
        """

    def from_statistics(self, rows: FloatArray) -> ArrayLike:
        """Returns the score of each row of statistics."""


@runtime_checkable
class PoolsParts(Protocol):
    """A metric with parts that are rates, whose corpus score pools all captions' counts and is not a mean."""

    def part_ratios(self, batch: Batch, state: Any) -> Mapping[str, ArrayLike]:
        """Returns a row of a numerator and a denominator for each caption, by the part's name."""


@runtime_checkable
class Explains(Protocol):
    """A reward that can say what is wrong with a caption."""

    def explain(self, batch: Batch, state: Any) -> list[Explanation]:
        """Returns an explanation for each caption."""


@runtime_checkable
class HasSetSettings(Protocol):
    """A reward with settings that each stored reference set chooses for itself."""

    SetSettings: type[BaseModel]
    """The fields of the reward's `Settings` that a set chooses."""


@runtime_checkable
class ChecksUploads(Protocol):
    """A reward that limits or completes the `SetSettings` which a service's client asks for."""

    def settings_for_upload(self, requested: Mapping[str, Any], has_image_vectors: bool) -> Mapping[str, Any]:
        """Returns the settings that the uploaded set gets in place of the server's settings."""


class HasParts(Protocol):
    """A reward that computes its parts apart from its score. Returning the parts in `Scores` has the same effect."""

    def parts(self, batch: Batch, state: Any) -> Mapping[str, ArrayLike]:
        """Returns further numbers for each caption, by name."""


@runtime_checkable
class HasRecurringInputs(Protocol):
    """A reward that gives its models the same inputs again and again, such as a set's references or photos."""

    def recurring(self, data: CaptionSet) -> Iterable[tuple[Model, Iterable[Input]]]:
        """Pairs each model with the inputs that it will get again and again.

        Training encodes those inputs during XE, so that RL finds them cached.
        """


@runtime_checkable
class NeedsInstalling(Protocol):
    """A reward that relies on a program or a package which capcritic does not install."""

    def require_installed(self) -> None:
        """Raises an error if a program or package that the reward needs is missing."""


@runtime_checkable
class ChecksData(Protocol):
    """A reward that cannot score every data set."""

    def check(self, data: CaptionSet, corpus: CaptionSet) -> None:
        """Raises if `data` cannot be scored with the state of `corpus`. Training calls it before any long work."""


@runtime_checkable
class Warns(Protocol):
    """A metric that can tell when its corpus score would mislead a reader."""

    def warnings(self, batch: Batch, state: Any) -> list[str]:
        """Returns the warnings to show beside the score. Raises if the score would mean nothing."""


class SummedReward(Reward):
    """A `CorpusMetric` that scores a caption as a corpus of one."""

    needs = ("references",)

    def statistics(self, batch: Batch, state: Any) -> FloatArray:
        raise NotImplementedError

    def from_statistics(self, rows: FloatArray) -> FloatArray:
        raise NotImplementedError

    def score(self, batch: Batch, state: Any) -> FloatArray:
        return self.from_statistics(self.statistics(batch, state))
