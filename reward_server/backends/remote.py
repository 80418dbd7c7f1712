"""Rewards computed by a service."""

from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from threading import Semaphore
from typing import Any

from capcritic.common.batching import batches_by_weight, in_a_thread
from capcritic.common.errors import RequestError
from capcritic.common.messages import ScoreAnswer, ScoreItem, ScoreRequest
from capcritic.common.photos import Photo
from capcritic.common.readers.documents import table_of_pairs
from capcritic.reward_server.http import limits
from capcritic.reward_server.http.bodies import ServiceInfo
from capcritic.reward_server.http.client import RewardClient
from capcritic.reward_server.rewards.base import combined
from capcritic.reward_server.rewards.registry import built_in, canonical
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.reward_server.sets.stored_form import named

# JSON takes up to six bytes for a character.
_CHARACTERS_PER_REQUEST = limits.SCORE_BODY_BYTES // 8
_LEAST_PER_ITEM, _LEAST_PER_CAPTION = 1000, _CHARACTERS_PER_REQUEST // limits.CAPTIONS_PER_REQUEST
_REQUESTS_AT_ONCE = 2


class RemoteRewards:
    """Pins what the server was at first, so that one which comes back changed is an error and not another reward."""

    def __init__(self, url: str, wait_seconds: float, pinned: ServiceInfo | None = None) -> None:
        self._url, self._wait_seconds, self._pinned = url, wait_seconds, pinned
        self._client, self._turns = RewardClient(url, deadline=wait_seconds, retries=None), Semaphore(_REQUESTS_AT_ONCE)
        self._photos: dict[str, dict[str, Photo]] = {}
        self._only_photos: set[str] = set()

    @property
    def info(self) -> ServiceInfo:
        """What the service said of itself when it was first asked."""
        if self._pinned is None:
            self._pinned = self._client.info()
        return self._pinned

    def default_reward(self, reference_set: str | None) -> str | None:
        """None if the service has no set to choose by."""
        if name := reference_set or self.info.reference_set:
            return next(iter(self._client.answer(ScoreRequest(items=[], reference_set=name)).rewards or ()), None)
        return None

    def answer(self, request: ScoreRequest) -> ScoreAnswer:
        """One that is past the service's limits is sent in parts."""
        info = self.info
        request = self._with_photos(request)
        pins = {
            "reference_set": request.reference_set or info.reference_set,
            "scorer_version": info.scorer_version,
            "encoder": combined(info.fingerprints.get(canonical(name), "") for name in request.rewards) or None,
        }
        parts = [*batches_by_weight(request.items, _size, _CHARACTERS_PER_REQUEST)] or [[]]
        answers = [self._client.answer(request.model_copy(update={"items": items, **pins})) for items in parts]
        return answers[0].model_copy(update={"items": [item for answer in answers for item in answer.items]})

    def submit(self, request: ScoreRequest) -> Future[ScoreAnswer]:
        def in_turn() -> ScoreAnswer:
            with self._turns:
                return self.answer(request)

        return in_a_thread(in_turn)

    def upload(self, data: CaptionSet, label: str) -> str:
        """Its photos go with each request instead, since a training split's may be any size in all."""
        if data.references:
            name = self._create_set(named(replace(data, photos=())), label)
        else:
            self._only_photos.add(name := data.name)
        self._photos[name] = dict(zip(data.ids, data.photos, strict=False))
        return name

    def _with_photos(self, request: ScoreRequest) -> ScoreRequest:
        photos = self._photos.get(request.reference_set or "") or {}
        sends_photos = bool(photos) and any("photo" in built_in(name).needs for name in request.rewards)
        is_stored = request.reference_set not in self._only_photos
        if is_stored and not sends_photos:
            return request
        changes = [
            {"image": photos[item.image_id] if sends_photos else None, "image_id": item.image_id if is_stored else ""}
            for item in request.items
        ]
        items = [item.model_copy(update=each) for item, each in zip(request.items, changes, strict=True)]
        return request.model_copy(
            update={"items": items, "reference_set": request.reference_set if is_stored else None}
        )

    def _create_set(self, data: CaptionSet, label: str) -> str:
        with suppress(RequestError):  # One that is there already needs no upload, and no admin key.
            return self._client.get_set(data.name).reference_set
        return self._client.create_set(
            table_of_pairs(zip(data.ids, data.references, strict=True), "references"),
            label=label,
            reference_separator="none",
            extract=False,
            tokenizer=data.tokenizer,
            image_vectors=None if data.image_vectors is None else dict(zip(data.ids, data.image_vectors, strict=True)),
            ranked_as=data.ranked_as,
            **dict[str, Any](data.settings),
        ).reference_set

    def close(self) -> None:
        self._client.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteRewards, (self._url, self._wait_seconds, self._pinned)


def is_a_url(source: object) -> bool:
    return isinstance(source, str) and "://" in source


def _size(item: ScoreItem) -> int:
    texts = (item.image_id, *item.captions, item.baseline_caption or "", *(item.references or ()))
    photo = len(item.image.read()) // 5 if item.image else 0  # Base64 takes four bytes for three.
    columns = len(item.model_dump_json(include={"prompts", "columns"})) if item.prompts or item.columns else 0
    return max(sum(map(len, texts)) + photo + columns, _LEAST_PER_ITEM, _LEAST_PER_CAPTION * len(item.captions))
