"""The back end that sends requests to a reward service over HTTP."""

import re
from collections.abc import Collection
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from threading import Semaphore
from typing import Any

from capcritic.common.batching import batches_by_weight, run_in_daemon_thread
from capcritic.common.errors import RequestError
from capcritic.common.messages import SET_NAME_PATTERN, ScoreAnswer, ScoreItem, ScoreRequest
from capcritic.common.readers.documents import table_from_pairs
from capcritic.reward_server.backends.shared import merge_answers
from capcritic.reward_server.http import limits
from capcritic.reward_server.http.bodies import ServiceInfo
from capcritic.reward_server.http.client import RewardClient
from capcritic.reward_server.rewards.base import combine_fingerprints
from capcritic.reward_server.rewards.needs import column_names_in_needs
from capcritic.reward_server.rewards.registry import canonical_name, get_built_in_reward, has_fixed_needs
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.reward_server.sets.stored_form import with_content_name

# JSON takes up to six bytes for one character, and the rest is left for keys and punctuation.
_MAX_CHARACTERS_PER_REQUEST = limits.MAX_SCORE_BODY_BYTES // 8
# Even a tiny item or caption counts as this long, so that a request also stays within the service's other limits.
_MIN_CHARACTERS_PER_ITEM = 1000
_MIN_CHARACTERS_PER_CAPTION = _MAX_CHARACTERS_PER_REQUEST // limits.MAX_CAPTIONS_PER_REQUEST
_MIN_CHARACTERS_PER_CONTINUATION = _MAX_CHARACTERS_PER_REQUEST // limits.MAX_CONTINUATIONS_PER_REQUEST + 1
# Base64 takes four bytes for every three, so five bytes of a photo fit in the eight that a character is allowed.
_PHOTO_BYTES_PER_CHARACTER = 5
_MAX_CONCURRENT_REQUESTS = 2


class RemoteRewards:
    """Scores requests on a reward service, and retries a failing service for up to `wait_seconds`.

    Every request is pinned to the reference set, scorer version and models that the service first reported, or that
    `pinned` describes. If the service restarts with anything else, the result is an error and not a different reward.
    """

    def __init__(self, url: str, wait_seconds: float, pinned: ServiceInfo | None = None) -> None:
        self._url = url
        self._wait_seconds = wait_seconds
        self._pinned_info = pinned
        self._client = RewardClient(url, deadline=wait_seconds, retries=None)
        self._request_slots = Semaphore(_MAX_CONCURRENT_REQUESTS)
        # The sets that were passed to `upload`, by name. Their photos and columns are sent with each request.
        self._local_sets: dict[str, CaptionSet] = {}
        # A set without references is never sent, so the service does not know these names.
        self._photo_only_sets: set[str] = set()
        # A label may move to another set in the middle of a run, so it is pinned to the set that it first stood for.
        self._pinned_names: dict[str, str] = {}

    @property
    def info(self) -> ServiceInfo:
        """The service's description of itself, from the first time that it was asked."""
        if self._pinned_info is None:
            self._pinned_info = self._client.info()
        return self._pinned_info

    def needs_of(self, name: str) -> Collection[str]:
        """Returns the inputs that one of the service's rewards needs. The service is asked only if it has to be."""
        if has_fixed_needs(name):
            return get_built_in_reward(name).needs
        return self.info.needs.get(canonical_name(name), ())

    def default_reward(self, reference_set: str | None) -> str | None:
        """Returns the service's default reward for a set, or for the service's own set if `reference_set` is None.

        Returns None if the service has no set from which to choose a default.
        """
        set_name = reference_set or self.info.reference_set
        if not set_name:
            return None

        # When a request names no rewards, the answer says which rewards the service chose.
        answer = self._client.answer(ScoreRequest(items=[], reference_set=set_name))
        if not answer.rewards:
            return None
        return next(iter(answer.rewards))

    def answer(self, request: ScoreRequest) -> ScoreAnswer:
        """Scores a request and waits for the answer. A request over the service's size limits is sent in parts."""
        info = self.info
        request = self._attach_local_inputs(request)

        fingerprints = [info.fingerprints.get(canonical_name(name), "") for name in request.rewards]
        pinned_fields = {
            "reference_set": self._pinned_name(request.reference_set) or info.reference_set,
            "scorer_version": info.scorer_version,
            "encoder": combine_fingerprints(fingerprints) or None,
        }

        batches = list(batches_by_weight(request.items, _size_in_characters, _MAX_CHARACTERS_PER_REQUEST))
        if not batches:
            batches.append([])  # An empty request is still sent, so that the service checks it.

        answers = []
        for items in batches:
            part = request.model_copy(update={"items": items, **pinned_fields})
            answers.append(self._client.answer(part))
        return merge_answers(answers)

    def _pinned_name(self, name_or_label: str | None) -> str | None:
        if name_or_label is None or re.fullmatch(SET_NAME_PATTERN, name_or_label):
            return name_or_label
        if name_or_label not in self._pinned_names:
            self._pinned_names[name_or_label] = self._client.get_set(name_or_label).reference_set
        return self._pinned_names[name_or_label]

    def submit(self, request: ScoreRequest) -> Future[ScoreAnswer]:
        """Starts scoring a request in another thread, and returns a future for its answer."""

        def wait_for_slot_and_answer() -> ScoreAnswer:
            with self._request_slots:
                return self.answer(request)

        return run_in_daemon_thread(wait_for_slot_and_answer)

    def upload(self, data: CaptionSet, label: str) -> str:
        """Stores a set's references on the service, and returns the name that requests must use for the set.

        The photos are not uploaded, because there is no bound on the total size of a training split's photos. The
        photos and the columns stay in this process, and each request carries those that it needs.
        """
        if data.references:
            without_photos = with_content_name(replace(data, photos=(), columns={}))
            set_name = self._get_or_create_set(without_photos, label)
        else:
            set_name = data.name
            self._photo_only_sets.add(set_name)
        self._local_sets[set_name] = data
        return set_name

    def close(self) -> None:
        self._client.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the address and the pinned information. The copy opens its own connections."""
        return RemoteRewards, (self._url, self._wait_seconds, self._pinned_info)

    def _attach_local_inputs(self, request: ScoreRequest) -> ScoreRequest:
        """Returns the request with each item's photo and columns, as far as a reward needs them.

        If the request's set was never sent to the service, the set's name is removed.
        """
        data = self._local_sets.get(request.reference_set or "")
        if data is None:
            return request
        needs = [need for name in request.rewards for need in self.needs_of(name)]
        sends_photos = bool(data.photos) and "photo" in needs
        column_names = column_names_in_needs(needs)
        service_has_set = request.reference_set not in self._photo_only_sets
        if service_has_set and not sends_photos and not column_names:
            return request

        items = []
        numbers = data.image_numbers([item.image_id for item in request.items]).tolist()
        for item, number in zip(request.items, numbers, strict=True):
            columns = {name: data.column(name, [number] * len(item.captions)) for name in column_names}
            inputs = {
                "image": data.photos[number] if sends_photos else None,
                "columns": columns or None,
                # The service would look an id up in its own default set.
                "image_id": item.image_id if service_has_set or not self.info.reference_set else "",
            }
            items.append(item.model_copy(update=inputs))

        set_name = request.reference_set if service_has_set else None
        return request.model_copy(update={"items": items, "reference_set": set_name})

    def _get_or_create_set(self, data: CaptionSet, label: str) -> str:
        # A set that the service already has needs no upload, and so no admin key.
        with suppress(RequestError):
            return self._client.get_set(data.name).reference_set

        references = table_from_pairs(zip(data.ids, data.references, strict=True), "references")
        image_vectors = None
        if data.image_vectors is not None:
            image_vectors = dict(zip(data.ids, data.image_vectors, strict=True))
        reward_settings: dict[str, Any] = dict(data.settings)

        summary = self._client.create_set(
            references,
            label=label,
            reference_separator="none",
            extract=False,
            tokenizer=data.tokenizer,
            image_vectors=image_vectors,
            ranked_as=data.ranked_as,
            **reward_settings,
        )
        return summary.reference_set


def is_service_url(source: object) -> bool:
    return isinstance(source, str) and "://" in source


def _size_in_characters(item: ScoreItem) -> int:
    """Returns how much of a request's budget of characters an item uses."""
    texts = [item.image_id, *item.captions, item.baseline_caption or ""]
    texts.extend(item.references or ())
    size = sum(map(len, texts))

    if item.image:
        size += len(item.image.read()) // _PHOTO_BYTES_PER_CHARACTER
    if item.prompts or item.columns or item.choices:
        size += len(item.model_dump_json(include={"prompts", "columns", "choices"}))
    return max(
        size,
        _MIN_CHARACTERS_PER_ITEM,
        _MIN_CHARACTERS_PER_CAPTION * len(item.captions),
        _MIN_CHARACTERS_PER_CONTINUATION * item.continuation_count(),
    )
