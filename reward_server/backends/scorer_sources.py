"""What answers a `Scorer`: references in this process, or a service."""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any

from capcritic.common.console import say, tell
from capcritic.common.errors import SettingError
from capcritic.common.matching import IdsByFile, Names
from capcritic.common.messages import ScoreAnswer, ScoreRequest
from capcritic.common.readers import read_references
from capcritic.common.readers.options import Reading, ReadingKeywords
from capcritic.common.tokenizer import AUTO, tokenizer_named
from capcritic.embedder.serving.models import ServerPlan
from capcritic.embedder.serving.server import ModelServer
from capcritic.reward_server.backends.remote import RemoteRewards
from capcritic.reward_server.rewards import calls, registry
from capcritic.reward_server.rewards.base import needed_columns
from capcritic.reward_server.rewards.default import LONG, default_reward
from capcritic.reward_server.rewards.language_check import require_readable
from capcritic.reward_server.rewards.own import Given, is_own
from capcritic.reward_server.rewards.traits import traits_of
from capcritic.reward_server.scoring.answers import score
from capcritic.reward_server.scoring.prepared_set import PreparedSet, prepare_set
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.reward_server.sets.reading import keeping_columns, photos_by_id, photos_if_wanted, set_of
from capcritic.reward_server.sets.summary import summarize

_OF_FILES = ReadingKeywords.__optional_keys__ - {"extract", "reference_separator"}
LOCAL_OPTIONS = {"split", "tokenizer", "images", "device", *registry.BUILT_IN, *_OF_FILES}


class RemoteSource:
    def __init__(self, url: Any, given: Iterable[Given] | None, options: Mapping[str, Any], _: Reading) -> None:
        if local := sorted(name for name in options if name in LOCAL_OPTIONS or is_own(name)):
            raise SettingError(f"{local[0]}= is for local references. On a server, its operator or the set decides it.")
        for each in given or ():
            if not isinstance(each, str):
                name = registry.name_of(each)
                raise SettingError(f"A service runs no code of its clients. Serve {name}, and give that name.")
            if not is_own(registry.name_of(each)):
                registry.built_in(each)
        self._service, self._reference_set = RemoteRewards(url, options.get("wait", 300)), options.get("reference_set")

    @cached_property
    def default_reward(self) -> str | None:
        return self._service.default_reward(self._reference_set)

    def id_of_file(self, path: str) -> str | None:
        """A service does not tell its ids."""
        return None

    def needs_of(self, name: str) -> Collection[str]:
        """Returns what a reward needs. Only the service knows that for its operator's own rewards."""
        if is_own(name):
            return self._service.info.needs.get(name, ())
        return registry.built_in(name).needs

    def answer(self, request: ScoreRequest) -> ScoreAnswer:
        return self._service.answer(request)


class LocalSource:
    def __init__(
        self, references: Any, given: Iterable[Given] | None, options: Mapping[str, Any], reading: Reading
    ) -> None:
        if "reference_set" in options:
            raise SettingError("reference_set= names a set on a server, so it goes with a URL.")
        tokenizer, images = tokenizer_named(options.get("tokenizer", AUTO)), options.get("images")
        tables = registry.tables_among(options)
        # The rewards that the user named are loaded first, since they say which columns to read.
        rewards = {} if given is None else registry.find_rewards(given, tables)
        reading = keeping_columns(reading, needed_columns(rewards.values()), are_required=False)
        told: list[str] = []
        rows = [] if references is None else read_references(references, reading, options.get("split"), told)
        if told:
            tell(*told)
        self._names = [Names(str(row.label), row.image or str(row.label)) for row in rows]
        can_choose = given is None and (rows or images)
        self.default_reward = default_reward([row.captions for row in rows]) if can_choose else None
        if given is None:
            rewards = registry.find_rewards([self.default_reward or LONG], tables)
        self._rewards = rewards
        for reward in rewards.values():
            calls.require_installed(reward)
        require_readable(rewards.values(), [row.captions for row in rows])
        needs = {need for reward in rewards.values() for need in reward.needs}
        if references is None:
            for name, reward in ((name, each) for name, each in rewards.items() if "corpus" in each.needs):
                raise SettingError(
                    f"{name} needs a corpus, since {traits_of(reward).corpus_reason}. Give Scorer all your references."
                )
            photos = photos_by_id(images)
            self._data = CaptionSet([*photos], (), [*photos.values()], tokenizer)
        else:
            self._data = set_of(rows, tokenizer, photos=photos_if_wanted(rows, references, images, "photo" in needs))
            for warning in summarize(self._data).warnings if "corpus" in needs else ():
                say(f"Warning: {warning}")
        self._plan = ServerPlan([*rewards.values()], options.get("device", "cpu"))
        # Where the first call may show that the default does not suit, no model is downloaded before it.
        self._ready = None if given is None and not self.default_reward else self._prepared()

    @cached_property
    def _ids_by_file(self) -> IdsByFile:
        return IdsByFile(self._names)

    def id_of_file(self, path: str) -> str | None:
        return self._ids_by_file.get(path)

    def needs_of(self, name: str) -> Collection[str]:
        return self._rewards[registry.canonical(name)].needs

    def answer(self, request: ScoreRequest) -> ScoreAnswer:
        self._ready = self._ready or self._prepared()
        return score(request, *self._ready)

    def _prepared(self) -> tuple[PreparedSet, ModelServer]:
        models = ModelServer(self._plan)
        return prepare_set(self._data, self._rewards, models), models
