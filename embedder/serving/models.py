"""What a frozen model is, and how a reward asks one. No torch, so that scorers stay light."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from capcritic.common.batching import batches_by_weight
from capcritic.common.deadline import check_deadline
from capcritic.common.errors import needs_extra
from capcritic.common.photos import Photo
from capcritic.common.settings import Settings

Input = str | tuple[str, ...] | Photo
Vectors = NDArray[np.float32]
"""A row for each input. All rows of one model have one shape, unless it `is_ragged`."""
Precision = Literal["float32", "float16", "int8"]
_PHOTOS_PER_SLICE = 8
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


class TextReader(NamedTuple):
    name: str
    setting: str
    """The setting that names the model."""
    multilingual: str
    """A model that could take its place for other languages."""


class Model(Settings):
    """A frozen model that a reward asks. Its fields say which one, and only the model server loads it."""

    title: ClassVar[str] = "model"
    is_ragged: ClassVar[bool] = False
    """Its rows are arrays of any shape. They come in an array of objects."""
    cache_share: ClassVar[int] = 1
    """Its part of the cache, beside the other models' shares."""
    characters_per_slice: ClassVar[int] = 32_000
    """About a second's work on a CPU. The service lets other callers in after this much."""

    def load(self, device: str) -> Any:
        """Gives whatever `encode` needs, as `loaded`."""
        raise NotImplementedError

    def encode(self, loaded: Any, inputs: list[Any]) -> ArrayLike:
        """A row of numbers for each text, pair of texts or PIL image. A row must not depend on the other inputs."""
        raise NotImplementedError

    def fingerprint(self, loaded: Any) -> str:
        """A hash of the weights. Cached rows are used only while it stays the same."""
        raise NotImplementedError

    @property
    def reads_text_as(self) -> TextReader | None:
        """For a transformers model, whose tokenizer shows which languages it reads."""
        return None

    @property
    def key(self) -> str:
        """Equal for models that one copy can serve."""
        return f"{type(self).__module__}.{self!r}"


class Models(Protocol):
    def encode(self, model: Model, inputs: Sequence[Input], recurring: Sequence[Input] = ()) -> Vectors:
        """A row for each input, then for each of `recurring`, such as references, which are cached for longest."""


@dataclass(frozen=True)
class ServerPlan:
    """All that it takes to start a model server, or to start it again."""

    rewards: Sequence[Any]
    """Those whose `models` it runs. A user's reward brings their code with it."""
    device: str = "cpu"
    cache_mib: int = 512
    """Of all replicas together."""
    replicas: int = 1
    shared: Path | str | None = field(default=None, repr=False)
    """A folder, or Redis's URL, where up to as much again of the recurring rows is kept for other servers."""
    fingerprints: Mapping[str, str] = field(default_factory=dict)
    """By a model's key. A server that would load other weights refuses to start."""


@dataclass(frozen=True)
class SlicedModels:
    """Asks in slices, so that other callers get their turn during a long request."""

    models: Models

    def encode(self, model: Model, inputs: Sequence[Input], recurring: Sequence[Input] = ()) -> Vectors:
        parts, start = [], 0
        for part in batches_by_weight([*inputs, *recurring], partial(weight_of, model), model.characters_per_slice):
            check_deadline()  # A model cannot be interrupted.
            first_recurring = max(len(inputs) - start, 0)
            parts.append(self.models.encode(model, part[:first_recurring], part[first_recurring:]))
            start += len(part)
        return joined(parts)


def weight_of(model: Model, given: Input) -> int:
    """Its part of a slice, in characters."""
    return model.characters_per_slice // _PHOTOS_PER_SLICE if isinstance(given, Photo) else len(cache_key(given)) + 10


def cache_key(given: Input) -> str:
    """A text is its own key. Other keys start with a null, so a text that does too is quoted."""
    if isinstance(given, str) and not given.startswith("\0"):
        return given
    return f"\0{given.digest if isinstance(given, Photo) else repr(given)}"


def opened(given: Input) -> Any:
    """A photo as an upright PIL image in RGB. Text stays as it is."""
    if not isinstance(given, Photo):
        return given
    with needs_extra("models"):
        from capcritic.embedder.images.files import open_image

    return open_image(given)


def stacked(model: Model, rows: Sequence[Vectors]) -> Vectors:
    return np.fromiter(rows, object, len(rows)) if model.is_ragged else np.array(rows, np.float32)


def joined(parts: Iterable[Vectors]) -> Vectors:
    """An empty part does not know the shape of a row."""
    return np.concatenate([part for part in parts if len(part)] or [np.zeros(0, np.float32)])
