"""The two sources that can answer a `Scorer`'s requests: references in this process, and a reward service.

Both classes have the same public members, so `Scorer` need not know which one it has.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from capcritic.common.console import say, say_with_warnings
from capcritic.common.errors import SettingError
from capcritic.common.matching import ImageIdIndex, ImageNames
from capcritic.common.messages import ScoreAnswer, ScoreRequest
from capcritic.common.readers import CaptionData, read_references
from capcritic.common.readers.options import ReadKeywords, ReadOptions
from capcritic.common.readers.rows import Row
from capcritic.common.tokenizer import AUTO, parse_tokenizer_name
from capcritic.embedder.serving.models import ServerPlan
from capcritic.embedder.serving.server import ModelServer
from capcritic.reward_server.backends.remote import RemoteRewards
from capcritic.reward_server.rewards import calls, registry
from capcritic.reward_server.rewards.base import needed_columns
from capcritic.reward_server.rewards.default import DEFAULT_FOR_LONG_REFERENCES, default_reward
from capcritic.reward_server.rewards.language_check import require_supported_language
from capcritic.reward_server.rewards.traits import get_traits
from capcritic.reward_server.rewards.user_rewards import RewardSpec, is_user_reward
from capcritic.reward_server.scoring.answers import score
from capcritic.reward_server.scoring.prepared_set import PreparedSet, prepare_set
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.reward_server.sets.photo_encoding import PhotoUse
from capcritic.reward_server.sets.reading import build_caption_set, photos_by_id, photos_if_wanted, with_kept_columns
from capcritic.reward_server.sets.summary import summarize

# The two options that are left out also apply to the text in a call, so they are useful with a service too.
_FILE_READ_OPTIONS = ReadKeywords.__optional_keys__ - {"extract", "reference_separator"}
LOCAL_OPTIONS = {"split", "tokenizer", "images", "device", *registry.BUILT_IN, *_FILE_READ_OPTIONS}
"""The options of `Scorer` that only apply when it scores in this process."""

_DEFAULT_WAIT_SECONDS = 300


class RemoteSource:
    """Answers requests by sending them to a reward service. `chosen_rewards` is None if the user chose no rewards."""

    photo_use: PhotoUse = "sent"

    def __init__(self, url: str, chosen_rewards: Iterable[RewardSpec] | None, options: Mapping[str, Any]) -> None:
        local_options = sorted(name for name in options if name in LOCAL_OPTIONS or is_user_reward(name))
        if local_options:
            raise SettingError(
                f"{local_options[0]}= is for local references. On a server, its operator or the set decides it."
            )
        if chosen_rewards is not None:
            _require_reward_names(chosen_rewards)

        self._service = RemoteRewards(url, options.get("wait", _DEFAULT_WAIT_SECONDS))
        self._reference_set = options.get("reference_set")

    @cached_property
    def default_reward(self) -> str | None:
        """The name of the service's default reward, or None if it has no reference set from which to choose one."""
        return self._service.default_reward(self._reference_set)

    def find_image_id(self, photo_path: str) -> str | None:
        """Returns None, because a service does not list its images."""
        return None

    def needs_of(self, name: str) -> Collection[str]:
        """Returns the inputs that a reward needs."""
        return self._service.needs_of(name)

    def answer(self, request: ScoreRequest) -> ScoreAnswer:
        return self._service.answer(request)


def _require_reward_names(rewards: Iterable[RewardSpec]) -> None:
    """Raises `SettingError` unless every reward is a name that a service could have."""
    for reward in rewards:
        name = registry.reward_name(reward)
        if not isinstance(reward, str):
            raise SettingError(f"A service runs no code of its clients. Serve {name}, and give that name.")
        if not is_user_reward(name):
            registry.get_built_in_reward(reward)  # This raises an error for a misspelt name.


class LocalSource:
    """Answers requests in this process. `chosen_rewards` is None if the user chose no rewards."""

    photo_use: PhotoUse = "scored here"
    default_reward: str | None
    """The name of the default reward, if the user chose no rewards and gave references or photos to choose it from."""

    def __init__(
        self,
        references: CaptionData | None,
        chosen_rewards: Iterable[RewardSpec] | None,
        options: Mapping[str, Any],
        reading: ReadOptions,
    ) -> None:
        if "reference_set" in options:
            raise SettingError("reference_set= names a set on a server, so it goes with a URL.")
        tokenizer = parse_tokenizer_name(options.get("tokenizer", AUTO))
        images = options.get("images")
        reward_settings = registry.settings_tables_in_keywords(options)

        # Rewards that the user chose are loaded before the references, because they say which columns to read.
        self._rewards = {} if chosen_rewards is None else registry.find_rewards(chosen_rewards, reward_settings)
        reading = with_kept_columns(reading, needed_columns(self._rewards.values()), are_required=False)
        rows = [] if references is None else _read_rows(references, reading, options.get("split"))
        references_by_image = [row.captions for row in rows]
        self._image_names = [ImageNames(str(row.label), row.image or str(row.label)) for row in rows]

        # The default reward is loaded after the references, because it depends on their length.
        self.default_reward = None
        if chosen_rewards is None:
            if rows or images:
                self.default_reward = default_reward(references_by_image)
            self._rewards = registry.find_rewards([self.default_reward or DEFAULT_FOR_LONG_REFERENCES], reward_settings)

        for reward in self._rewards.values():
            calls.require_installed(reward)
        require_supported_language(self._rewards.values(), references_by_image)

        if references is None:
            self._data = self._build_set_without_references(images, tokenizer)
        else:
            self._data = self._build_reference_set(rows, references, images, tokenizer)

        self._server_plan = ServerPlan(list(self._rewards.values()), options.get("device", "cpu"))
        self._prepared: tuple[PreparedSet, ModelServer] | None = None
        # With no chosen reward and nothing to base a default on, the first call may show that the fallback does not
        # suit the data. No model is downloaded until then.
        if chosen_rewards is not None or self.default_reward:
            self._prepared = self._load_models_and_prepare()

    def find_image_id(self, photo_path: str) -> str | None:
        """Returns the id that the references give to the photo at this path, or None if they lack that photo."""
        return self._ids_by_file.get(photo_path)

    def needs_of(self, name: str) -> Collection[str]:
        """Returns the inputs that a reward needs."""
        return self._rewards[registry.canonical_name(name)].needs

    def answer(self, request: ScoreRequest) -> ScoreAnswer:
        if self._prepared is None:
            self._prepared = self._load_models_and_prepare()
        prepared_set, models = self._prepared
        return score(request, prepared_set, models)

    @cached_property
    def _ids_by_file(self) -> ImageIdIndex:
        return ImageIdIndex(self._image_names)

    def _any_reward_needs(self, need: str) -> bool:
        return any(need in reward.needs for reward in self._rewards.values())

    def _build_set_without_references(self, images: Any, tokenizer: str) -> CaptionSet:
        """Returns a set that holds only the user's photos, if there are any."""
        for name, reward in self._rewards.items():
            if "corpus" in reward.needs:
                reason = get_traits(reward).corpus_reason
                raise SettingError(f"{name} needs a corpus, since {reason}. Give Scorer all your references.")

        photos = photos_by_id(images)
        return CaptionSet(ids=list(photos), references=(), photos=list(photos.values()), tokenizer=tokenizer)

    def _build_reference_set(
        self, rows: Sequence[Row], references: CaptionData, images: Any, tokenizer: str
    ) -> CaptionSet:
        """Returns the set that holds the rows.

        If a reward is fitted to the set, any warnings about the set are printed.
        """
        photos = photos_if_wanted(rows, references, images, self._any_reward_needs("photo"))
        data = build_caption_set(rows, tokenizer, photos=photos)
        if self._any_reward_needs("corpus"):
            for warning in summarize(data).warnings:
                say(f"Warning: {warning}")
        return data

    def _load_models_and_prepare(self) -> tuple[PreparedSet, ModelServer]:
        models = ModelServer(self._server_plan)
        return prepare_set(self._data, self._rewards, models), models


def _read_rows(references: CaptionData, reading: ReadOptions, split: str | None) -> list[Row]:
    """Reads the references, and prints any messages from the reader."""
    messages: list[str] = []
    rows = read_references(references, reading, split, messages)
    if messages:
        say_with_warnings(*messages)
    return rows
