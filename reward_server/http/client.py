"""The Python client of the reward service."""

import base64
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar
from urllib.parse import quote

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, ValidationError

from capcritic.common.completions import extract_for_references
from capcritic.common.completions.setting import Extract
from capcritic.common.errors import CapcriticWarning, RequestError, RewardError, SettingError
from capcritic.common.messages import Baseline, ScoreAnswer, ScoreItem, ScoreRequest, build_message
from capcritic.common.readers import CaptionData, read_references
from capcritic.common.readers.options import ReadOptions
from capcritic.common.readers.rows import Row
from capcritic.reward_server.http import bodies, limits
from capcritic.reward_server.http.bodies import SETS_PATH, EvaluateAnswer, ServiceInfo
from capcritic.reward_server.http.transport import Transport
from capcritic.reward_server.rewards.registry import SetTables
from capcritic.reward_server.rewards.user_rewards import is_user_reward
from capcritic.reward_server.sets.reading import (
    Images,
    collect_columns,
    find_row_photos,
    photos_by_id,
    references_by_id,
    with_kept_columns,
)
from capcritic.reward_server.sets.summary import SetSummary

_Answer = TypeVar("_Answer", bound=BaseModel)


class RewardClient:
    """A client for the server that `capcritic serve` runs. Several threads may share one client.

    A call is retried if the connection is lost or the server is overloaded. Every failure is a `CapcriticError`.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        deadline: float = 120,
        retries: int | None = 5,
    ) -> None:
        """Creates a client, which connects when it is first used.

        `deadline` is the number of seconds for one call with all its retries. With `retries=None`, a call is retried
        until its deadline. The keys default to the environment variables CAPCRITIC_API_KEY and CAPCRITIC_ADMIN_KEY.
        """
        self._transport = Transport(url, deadline, retries)
        admin_key = read_api_key("CAPCRITIC_ADMIN_KEY", admin_key)
        api_key = read_api_key("CAPCRITIC_API_KEY", api_key)
        # If there is only one key, it is sent with every call.
        self._api_key = api_key or admin_key
        self._admin_key = admin_key or api_key

    def score(
        self,
        items: Iterable[ScoreItem | Mapping[str, Any]],
        *,
        reference_set: str | None = None,
        rewards: Mapping[str, float] | None = None,
        baseline: Baseline | None = None,
        **fields: Any,
    ) -> ScoreAnswer:
        """Returns the rewards of each item's captions, and their advantages if there is a `baseline`.

        An item holds the captions of one image, as in `{"image_id": 42, "captions": ["a dog", "a cat"]}`. `rewards`
        gives each reward's weight, by name. Any other field of /v1/score can be a keyword too, as in `end_token=True`.
        """
        fields.update(items=list(items), reference_set=reference_set, rewards=rewards, baseline=baseline)
        set_fields = {name: value for name, value in fields.items() if value is not None}
        return self.answer(build_message(bodies.LimitedRequest, **set_fields))

    def answer(self, request: ScoreRequest) -> ScoreAnswer:
        """Sends a scoring request that is already built, and returns its answer."""
        content = self._transport.call("POST", "/v1/score", self._api_key, _serialize(request))
        answer = self._parse_answer(ScoreAnswer, content)

        caption_counts = [len(item.captions) for item in request.items]
        reward_counts = [len(item.rewards) for item in answer.items]
        if reward_counts != caption_counts:
            raise RewardError(f"{self._transport.url} did not answer with one reward for each caption.")
        return answer

    def create_set(
        self,
        references: CaptionData | None = None,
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
        """Uploads a reference set, and returns its summary, which has the set's name in `reference_set`.

        `references`, `split` and the keywords for reading them are the same as for `capcritic.evaluate`. If
        `references` is a path, the client reads the file, so the server needs no access to it.

        `images` is the photos' folder, or a dict of the photos by image id. With a dict, the set needs no references.
        `columns` names further columns of `references` to store, for the server's rewards that ask for them.

        A keyword with the name of a reward gives that reward's settings for this set, as in `hinge={"margin": 1}`.
        """
        built_in_settings = {}
        custom_settings = {}
        reading_keywords = {}
        for name, value in reading.items():
            if name in SetTables.model_fields:
                built_in_settings[name] = value
            elif is_user_reward(name):
                custom_settings[name] = value
            else:
                reading_keywords[name] = value
        column_names = [columns] if isinstance(columns, str) else columns
        options = with_kept_columns(ReadOptions.from_keywords(**reading_keywords), column_names, are_required=True)

        # The reader adds a line about what it read, and then any warnings.
        reader_messages: list[str] = []
        if references is None:
            data_fields: dict[str, Any] = {"images": photos_by_id(images)}
        else:
            rows = read_references(references, options, split, reader_messages)
            data_fields = _set_fields_from_rows(rows, references, images)

        request = build_message(
            bodies.NewSet,
            **data_fields,
            label=label,
            reference_separator="none",  # The reader has split the references already.
            extract=extract_for_references(options.extract),
            tokenizer=tokenizer,
            image_vectors=None if image_vectors is None else _encode_vectors(image_vectors),
            ranked_as=ranked_as,
            reward_settings=custom_settings or None,
            **built_in_settings,
        )
        content = self._transport.call(
            "POST", SETS_PATH, self._admin_key, _serialize(request), min_deadline_seconds=limits.SET_DEADLINE_SECONDS
        )
        summary = self._parse_answer(SetSummary, content)
        return summary.model_copy(update={"warnings": [*reader_messages[1:], *summary.warnings]})

    def list_sets(self) -> list[SetSummary]:
        """Returns a summary of each stored reference set. A damaged set is left out, with a warning."""
        content = self._transport.call("GET", SETS_PATH, self._api_key)
        set_list = self._parse_answer(bodies.SetList, content)
        for damaged_set in set_list.damaged:
            warnings.warn(damaged_set.detail, CapcriticWarning, stacklevel=2)
        return set_list.reference_sets

    def get_set(self, name: str) -> SetSummary:
        """Returns the summary of one reference set. Raises `RequestError` if there is no such set."""
        content = self._transport.call("GET", _path_of_set(name), self._api_key)
        return self._parse_answer(SetSummary, content)

    def delete_set(self, name: str) -> None:
        """Deletes a reference set. Raises `RequestError` if there is no such set, or if the server still needs it."""
        self._transport.call("DELETE", _path_of_set(name), self._admin_key)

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
        """Returns the corpus scores of `predictions`, a caption for each image id, against a stored reference set.

        If you have the references yourself, `capcritic.evaluate` does this without a server.
        """
        request = build_message(
            bodies.EvaluateRequest,
            predictions={str(image_id): caption for image_id, caption in predictions.items()},
            reference_set=reference_set,
            frozen_idf=frozen_idf,
            metrics=[metrics] if isinstance(metrics, str) else metrics,
            per_image=per_image,
            extract=extract,
        )
        content = self._transport.call("POST", "/v1/evaluate", self._api_key, _serialize(request))
        return self._parse_answer(EvaluateAnswer, content)

    def info(self) -> ServiceInfo:
        """Returns the server's versions, its default reference set, and the rewards that it serves."""
        content = self._transport.call("GET", "/v1/info", self._api_key)
        return self._parse_answer(ServiceInfo, content)

    def close(self) -> None:
        """Closes the client's connections. A `with` block does this when it ends."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _parse_answer(self, model: type[_Answer], content: bytes) -> _Answer:
        try:
            # Unknown fields are ignored, since a later version of the server may add some.
            return model.model_validate_json(content, extra="ignore")
        except ValidationError as error:
            raise RewardError(f"{self._transport.url} did not answer as capcritic does: {content[:80]!r}") from error


def read_api_key(variable: str, explicit_key: str | None = None) -> str | None:
    """Returns `explicit_key`, or else the key in an environment variable, or None if there is neither."""
    key = (explicit_key or os.environ.get(variable, "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise SettingError(f"{variable} goes in a header, so it must be printable ASCII.")
    return key or None


def _serialize(request: BaseModel) -> bytes:
    try:
        return request.model_dump_json(exclude_unset=True, exclude_none=True).encode()
    except ValueError as error:
        # This happens if a text has half of a surrogate pair, or if a photo's file no longer exists.
        raise RequestError(f"The request cannot be sent: {error}") from None


def _set_fields_from_rows(rows: Sequence[Row], source: CaptionData, images: Images | None) -> dict[str, Any]:
    """Returns the `references` of a new set, with any `columns` and `images`, for rows that were read from `source`."""
    references = references_by_id(rows)
    image_ids = list(references)
    fields: dict[str, Any] = {"references": references}

    columns = collect_columns(rows)
    if columns:
        fields["columns"] = {name: dict(zip(image_ids, values, strict=True)) for name, values in columns.items()}
    if images:
        fields["images"] = dict(zip(image_ids, find_row_photos(rows, source, images), strict=True))
    return fields


def _encode_vectors(vectors: Mapping[Any, ArrayLike]) -> dict[str, str]:
    """Returns each image's vector as little-endian float32 in base64, by image id."""
    encoded = {}
    for image_id, vector in vectors.items():
        array = np.asarray(vector, "<f4")
        if array.ndim != 1:
            raise RequestError(f"image_vectors.{image_id} has shape {array.shape}. Give one flat vector an image.")
        encoded[str(image_id)] = base64.b64encode(array.tobytes()).decode()
    return encoded


def _path_of_set(name_or_label: str) -> str:
    if not name_or_label:
        raise RequestError("A reference set's name or label cannot be empty.")
    # Dots are escaped too, or a label such as ".." would name another route.
    escaped = quote(name_or_label, safe="").replace(".", "%2E")
    return f"{SETS_PATH}/{escaped}"
