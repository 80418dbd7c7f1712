"""The Python client of the service."""

import base64
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, ValidationError

from capcritic.common.completions import extract_for_references
from capcritic.common.completions.setting import Extract
from capcritic.common.errors import CapcriticWarning, RequestError, RewardError, SettingError
from capcritic.common.messages import Baseline, ScoreAnswer, ScoreItem, ScoreRequest, checked
from capcritic.common.readers import Captions, read_references
from capcritic.common.readers.options import Reading
from capcritic.reward_server.http import bodies, limits
from capcritic.reward_server.http.bodies import SETS, EvaluateAnswer, ServiceInfo, require_set_name
from capcritic.reward_server.http.transport import Transport
from capcritic.reward_server.rewards.own import is_own
from capcritic.reward_server.rewards.registry import SetTables
from capcritic.reward_server.sets.reading import (
    Images,
    columns_of,
    keeping_columns,
    photos_by_id,
    photos_of,
    references_of,
)
from capcritic.reward_server.sets.summary import SetSummary

Answer = TypeVar("Answer", bound=BaseModel)


class RewardClient:
    """Calls `capcritic serve`. Threads may share one. Every failure is a `CapcriticError`."""

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        deadline: float = 120,
        retries: int | None = 5,
    ) -> None:
        """`deadline` is in seconds, for a call with all its retries. With `retries=None`, only it bounds them.

        The keys default to CAPCRITIC_API_KEY and CAPCRITIC_ADMIN_KEY.
        """
        self._transport = Transport(url, deadline, retries)
        admin_key, api_key = key_from("CAPCRITIC_ADMIN_KEY", admin_key), key_from("CAPCRITIC_API_KEY", api_key)
        self._key, self._admin_key = api_key or admin_key, admin_key or api_key

    def score(
        self,
        items: Iterable[ScoreItem | Mapping[str, Any]],
        *,
        reference_set: str | None = None,
        rewards: Mapping[str, float] | None = None,
        baseline: Baseline | None = None,
        **fields: Any,
    ) -> ScoreAnswer:
        """An item is such as `{"image_id": 42, "captions": ["a dog", "a cat"]}`. `fields` are the request's others."""
        fields |= {"items": list(items), "reference_set": reference_set, "rewards": rewards, "baseline": baseline}
        given = {key: value for key, value in fields.items() if value is not None}
        return self.answer(checked(bodies.LimitedRequest, **given))

    def answer(self, request: ScoreRequest) -> ScoreAnswer:
        answer = self._read(ScoreAnswer, self._transport.call("POST", "/v1/score", self._key, _json(request)))
        if [len(item.rewards) for item in answer.items] != [len(item.captions) for item in request.items]:
            raise RewardError(f"{self._transport.url} did not answer with one reward for each caption.")
        return answer

    def create_set(
        self,
        references: Captions | None = None,
        *,
        images: Images | None = None,
        label: str | None = None,
        split: str | None = None,
        tokenizer: str | None = None,
        image_vectors: Mapping[Any, ArrayLike] | None = None,
        ranked_as: str | None = None,
        columns: Sequence[str] = (),
        **reading: Any,
    ) -> SetSummary:
        """`references` and `reading` are as for `capcritic.evaluate`. A path is read here, not by the server.

        `images` are the photos' folder, or a dict of them by id. With a dict, the set needs no references.
        `columns` names further columns of `references` to store, for the server's rewards that ask for them.

        A keyword that is named as a reward has the settings that the set chooses for it, as in `hinge={"margin": 1}`.
        """
        tables = {name: reading.pop(name) for name in SetTables.model_fields if name in reading}
        user_tables = {name: reading.pop(name) for name in list(reading) if is_own(name)}
        told: list[str] = []
        options = keeping_columns(Reading.of(**reading), [columns] if isinstance(columns, str) else columns, True)
        content: dict[str, Any] = {}
        if references is not None:
            content["references"] = references_of(rows := read_references(references, options, split, told))
            for name, values in columns_of(rows).items():
                content.setdefault("columns", {})[name] = dict(zip(content["references"], values, strict=True))
            if images:
                content["images"] = dict(zip(content["references"], photos_of(rows, references, images), strict=True))
        else:
            content["images"] = photos_by_id(images)
        request = checked(
            bodies.NewSet,
            **content,
            label=label,
            reference_separator="none",
            extract=extract_for_references(options.extract),
            tokenizer=tokenizer,
            image_vectors=None if image_vectors is None else _as_base64(image_vectors),
            ranked_as=ranked_as,
            reward_settings=user_tables or None,
            **tables,
        )
        answer = self._transport.call("POST", SETS, self._admin_key, _json(request), limits.SET_SECONDS)
        summary = self._read(SetSummary, answer)
        return summary.model_copy(update={"warnings": [*told[1:], *summary.warnings]})

    def list_sets(self) -> list[SetSummary]:
        """Each damaged one is left out, with a warning."""
        found = self._read(bodies.SetList, self._transport.call("GET", SETS, self._key))
        for each in found.damaged:
            warnings.warn(each.detail, CapcriticWarning, stacklevel=2)
        return found.reference_sets

    def get_set(self, name: str) -> SetSummary:
        return self._read(SetSummary, self._transport.call("GET", f"{SETS}/{require_set_name(name)}", self._key))

    def delete_set(self, name: str) -> None:
        self._transport.call("DELETE", f"{SETS}/{require_set_name(name)}", self._admin_key)

    def evaluate(
        self,
        predictions: Mapping[Any, str],
        *,
        reference_set: str | None = None,
        frozen_idf: bool = False,
        metrics: Sequence[str] | None = None,
        per_image: bool = False,
        extract: Extract | None = None,
    ) -> EvaluateAnswer:
        """Corpus scores against a stored set. For references that you hold, `capcritic.evaluate` needs no server."""
        request = checked(
            bodies.EvaluateRequest,
            predictions={str(image_id): caption for image_id, caption in predictions.items()},
            reference_set=reference_set,
            frozen_idf=frozen_idf,
            metrics=[metrics] if isinstance(metrics, str) else metrics,
            per_image=per_image,
            extract=extract,
        )
        return self._read(EvaluateAnswer, self._transport.call("POST", "/v1/evaluate", self._key, _json(request)))

    def info(self) -> ServiceInfo:
        return self._read(ServiceInfo, self._transport.call("GET", "/v1/info", self._key))

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(self, kind: type[Answer], content: bytes) -> Answer:
        try:
            return kind.model_validate_json(content, extra="ignore")  # A later server may say more.
        except ValidationError as error:
            raise RewardError(f"{self._transport.url} did not answer as capcritic does: {content[:80]!r}") from error


def key_from(variable: str, given: str | None = None) -> str | None:
    key = (given or os.environ.get(variable, "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise SettingError(f"{variable} goes in a header, so it must be printable ASCII.")
    return key or None


def _json(request: BaseModel) -> bytes:
    try:
        return request.model_dump_json(exclude_unset=True, exclude_none=True).encode()
    except ValueError as error:  # Half a surrogate pair, or a photo that has gone.
        raise RequestError(f"The request cannot be sent: {error}") from None


def _as_base64(vectors: Mapping[Any, ArrayLike]) -> dict[str, str]:
    rows = {str(image_id): np.asarray(vector, "<f4") for image_id, vector in vectors.items()}
    if wrong := [image_id for image_id, row in rows.items() if row.ndim != 1]:
        raise RequestError(f"image_vectors.{wrong[0]} has shape {rows[wrong[0]].shape}. Give one flat vector an image.")
    return {image_id: base64.b64encode(row.tobytes()).decode() for image_id, row in rows.items()}
