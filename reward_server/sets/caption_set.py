"""A set of images, which may have references and photos, and the rewards that are prepared for it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from capcritic.common.batching import batches_by_weight
from capcritic.common.errors import RequestError, SettingError
from capcritic.common.photos import Photo
from capcritic.common.tokenizer import TRAINING_TOKENIZER, spaced_tokens_of_all
from capcritic.embedder.serving.models import Models, Vectors
from capcritic.reward_server.kernels.ngrams import Ngrams, count_ngrams
from capcritic.reward_server.sets.packed import IdIndex, Packed

if TYPE_CHECKING:
    from capcritic.reward_server.rewards.base import Reward

Derived = TypeVar("Derived")
_CHARACTERS_AT_ONCE = 100_000


@dataclass(frozen=True, eq=False, repr=False)
class CaptionSet:
    """Immutable. An image's number is its place in `ids`, and in each list that the set has."""

    ids: Sequence[str] = ()
    references: Sequence[Sequence[str]] = ()
    photos: Sequence[Photo] = ()
    tokenizer: str = TRAINING_TOKENIZER
    image_vectors: Vectors | None = None
    as_written: Sequence[Sequence[str]] = ()
    """The references as the data has them, where `references` are respelt."""
    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """By reward, the settings that this set chooses for itself."""
    ranked_as: str | None = None
    """The set whose state it uses for rewards that share theirs, as a validation split uses the training split's."""
    name: str = ""
    is_from_a_request: bool = False
    """Then its ids are only labels."""
    rewards: Mapping[str, tuple["Reward", Any]] = field(default_factory=dict)
    """Those that it is prepared for, each with its state."""
    _derived: dict[Any, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, references: Mapping[str, Sequence[str]], tokenizer: str = TRAINING_TOKENIZER, **fields: Any) -> Self:
        return cls(list(references), list(references.values()), tokenizer=tokenizer, **fields)

    def derived(self, compute: Callable[..., Derived], *arguments: str) -> Derived:
        """`compute(self, *arguments)`, worked out once, so that rewards can share it."""
        key = (compute, *arguments)
        if (found := self._derived.get(key)) is None:
            found = self._derived[key] = compute(self, *arguments)
        return found

    def prepared(self, rewards: Mapping[str, "Reward"], models: Models, like: "CaptionSet | None" = None) -> Self:
        """With these rewards too. `like` is the set that it is ranked as."""
        held = dict(self.rewards)
        for name, given in rewards.items():
            reward = given.with_settings(self.settings.get(name, {}), name)
            if "image_vectors" in reward.needs and self.image_vectors is None:
                raise SettingError(f"With these settings, {name} needs a set that was created with image_vectors.")
            held[name] = like.rewards[name] if like and reward.shares_state else (reward, reward.prepare(self, models))
        self._derived.pop((_tokenized,), None)  # Strings take far more room than the arrays that are made from them.
        return replace(self, rewards=held)

    def packed(self) -> Self:
        """The same in flat arrays alone."""
        self.derived(_index)
        references, as_written = Packed(self.references, list), Packed(self.as_written, list)
        lists: dict[str, Any] = {"ids": Packed(self.ids, str), "photos": self._packed_photos()}
        arrays = {key: each for key, each in self._derived.copy().items() if not isinstance(each, CaptionSet | list)}
        return replace(self, references=references, as_written=as_written, _derived=arrays, **lists)

    def _packed_photos(self) -> Sequence[Photo]:
        """Uploaded ones are bytes, which JSON cannot hold."""
        return self.photos if any(photo.content for photo in self.photos) else Packed(self.photos, Photo._make)

    @property
    def trial_captions(self) -> list[str]:
        """For the first image, to try a reward on before any long work. A sample can be empty."""
        return [self.references[0][0] if self.references else "a photo", ""]

    @property
    def tokenized(self) -> list[str]:
        """Every reference, one image's after another's, as tokens with spaces between them."""
        return self.derived(_tokenized)

    @property
    def image_starts(self) -> NDArray[np.int64]:
        """Image `i` has the references from `image_starts[i]` up to `image_starts[i + 1]`."""
        return self.derived(_image_starts)

    @property
    def ngrams(self) -> Ngrams:
        """Of each reference, with the end token as its last word."""
        return self.derived(_ngrams)

    @property
    def nbytes(self) -> int:
        """The size of the arrays that were made for its rewards."""
        return _nbytes([*self._derived.copy().values(), *self.rewards.values()], set())

    def numbers_of(self, image_ids: Sequence[str]) -> NDArray[np.int64]:
        try:
            return self.derived(_index).numbers_of(image_ids)
        except KeyError as error:
            image, example, place = error.args[0], self.ids[0], f"reference set {self.name}" if self.name else "the set"
            raise RequestError(f"Image {image:.80} is not in {place}, with ids such as {example!r}.") from None


def _tokenized(data: CaptionSet) -> list[str]:
    parts = batches_by_weight(chain.from_iterable(data.references), len, _CHARACTERS_AT_ONCE)
    return [text for part in parts for text in spaced_tokens_of_all(part, data.tokenizer)]


def _image_starts(data: CaptionSet) -> NDArray[np.int64]:
    return np.cumsum([0, *map(len, data.references)], dtype=np.int64)


def _ngrams(data: CaptionSet) -> Ngrams:
    return count_ngrams(data.tokenized, np.ones(data.image_starts[-1], np.bool_))


def _index(data: CaptionSet) -> IdIndex:
    return IdIndex(data.ids)


def _nbytes(value: Any, seen: set[int]) -> int:
    if id(value) in seen or isinstance(value, type):
        return 0
    seen.add(id(value))
    parts = value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values()
    return value.nbytes if isinstance(value, np.ndarray) else sum(_nbytes(part, seen) for part in parts)
