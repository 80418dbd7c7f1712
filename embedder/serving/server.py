"""The model server: for each frozen model, one copy and one cache, shared by any number of threads."""

import hashlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from threading import Lock
from typing import Any

import numpy as np

from capcritic.common.batching import batches_by_weight
from capcritic.common.errors import CapcriticError, DataError, RequestError, RewardError, SettingError, needs_extra
from capcritic.embedder.serving.caches import EmbeddingCache, SharedVectors
from capcritic.embedder.serving.models import Input, Model, ServerPlan, Vectors, cache_key, opened, stacked

_PHOTOS_AT_ONCE, _PIXELS_AT_ONCE = 32, 64_000_000
Counter = Callable[[int, int], None]
"""Is told how many inputs were in the caches, and how many were not."""


class ModelServer:
    def __init__(self, plan: ServerPlan, count_lookups: Counter = lambda hits, misses: None) -> None:
        models = {model.key: model for reward in plan.rewards for model in reward.models}
        plan = replace(plan, device=device_named(plan.device)) if models else plan
        shares = sum(model.cache_share for model in models.values())
        self._served = {
            key: _Served(model, replace(plan, cache_mib=plan.cache_mib * model.cache_share // shares), count_lookups)
            for key, model in models.items()
        }
        self.plan = replace(plan, fingerprints={key: served.fingerprint for key, served in self._served.items()})

    def encode(self, model: Model, inputs: Sequence[Input], recurring: Sequence[Input] = ()) -> Vectors:
        return self.encode_by_key(model.key, inputs, recurring)

    def encode_by_key(self, key: str, inputs: Sequence[Input], recurring: Sequence[Input]) -> Vectors:
        if key not in self._served:
            raise RewardError(f"A reward asked {key}, which is not among the `models` that it declares.")
        return self._served[key].encode(_Request(inputs, recurring))

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelServer, (self.plan,)


NO_MODELS = ModelServer(ServerPlan(()))


def device_named(name: str) -> str:
    """A user's model may do without torch, and then `auto` is the CPU."""
    if name.lower() == "cpu" or (name.lower() == "auto" and find_spec("torch") is None):
        return "cpu"
    with needs_extra("models"):
        from capcritic.embedder.devices import choose_device

    return str(choose_device(name))


def with_fingerprints(plan: ServerPlan) -> ServerPlan:
    """Loads the models here, once, so that they are downloaded as the user, and a wrong one fails at the start."""
    return replace(plan, fingerprints=ModelServer(replace(plan, device="cpu")).plan.fingerprints)


@dataclass(frozen=True)
class _Request:
    inputs: Sequence[Input]
    recurring: Sequence[Input]
    answer: Future[Vectors] = field(default_factory=Future)


class _Served:
    """Requests that arrive while the model is busy are answered together, so none ever waits for a timer."""

    def __init__(self, model: Model, plan: ServerPlan, count_lookups: Counter) -> None:
        try:
            self._loaded = model.load(plan.device)
            self.fingerprint = str(model.fingerprint(self._loaded))
        except CapcriticError:
            raise
        except Exception as error:
            raise SettingError(f"{model!r} failed in `load` or `fingerprint`: {error!r}") from error
        if plan.fingerprints.get(model.key, self.fingerprint) != self.fingerprint:
            raise RewardError(f"The {model.title} {model!r} has changed since the run began.")
        self._model, self._plan, self._count_lookups = model, plan, count_lookups
        self._cache = EmbeddingCache(plan.cache_mib * 2**20 // plan.replicas)
        self._shared: SharedVectors | None = None
        self._waiting: deque[_Request] = deque()
        self._turn = Lock()

    def encode(self, request: _Request) -> Vectors:
        self._waiting.append(request)
        with self._turn:
            if not request.answer.done():
                self._answer([self._waiting.popleft() for _ in range(len(self._waiting))])
        return request.answer.result()

    def _answer(self, requests: list[_Request]) -> None:
        try:
            rows = self._rows_for(requests)
            asked = [(*request.inputs, *request.recurring) for request in requests]
            answers = [stacked(self._model, [rows[cache_key(each)] for each in own]) for own in asked]
        except Exception as error:  # Whatever it is, the other threads are waiting to hear of it.
            if len(requests) > 1:  # One caller's damaged photo must fail no other.
                for request in requests:
                    self._answer([request])
            elif isinstance(error, CapcriticError):
                requests[0].answer.set_exception(RequestError(str(error)) if isinstance(error, DataError) else error)
            else:
                requests[0].answer.set_exception(RewardError(f"The {self._model.title} failed: {error!r}"))
            return
        for request, answer in zip(requests, answers, strict=True):
            request.answer.set_result(answer)

    def _rows_for(self, requests: list[_Request]) -> dict[str, Vectors]:
        recurring = {cache_key(each): each for request in requests for each in request.recurring}
        asked = {cache_key(each): each for request in requests for each in request.inputs} | recurring
        rows = {key: row for key in asked if (row := self._cache.get(key)) is not None}
        computed: dict[str, Vectors] = {}
        if asked and self._plan.shared and self._plan.cache_mib and not self._shared:
            computed = self._compute(dict([next(iter(asked.items()))]))  # One row shows the shape of all.
            shape = None if self._model.is_ragged else next(iter(computed.values())).shape
            key, name = self._model.key, self.fingerprint
            # A user's weights may stay while their code changes, and one encoder gives sentences' rows and words'.
            if shape is None or not key.startswith("capcritic."):
                name = hashlib.sha256(f"{key} {name}".encode()).hexdigest()
            self._shared = SharedVectors(self._plan.shared, name, shape, self._plan.cache_mib * 2**20)
        if self._shared:
            rows |= self._shared.get([key for key in recurring if key not in rows and key not in computed])
        computed |= self._compute({key: each for key, each in asked.items() if key not in rows and key not in computed})
        self._count_lookups(len(rows), len(computed))
        if self._shared:
            self._shared.put({key: row for key, row in computed.items() if key in recurring})
        for key, row in (rows := rows | computed).items():
            self._cache.put(key, row, key in recurring)
        return rows

    def _compute(self, inputs: Mapping[str, Input]) -> dict[str, Vectors]:
        def pixels(pair: tuple[str, Any]) -> int:
            is_text = isinstance(pair[1], str | tuple)
            return 0 if is_text else max(pair[1].width * pair[1].height, _PIXELS_AT_ONCE // _PHOTOS_AT_ONCE)

        rows: dict[str, Vectors] = {}
        for part in batches_by_weight(((key, opened(each)) for key, each in inputs.items()), pixels, _PIXELS_AT_ONCE):
            keys, values = zip(*part, strict=True)
            given: Any = self._model.encode(self._loaded, list(values))
            given = given.detach().float().cpu() if hasattr(given, "detach") else given
            found = [*map(np.asarray, given)] if self._model.is_ragged else np.atleast_1d(np.asarray(given, np.float32))
            if len(found) != len(keys) or not all(np.isfinite(row).all() for row in found):
                raise RewardError(f"The {self._model.title} must give a row of finite numbers for each input.")
            rows |= zip(keys, found, strict=True)
        return rows
