"""What a reward is, and what it is given to score. Everything else reads these declarations, and names no reward."""

import hashlib
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel

from capcritic.common.batching import batches_by_weight
from capcritic.common.errors import RequestError
from capcritic.common.explanations import Explanation
from capcritic.common.photos import Photo
from capcritic.common.settings import Settings, validated
from capcritic.common.tokenizer import spaced_tokens_of_all
from capcritic.embedder.serving.models import Input, Model, Models
from capcritic.reward_server.sets.caption_set import CaptionSet

NEEDS = ("references", "corpus", "photo", "image_vectors")
Table = NDArray[np.float64]
Derived = TypeVar("Derived")
_CHARACTERS_IN_A_SLICE = 100_000


@dataclass(frozen=True)
class Batch:
    """Captions in one flat list. Every other list has an entry for each of them."""

    captions: list[str]
    completions: list[str]
    """The captions as they came, with any reasoning and tags."""
    image_ids: Sequence[str]
    data: CaptionSet
    numbers: NDArray[np.int64]
    """Of the images, in `data`."""
    ended: NDArray[np.bool_]
    models: Models
    photos: Sequence[Photo] = ()
    """Empty unless every caption has one."""
    end_token: bool = False
    request: BaseModel | None = None
    """Where a reward finds its `Options`."""
    _derived: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def references(self) -> list[list[str]]:
        if not self.data.references:
            raise RequestError('A reward read references that it was not given. Add "references" to its `needs`.')
        return [list((self.data.as_written or self.data.references)[number]) for number in self.numbers.tolist()]

    @cached_property
    def tokenized(self) -> list[str]:
        """By the set's tokenizer, with spaces between the tokens."""
        return spaced_tokens_of_all(self.captions, self.data.tokenizer)

    @cached_property
    def with_end_token(self) -> NDArray[np.bool_]:
        """Which captions get the end token. One with no words does not, or it would earn something for nothing."""
        if not self.end_token:
            return np.zeros_like(self.ended)
        return self.ended & np.array([bool(text.strip()) for text in self.tokenized], np.bool_)

    def derived(self, compute: Callable[..., Derived], *arguments: Hashable) -> Derived:
        """`compute(self, *arguments)`, worked out once, so that rewards can share it."""
        if (key := (compute, *arguments)) not in self._derived:
            self._derived[key] = compute(self, *arguments)
        return self._derived[key]

    def slices(self) -> Iterator[range]:
        """The captions' places, a few hundred at a time, for a reward whose vectors would not fit for them all."""
        references = self.data.references

        def characters(row: int) -> int:
            is_next_image = references and (row == 0 or self.numbers[row] != self.numbers[row - 1])
            return len(self.captions[row]) + (sum(map(len, references[self.numbers[row]])) if is_next_image else 10)

        parts = batches_by_weight(range(len(self.captions)), characters, _CHARACTERS_IN_A_SLICE)
        return (range(rows[0], rows[-1] + 1) for rows in parts)


class Reward:
    """A number for each caption, and a metric for a corpus. docs/own-rewards.md shows how to write one."""

    settings: Any = Settings()
    Settings: type[BaseModel] = Settings
    """Its table in a recipe, and its `--set` keys."""
    SetSettings: type[BaseModel] = Settings
    """Those of its settings that a stored set chooses for itself."""
    Options: type[BaseModel] = Settings
    """What a request chooses. Each is also a key of a recipe's `rl` table, and a keyword of `Scorer`."""
    options_in_training: ClassVar[Mapping[str, Any]] = {}
    """Those that `train` takes in place of their defaults."""
    title = ""
    """Its key among `evaluate`'s scores, if that is not its name."""
    why_a_corpus = "it is fitted to other images' captions"
    shares_state = False
    """A validation split is scored with the training split's state, and not with one of its own."""
    reads_tokens = True
    reads_sentences = False
    """Whether its models read each sentence apart, so a caption of too many scores as an empty one."""
    is_only_a_metric = False
    is_free = True
    """It needs no extra package, so unless it has models, a service offers it without being asked to."""

    def __init__(self, **settings: Any) -> None:
        self.settings = validated(self.Settings, settings, type(self).__name__)

    @property
    def needs(self) -> Collection[str]:
        """Any of `NEEDS`. A corpus is a whole set, which `prepare` fits its state to."""
        return ()

    @property
    def models(self) -> Sequence[Model]:
        """Those that it asks through `batch.models`. They run in the model server, and `score` in a scorer."""
        return ()

    @property
    def holds_the_text(self) -> bool:
        """Whether captions that are trained on it stay like people's. If not, training adds a KL term."""
        return "references" in self.needs

    @property
    def signed_as(self) -> str:
        """What a signature shows before its fingerprint, for a metric that papers cite with its model."""
        return ""

    def prepare(self, data: CaptionSet, models: Models) -> Any:
        """Called once for a set. What it gives is `score`'s state."""

    def recurring(self, data: CaptionSet) -> Iterable[tuple[Model, Iterable[Input]]]:
        """What `score` will ask its models about this set again and again. Training computes that during XE."""
        return ()

    def score(self, batch: Batch, state: Any) -> ArrayLike:
        """One number for each caption, which must not depend on the other captions."""
        raise NotImplementedError

    def parts(self, batch: Batch, state: Any) -> Mapping[str, ArrayLike]:
        """What its score is made of, to be shown beside it as `NAME.PART`."""
        return {}

    def explain(self, batch: Batch, state: Any) -> list[Explanation] | None:
        """One for each caption, if it can tell what they lack."""
        return None

    def fingerprint(self, of_models: Sequence[str]) -> str:
        """Changes whenever its numbers would, where the scorer's version and the set's name do not. May be empty."""
        return combined([*of_models, *(f"{key}={value!r}" for key, value in self.settings)])

    def statistics(self, batch: Batch, state: Any) -> Table:
        """A row for each caption, such that the sum of any rows is the row of those captions as a corpus."""
        return np.column_stack([self.score(batch, state), np.ones(len(batch.captions))])

    def from_statistics(self, rows: Table) -> Table:
        return rows[:, 0] / rows[:, 1]

    def require_installed(self) -> None:
        """Raises if a program that it runs is missing."""

    def check(self, data: CaptionSet, corpus: CaptionSet) -> None:
        """Raises, before any long work, if `data` cannot be scored with the state of `corpus`."""

    def warnings(self, batch: Batch, state: Any) -> list[str]:
        """Why its corpus score may not mean what a reader thinks. Raises if it would mean nothing."""
        return []

    def for_upload(self, asked: Mapping[str, Any], has_image_vectors: bool) -> Mapping[str, Any]:
        """The `SetSettings` that an uploaded set gets, in place of the server's, if it asks for these."""
        return asked

    @property
    def server_settings(self) -> dict[str, Any]:
        """Those that no set can change."""
        return self.settings.model_dump(mode="json", exclude={*self.SetSettings.model_fields})

    def with_settings(self, table: Mapping[str, Any], name: str) -> Self:
        if not table:
            return self
        changed = copy(self)
        changed.settings = validated(self.Settings, {**dict(self.settings), **table}, name)
        return changed


class SummedReward(Reward):
    """A reward whose corpus score comes from summed statistics, and is not the mean of its captions' scores."""

    needs = ("references",)

    def score(self, batch: Batch, state: Any) -> Table:
        return self.from_statistics(self.statistics(batch, state))


def combined(fingerprints: Iterable[str]) -> str:
    """One for several, whatever their order. A single hash stands for itself."""
    parts = sorted(set(filter(None, fingerprints)))
    is_a_hash = len(parts) == 1 and parts[0].isalnum()
    return parts[0] if is_a_hash else hashlib.sha256(repr(parts).encode()).hexdigest() if parts else ""


def needs_references(reward: Reward) -> bool:
    return "references" in reward.needs or "corpus" in reward.needs


def fingerprint_of(reward: Reward, by_model: Mapping[str, str]) -> str:
    return reward.fingerprint([by_model[model.key] for model in reward.models])
