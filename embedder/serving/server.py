"""The model server, which holds one copy and one cache of each frozen model, and can be called from any thread."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np

from capcritic.common.batching import batches_by_weight
from capcritic.common.errors import CapcriticError, DataError, RequestError, RewardError, SettingError, needs_extra
from capcritic.common.files import default_cache
from capcritic.embedder.questions.question import Question
from capcritic.embedder.serving.memory_cache import EmbeddingCache
from capcritic.embedder.serving.models import (
    Input,
    Model,
    RemoteModel,
    ServerPlan,
    Vectors,
    cache_key,
    open_model_input,
    stack_output_rows,
)
from capcritic.embedder.serving.shared_cache import SharedVectorCache
from capcritic.embedder.serving.usage import Usage

# These bound the memory that decoded photos take.
_MAX_PHOTOS_PER_BATCH = 32
_MAX_PIXELS_PER_BATCH = 64_000_000
_BYTES_PER_MIB = 2**20

LookupCallback = Callable[[int, int], None]
"""A function that is called with the number of cache hits and the number of cache misses in each batch."""


class ModelServer:
    """A `Models` that loads and runs every model of the plan's rewards in this process."""

    def __init__(self, plan: ServerPlan, count_lookups: LookupCallback = lambda hits, misses: None) -> None:
        models: dict[str, Model] = {}
        for reward in plan.rewards:
            for model in reward.models:
                models[model.key] = model
        # Resolving the device may import torch, which only a local model needs.
        if not all(isinstance(model, RemoteModel) for model in models.values()):
            plan = replace(plan, device=resolve_device_name(plan.device))

        total_shares = sum(model.cache_share for model in models.values())
        self._served: dict[str, _ServedModel | _ConnectedModel] = {}
        for key, model in models.items():
            if isinstance(model, RemoteModel):
                self._served[key] = _ConnectedModel(model, plan)
                continue
            cache_mib = plan.cache_mib * model.cache_share // total_shares
            self._served[key] = _ServedModel(model, replace(plan, cache_mib=cache_mib), count_lookups)

        fingerprints = {key: served.fingerprint for key, served in self._served.items()}
        self.plan = replace(plan, fingerprints=fingerprints)

    def encode(self, model: Model, inputs: Sequence[Input], recurring: Sequence[Input] = ()) -> Vectors:
        return self.encode_by_key(model.key, inputs, recurring)

    def encode_by_key(self, key: str, inputs: Sequence[Input], recurring: Sequence[Input]) -> Vectors:
        """Runs the model with this key, and returns its output for each of `inputs` and then each of `recurring`."""
        if key not in self._served:
            raise RewardError(f"A reward asked {key}, which is not among the `models` that it declares.")
        return self._served[key].encode(_Request(inputs, recurring))

    def usage(self, key: str) -> Usage:
        """Returns what the remote model with this key has cost so far."""
        served = self._served[key]
        assert isinstance(served, _ConnectedModel)
        return served.usage

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the plan. Unpickling loads the models again, and checks their fingerprints."""
        return ModelServer, (self.plan,)


NO_MODELS = ModelServer(ServerPlan(rewards=()))


def resolve_device_name(name: str) -> str:
    """Resolves and checks the name of a device.

    A user's model may not need torch, and if torch is not installed, `auto` means the CPU.
    """
    if name.lower() == "cpu":
        return "cpu"
    if name.lower() == "auto" and find_spec("torch") is None:
        return "cpu"

    with needs_extra("models"):
        from capcritic.embedder.devices import choose_device

    return str(choose_device(name))


def with_fingerprints(plan: ServerPlan) -> ServerPlan:
    """Returns the plan with its models' fingerprints filled in.

    This loads each model once in the calling process. So any download is made as the user, and a wrong model fails at
    the start.
    """
    server = ModelServer(replace(plan, device="cpu"))
    return replace(plan, fingerprints=server.plan.fingerprints)


@dataclass(frozen=True)
class _Request:
    """One call of `encode`, and the future that receives its output."""

    inputs: Sequence[Input]
    recurring: Sequence[Input]
    output: Future[Vectors] = field(default_factory=Future)


def _require_expected_fingerprint(model: Model, fingerprint: str, plan: ServerPlan) -> None:
    if plan.fingerprints.get(model.key, fingerprint) != fingerprint:
        raise RewardError(f"The {model.title} {model!r} has changed since the run began.")


def _error_for_caller(model: Model, error: Exception) -> CapcriticError:
    if isinstance(error, DataError):  # The bad data, such as a damaged photo, came with the request.
        return RequestError(str(error))
    if isinstance(error, CapcriticError):
        return error
    return RewardError(f"The {model.title} failed: {error!r}")


class _ConnectedModel:
    """The client of one remote model. Requests go straight to it, since it has its own queue and cache."""

    def __init__(self, model: RemoteModel, plan: ServerPlan) -> None:
        cache_folder = plan.shared if isinstance(plan.shared, Path) else default_cache()
        self._model = model
        self._client = model.connect(cache_folder, plan.replicas)
        self.fingerprint = model.fingerprint(self._client)
        _require_expected_fingerprint(model, self.fingerprint, plan)

    @property
    def usage(self) -> Usage:
        return self._model.usage(self._client)

    def encode(self, request: _Request) -> Vectors:
        try:
            rows: Any = self._model.encode(self._client, [*request.inputs, *request.recurring])
        except Exception as error:
            raise _error_for_caller(self._model, error) from None
        return stack_output_rows(self._model, rows)


class _ServedModel:
    """One loaded model with its caches.

    Requests that arrive while the model is busy are run together as its next batch, so no request waits for a timer.
    """

    def __init__(self, model: Model, plan: ServerPlan, count_lookups: LookupCallback) -> None:
        try:
            self._loaded = model.load(plan.device)
            self.fingerprint = str(model.fingerprint(self._loaded))
        except CapcriticError:
            raise
        except Exception as error:
            raise SettingError(f"{model!r} failed in `load` or `fingerprint`: {error!r}") from error

        _require_expected_fingerprint(model, self.fingerprint, plan)

        self._model = model
        self._plan = plan
        self._count_lookups = count_lookups
        self._memory_cache = EmbeddingCache(plan.cache_mib * _BYTES_PER_MIB // plan.replicas)
        # The shared cache is opened once the shape of a row is known.
        self._shared_cache: SharedVectorCache | None = None
        self._queue: deque[_Request] = deque()
        self._lock = Lock()

    def encode(self, request: _Request) -> Vectors:
        """Queues the request and returns its output. Whichever thread gets the lock runs every queued request."""
        self._queue.append(request)
        with self._lock:
            if not request.output.done():
                queued_requests = [self._queue.popleft() for _ in range(len(self._queue))]
                self._run_batch(queued_requests)
        return request.output.result()

    def _run_batch(self, requests: list[_Request]) -> None:
        """Sets a result or an exception on each request's future."""
        try:
            rows = self._look_up_or_compute(requests)
            outputs = [self._assemble_output(request, rows) for request in requests]
        except Exception as error:  # Other threads are waiting, so every kind of error must reach a future.
            if len(requests) == 1:
                requests[0].output.set_exception(_error_for_caller(self._model, error))
                return
            # Each request is retried alone, so that one caller's damaged photo does not fail the other callers.
            for request in requests:
                self._run_batch([request])
            return

        for request, output in zip(requests, outputs, strict=True):
            request.output.set_result(output)

    def _assemble_output(self, request: _Request, rows: Mapping[str, Vectors]) -> Vectors:
        all_inputs = chain(request.inputs, request.recurring)
        return stack_output_rows(self._model, [rows[cache_key(model_input)] for model_input in all_inputs])

    def _look_up_or_compute(self, requests: list[_Request]) -> dict[str, Vectors]:
        """Returns the row of each distinct input by its cache key, and updates the caches.

        A row comes from memory, or else from the shared cache (if the input is recurring), or else from the model.
        """
        recurring = _by_cache_key(chain.from_iterable(request.recurring for request in requests))
        all_inputs = _by_cache_key(chain.from_iterable(request.inputs for request in requests)) | recurring

        cached_rows: dict[str, Vectors] = {}
        for key in all_inputs:
            row = self._memory_cache.get(key)
            if row is not None:
                cached_rows[key] = row

        computed_rows: dict[str, Vectors] = {}
        uses_shared_cache = self._plan.shared and self._plan.cache_mib
        if all_inputs and uses_shared_cache and self._shared_cache is None:
            # One row is computed first, because the shared cache needs to know the shape of a row.
            first_key = next(iter(all_inputs))
            computed_rows = self._compute({first_key: all_inputs[first_key]})
            self._shared_cache = self._open_shared_cache(computed_rows[first_key].shape)

        def is_missing(key: str) -> bool:
            return key not in cached_rows and key not in computed_rows

        if self._shared_cache is not None:
            cached_rows |= self._shared_cache.get([key for key in recurring if is_missing(key)])
        missing_inputs = {key: model_input for key, model_input in all_inputs.items() if is_missing(key)}
        computed_rows |= self._compute(missing_inputs)
        self._count_lookups(len(cached_rows), len(computed_rows))

        if self._shared_cache is not None:
            self._shared_cache.put({key: row for key, row in computed_rows.items() if key in recurring})
        rows = cached_rows | computed_rows
        for key, row in rows.items():
            self._memory_cache.put(key, row, is_recurring=key in recurring)
        return rows

    def _open_shared_cache(self, row_shape: tuple[int, ...]) -> SharedVectorCache:
        assert self._plan.shared is not None
        model = self._model

        # In two cases the fingerprint does not identify the outputs. A user may change their model's code and keep its
        # weights. And the ragged word model has the same fingerprint as the sentence model with the same encoder.
        cache_name = self.fingerprint
        is_built_in = model.key.startswith("capcritic.")
        if model.is_ragged or not is_built_in:
            cache_name = hashlib.sha256(f"{model.key} {self.fingerprint}".encode()).hexdigest()

        shape = None if model.is_ragged else row_shape
        return SharedVectorCache(self._plan.shared, cache_name, shape, self._plan.cache_mib * _BYTES_PER_MIB)

    def _compute(self, inputs: Mapping[str, Input]) -> dict[str, Vectors]:
        """Runs the model on the inputs, and returns their rows under the same keys."""
        # This is a generator, so that photos are decoded one batch at a time.
        opened_inputs = ((key, open_model_input(model_input)) for key, model_input in inputs.items())

        rows: dict[str, Vectors] = {}
        for batch in batches_by_weight(opened_inputs, _pixel_cost, _MAX_PIXELS_PER_BATCH):
            keys, batch_inputs = zip(*batch, strict=True)
            rows.update(zip(keys, self._call_model(list(batch_inputs)), strict=True))
        return rows

    def _call_model(self, inputs: list[Any]) -> Iterable[Vectors]:
        """Returns the model's output as numpy rows. Raises `RewardError` unless each input got a finite row."""
        output: Any = self._model.encode(self._loaded, inputs)
        if hasattr(output, "detach"):  # This recognizes a torch tensor without importing torch.
            output = output.detach().float().cpu()

        rows: list[Vectors] | Vectors
        if self._model.is_ragged:
            rows = [np.asarray(row) for row in output]
        else:
            rows = np.atleast_1d(np.asarray(output, np.float32))

        if len(rows) != len(inputs) or not all(np.isfinite(row).all() for row in rows):
            raise RewardError(f"The {self._model.title} must give a row of finite numbers for each input.")
        return rows


def _by_cache_key(inputs: Iterable[Input]) -> dict[str, Input]:
    return {cache_key(model_input): model_input for model_input in inputs}


def _pixel_cost(keyed_input: tuple[str, Any]) -> int:
    """Returns how much of `_MAX_PIXELS_PER_BATCH` an opened input uses up. A text or a question costs 0."""
    _, opened_input = keyed_input
    if isinstance(opened_input, str | tuple | Question):
        return 0
    min_cost = _MAX_PIXELS_PER_BATCH // _MAX_PHOTOS_PER_BATCH
    return max(opened_input.width * opened_input.height, min_cost)
