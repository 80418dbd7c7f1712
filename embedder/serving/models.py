"""Defines `Model`, a frozen model that a reward uses, and `Models`, the interface through which a reward calls it.

This module does not import torch, so that the scorer processes stay small.
"""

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
from capcritic.embedder.questions.question import Question
from capcritic.embedder.serving.usage import Usage

Input = str | tuple[str, ...] | Photo | Question
"""One input of a model: a text, a tuple of texts (such as a premise and a hypothesis), a photo, or a question."""
Vectors = NDArray[np.float32]
"""A model's outputs, with one row for each input. All rows have the same shape, unless the model `is_ragged`."""
Precision = Literal["float32", "float16", "int8"]

MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_PHOTOS_PER_SLICE = 8
_OVERHEAD_CHARACTERS_PER_TEXT = 10


class TextModelInfo(NamedTuple):
    """What the language check needs to know about a transformers model that reads text."""

    name: str
    """The model's name on the hub, or its folder."""
    setting: str
    """The setting that names the model, such as `critic.encoder`."""
    multilingual: str
    """The model to suggest when this model cannot read the references' language."""


class Model(Settings):
    """A frozen model that a reward uses, such as a text encoder or an image classifier.

    To add one, subclass this and implement `load`, `fingerprint` and `encode`:

        class Embedder(capcritic.Model):
            name: str = "sentence-transformers/all-MiniLM-L6-v2"

            def load(self, device):
                return SentenceTransformer(self.name, device=device)

            def fingerprint(self, loaded):
                return "1"  # Change this whenever the outputs change, or return a hash of the weights.

            def encode(self, loaded, inputs):
                return loaded.encode(inputs)

    List an instance in your reward's `models`, and call it from `score` with
    `batch.models.encode(self.models[0], batch.captions)`. Do not call the three methods yourself. The model server
    does that: it loads the model once for all rewards, batches concurrent requests, and caches the outputs.

    An instance is an immutable pydantic model that is sent between processes. So its fields should only say which model
    to load. The weights belong in the object that `load` returns.
    """

    title: ClassVar[str] = "model"
    """What error messages call the model, as in "The model failed"."""
    is_ragged: ClassVar[bool] = False
    """Whether the outputs differ in shape, as with one vector for each token. Rewards then get an object array."""
    cache_share: ClassVar[int] = 1
    """The model's share of the server's cache, relative to the other models' shares."""
    characters_per_slice: ClassVar[int] = 32_000
    """How much text the model encodes in about a second on a CPU.

    The service splits a long request into slices of this size, and serves other clients between them.
    """

    def load(self, device: str) -> Any:
        """Loads the model onto `device`, such as "cpu" or "cuda", and returns it.

        The result can be any object. It is passed to `fingerprint` and `encode` as `loaded`.
        """
        raise NotImplementedError

    def encode(self, loaded: Any, inputs: list[Any]) -> ArrayLike:
        """Returns one row of finite numbers for each input, as a list, a numpy array or a torch tensor.

        The inputs are what the reward passed: texts, tuples of texts, or photos, which arrive as upright PIL images in
        RGB. A row must depend only on its own input, because rows are cached and requests are batched together. The
        server never calls this from two threads at once.
        """
        raise NotImplementedError

    def fingerprint(self, loaded: Any) -> str:
        """Returns a string that changes whenever the model's outputs do, such as a version or a hash of the weights.

        Cached outputs are reused, also by later runs, for as long as the fingerprint and the fields stay the same. The
        fingerprint must not depend on the device or the process.
        """
        raise NotImplementedError

    @property
    def text_model_info(self) -> TextModelInfo | None:
        """The transformers model whose tokenizer shows which languages this model reads. None skips that check."""
        return None

    @property
    def key(self) -> str:
        """The model's identity, made from its class and its fields. Models with the same key share one loaded copy."""
        return f"{type(self).__module__}.{self!r}"


class RemoteModel(Model):
    """A model that runs on someone's server, where every call may cost money.

    Its client limits, retries and caches the calls. So the model server calls `encode` from many threads at once, and
    a slow call is never hedged with a second one.
    """

    cache_share = 0

    def connect(self, cache_folder: Path, replicas: int) -> Any:
        """Returns the client, which the other methods get as `loaded`. Each of `replicas` processes has one."""
        raise NotImplementedError

    def usage(self, loaded: Any) -> Usage:
        """Returns what the client's calls have cost so far."""
        raise NotImplementedError


class Models(Protocol):
    """A client of the model server. A reward gets its client as `batch.models`."""

    def encode(self, model: Model, inputs: Sequence[Input], recurring: Sequence[Input] = ()) -> Vectors:
        """Returns the model's output for each of `inputs`, followed by its output for each of `recurring`.

        Pass as `recurring` the inputs that later calls will repeat, such as references. They are cached for longest.
        """


@dataclass(frozen=True)
class ServerPlan:
    """Everything that is needed to start or restart a model server."""

    rewards: Sequence[Any]
    """The rewards whose `models` the server runs. A user's reward carries the code of its models with it."""
    device: str = "cpu"
    cache_mib: int = 512
    """The total size of the in-memory caches of all replicas, in MiB."""
    replicas: int = 1
    shared: Path | str | None = field(default=None, repr=False)
    """The folder or Redis URL of a cache that other servers share. It holds up to `cache_mib` of recurring rows."""
    fingerprints: Mapping[str, str] = field(default_factory=dict)
    """The expected fingerprint for each model's key. A server that loads different weights refuses to start."""


@dataclass(frozen=True)
class SlicedModels:
    """A `Models` that splits a long request into slices, so that other callers are served between them."""

    models: Models

    def encode(self, model: Model, inputs: Sequence[Input], recurring: Sequence[Input] = ()) -> Vectors:
        if isinstance(model, RemoteModel):  # Its callers do not take turns, so there is no one to make way for.
            return self.models.encode(model, inputs, recurring)

        all_inputs = [*inputs, *recurring]
        slices = batches_by_weight(all_inputs, partial(slice_cost, model), model.characters_per_slice)

        outputs = []
        start = 0
        for input_slice in slices:
            check_deadline()  # A model cannot be interrupted, so the deadline is checked between slices.
            first_recurring = max(len(inputs) - start, 0)
            outputs.append(self.models.encode(model, input_slice[:first_recurring], input_slice[first_recurring:]))
            start += len(input_slice)
        return concatenate_outputs(outputs)


def slice_cost(model: Model, model_input: Input) -> int:
    """Returns how much of the model's `characters_per_slice` one input uses up."""
    if isinstance(model_input, Photo):
        return model.characters_per_slice // _PHOTOS_PER_SLICE
    if isinstance(model_input, Question):
        return len(model_input.text) + _OVERHEAD_CHARACTERS_PER_TEXT
    return len(cache_key(model_input)) + _OVERHEAD_CHARACTERS_PER_TEXT


def cache_key(model_input: Input) -> str:
    """Returns the key under which an input's output is cached.

    A text is its own key. All other keys start with a null character, so a text that starts with a null character is
    quoted.
    """
    if isinstance(model_input, str) and not model_input.startswith("\0"):
        return model_input
    if isinstance(model_input, Photo):
        return f"\0{model_input.digest}"
    if isinstance(model_input, Question):
        return f"\0?{model_input.key}"
    return f"\0{model_input!r}"


def shard_key(model_input: Input) -> str:
    """Returns the key that decides which replica gets an input. Questions about one photo all go to one replica."""
    if isinstance(model_input, Question) and (model_input.photo or model_input.context):
        return model_input.prefix_key
    return cache_key(model_input)


def open_model_input(model_input: Input) -> Any:
    """Returns a photo as an upright PIL image in RGB, and any other input unchanged."""
    if not isinstance(model_input, Photo):
        return model_input
    with needs_extra("models"):
        from capcritic.embedder.images.files import open_image

    return open_image(model_input)


def stack_output_rows(model: Model, rows: Sequence[Vectors]) -> Vectors:
    """Stacks a model's rows into one array, which is an object array if the model is ragged."""
    if model.is_ragged:
        return np.fromiter(rows, object, len(rows))
    return np.array(rows, np.float32)


def concatenate_outputs(outputs: Iterable[Vectors]) -> Vectors:
    """Concatenates the outputs of several calls. Empty outputs are left out, because they lack the shape of a row."""
    non_empty = [output for output in outputs if len(output)]
    if not non_empty:
        return np.zeros(0, np.float32)
    return np.concatenate(non_empty)
