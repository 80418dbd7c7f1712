"""A set of images, with any references, photos and further columns of the data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from capcritic.common.batching import batches_by_weight
from capcritic.common.errors import RequestError
from capcritic.common.photos import Photo
from capcritic.common.tokenizer import TRAINING_TOKENIZER, spaced_tokens_batch
from capcritic.embedder.serving.models import Vectors
from capcritic.reward_server.kernels.ngrams import Ngrams, count_ngrams
from capcritic.reward_server.sets.packed import IdIndex, PackedList

Derived = TypeVar("Derived")
_CHARACTERS_TOKENIZED_AT_ONCE = 100_000


@dataclass(frozen=True, eq=False, repr=False)
class CaptionSet:
    """An immutable set of images. An image's number is its index in `ids`, and in each other list of the set."""

    ids: Sequence[str] = ()
    references: Sequence[Sequence[str]] = ()
    """The reference captions of each image. The list is empty for a set of photos alone."""
    photos: Sequence[Photo] = ()
    tokenizer: str = TRAINING_TOKENIZER
    image_vectors: Vectors | None = None
    """A vector for each image, which the hinge reward's similarity variant compares captions with."""
    as_written: Sequence[Sequence[str]] = ()
    """The references as the data spells them, if `references` were respelt in the captioner's tokens."""
    columns: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """The columns of the data that rewards ask for, by name. Each column has a JSON value for each image."""
    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The settings that this set chooses for itself, by reward."""
    ranked_as: str | None = None
    """The name of another set, whose prepared state this set reuses for rewards with the trait `shares_state`.

    For example, a validation set names its training set here.
    """
    name: str = ""
    """The hash of the set's content, once it has been stored or published."""
    is_from_a_request: bool = False
    """Whether the set holds the references that one request brought. Its ids are then only labels."""
    _derived: dict[Any, Any] = field(default_factory=dict)

    @classmethod
    def from_references(
        cls, references: Mapping[str, Sequence[str]], tokenizer: str = TRAINING_TOKENIZER, **fields: Any
    ) -> Self:
        """Makes a set from the references of each image, by id."""
        return cls(list(references), list(references.values()), tokenizer=tokenizer, **fields)

    def derived(self, compute: Callable[..., Derived], *arguments: str) -> Derived:
        """Returns `compute(data, *arguments)` and caches it, so that several rewards can share one result."""
        key = (compute, *arguments)
        result = self._derived.get(key)
        if result is None:
            result = compute(self, *arguments)
            self._derived[key] = result
        return result

    @property
    def cached_results(self) -> list[Any]:
        """Everything that `derived` has cached."""
        return list(self._derived.copy().values())

    def forget_tokenized(self) -> None:
        """Frees the tokenized references, which take far more memory than the arrays that are made from them."""
        self._derived.pop((_tokenized,), None)

    def packed(self) -> Self:
        """Returns the same set in flat arrays, which Ray's actors share without a copy."""
        self.derived(_index)
        # A copy, since another thread may be adding to the cache.
        cached = self._derived.copy()
        packed_fields: dict[str, Any] = {
            "ids": PackedList(self.ids, str),
            "references": PackedList(self.references, list),
            "as_written": PackedList(self.as_written, list),
            "photos": self._packed_photos(),
            "columns": {name: PackedList(values, _unchanged) for name, values in self.columns.items()},
            "_derived": {key: value for key, value in cached.items() if not isinstance(value, CaptionSet | list)},
        }
        return replace(self, **packed_fields)

    def _packed_photos(self) -> Sequence[Photo]:
        # An uploaded photo is bytes, which `PackedList` cannot hold.
        if any(photo.content for photo in self.photos):
            return self.photos
        return PackedList(self.photos, Photo._make)

    @property
    def trial_captions(self) -> list[str]:
        """Two captions of the first image, to try a reward on before long work.

        One caption is empty, because a sampled caption may be empty too.
        """
        return [self.references[0][0] if self.references else "a photo", ""]

    @property
    def tokenized(self) -> list[str]:
        """Every reference of every image in one list, with a space between the tokens."""
        return self.derived(_tokenized)

    @property
    def image_starts(self) -> NDArray[np.int64]:
        """Offsets into `tokenized`: image `i` has the references from `image_starts[i]` to `image_starts[i + 1]`."""
        return self.derived(_image_starts)

    @property
    def ngrams(self) -> Ngrams:
        """The n-gram counts of each reference, with the end token as its last word."""
        return self.derived(_ngrams)

    def image_numbers(self, image_ids: Sequence[str]) -> NDArray[np.int64]:
        """Returns the number of each of these images. Raises `RequestError` if one is not in the set."""
        try:
            return self.derived(_index).image_numbers(image_ids)
        except KeyError as error:
            image_id = error.args[0]
            place = f"reference set {self.name}" if self.name else "the set"
            raise RequestError(f"Image {image_id:.80} is not in {place}, with ids such as {self.ids[0]!r}.") from None

    def column(self, name: str, numbers: Sequence[int]) -> list[Any]:
        """Returns these images' values of a column. Raises `RequestError` if the set does not have the column."""
        if name not in self.columns:
            raise RequestError(f"A reward asks for the column {name!r:.80}, which the data does not have.")
        return [self.columns[name][number] for number in numbers]


def _tokenized(data: CaptionSet) -> list[str]:
    tokenized = []
    for texts in batches_by_weight(chain.from_iterable(data.references), len, _CHARACTERS_TOKENIZED_AT_ONCE):
        tokenized.extend(spaced_tokens_batch(texts, data.tokenizer))
    return tokenized


def _image_starts(data: CaptionSet) -> NDArray[np.int64]:
    return np.cumsum([0, *map(len, data.references)], dtype=np.int64)


def _ngrams(data: CaptionSet) -> Ngrams:
    all_ended = np.ones(data.image_starts[-1], np.bool_)
    return count_ngrams(data.tokenized, all_ended)


def _index(data: CaptionSet) -> IdIndex:
    return IdIndex(data.ids)


def _unchanged(value: Any) -> Any:
    return value
