"""Defines `Reward`, the base class of every reward, and `Scores`, which its `score` may return.

protocols.py has the optional things that a reward can also do, and calls.py is how the rest of capcritic calls one.
"""

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel

from capcritic.common.settings import Settings, validate_settings
from capcritic.embedder.serving.models import Model, Models, RemoteModel
from capcritic.reward_server.rewards.batch import Batch
from capcritic.reward_server.rewards.needs import column_names_in_needs
from capcritic.reward_server.sets.caption_set import CaptionSet

FloatArray = NDArray[np.float64]
Span = tuple[int, int, float]
"""The start and end of a stretch of a caption, in characters, and the credit that the stretch earned."""


@dataclass(frozen=True)
class Scores:
    """What `Reward.score` returns when it has more to say than one number for each caption."""

    values: ArrayLike
    """The reward of each caption."""
    parts: Mapping[str, ArrayLike] = field(default_factory=dict)
    """Further numbers for each caption, by name. They are logged beside the reward, as `REWARD.PART`."""
    spans: Sequence[Sequence[Span]] | None = None
    """A list of `(start, end, credit)` for each caption, which says what `caption[start:end]` earned."""


@dataclass(frozen=True)
class UserCode:
    """Where a reward from outside capcritic came from."""

    name: str
    """The reward's name, as `module:name`."""
    digest: str
    """A hash of the reward's source code."""
    module: str | None
    """The name of the module that defines the reward, if the user passed the object and not its name."""
    table: Mapping[str, Any]
    """The settings that the reward was loaded with."""
    reload: Callable[[Mapping[str, Any]], "Reward"] | None
    """A function that loads the reward again, from a table of settings. It is None if the user passed an instance."""


class Reward:
    """A reward gives each caption a number. The same class serves as a metric in evaluation.

    A subclass must define `score`. docs/own-rewards.md shows how to write one.
    """

    settings: Any = Settings()
    """The values of this reward's `Settings`."""
    Settings: type[BaseModel] = Settings
    """The class that declares the reward's settings.

    Its fields are the keys of the reward's table in a recipe, its `--set` keys and its keywords in Python.
    """
    _user_code: UserCode | None = None

    def __init__(self, **settings: Any) -> None:
        self.settings = validate_settings(self.Settings, settings, type(self).__name__)

    @property
    def needs(self) -> Collection[str]:
        """The inputs that `score` reads besides the captions.

        They are any of `references`, `photo`, `prompt`, `column:NAME` for a column of the data, and `corpus` for a
        whole set of references that `prepare` fits its state to.
        """
        return ()

    @property
    def models(self) -> Sequence[Model]:
        """The frozen models that `score` runs through `batch.models`. Only the model server loads them."""
        return ()

    def prepare(self, data: CaptionSet, models: Models) -> Any:
        """Returns the state that `score` gets. It is called once for each set of images."""

    def score(self, batch: Batch, state: Any) -> ArrayLike | Scores:
        """Returns one finite number for each caption. A caption's number must not depend on the other captions."""
        raise NotImplementedError

    def fingerprint(self, of_models: Sequence[str]) -> str:
        """Returns text that changes whenever the reward's numbers would.

        `of_models` has the fingerprints of the reward's models.

        The text may be empty. It need not cover the references, which the set's name identifies, or capcritic's own
        code, which has a version.
        """
        settings = [f"{key}={value!r}" for key, value in self.settings]
        return combine_fingerprints([*of_models, *settings])

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickles a user's reward as a call that reloads it, since another process may fail to import its class."""
        if self._user_code and self._user_code.reload:
            return self._user_code.reload, (self._user_code.table,)
        return super().__reduce_ex__(protocol)


def combine_fingerprints(fingerprints: Iterable[str]) -> str:
    """Combines several fingerprints into one, whatever their order. A single hash is returned unchanged."""
    distinct = sorted({fingerprint for fingerprint in fingerprints if fingerprint})
    if not distinct:
        return ""
    if len(distinct) == 1 and distinct[0].isalnum():
        return distinct[0]
    return hashlib.sha256(repr(distinct).encode()).hexdigest()


def ratio_of_counts(rows: FloatArray) -> FloatArray:
    """Divides the numerator of each row by its denominator. A row with nothing to count gives 0."""
    numerators, denominators = rows.T
    return np.divide(numerators, denominators, out=np.zeros(len(rows)), where=denominators != 0)


def get_user_code(reward: Reward) -> UserCode | None:
    """Returns where a user's reward came from, or None for a built-in reward."""
    return reward._user_code


def needs_references(reward: Reward) -> bool:
    return "references" in reward.needs or "corpus" in reward.needs


def remote_models(reward: Reward) -> list[RemoteModel]:
    """Returns those of the reward's models that run on someone's server."""
    return [model for model in reward.models if isinstance(model, RemoteModel)]


def needed_columns(rewards: Iterable[Reward]) -> list[str]:
    """Returns the names of the columns of the data that any of these rewards reads."""
    needs: list[str] = []
    for reward in rewards:
        needs.extend(reward.needs)
    return column_names_in_needs(needs)
