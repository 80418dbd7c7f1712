"""Where an adapter's rewards come from: a service, or references held in this process."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from capcritic.common.batching import batches_by_weight
from capcritic.common.completions import Extract
from capcritic.common.console import say, tell
from capcritic.common.errors import SettingError, needs_extra
from capcritic.common.messages import AnswerItem
from capcritic.common.readers import Captions, read_references
from capcritic.common.readers.options import Reading, ReadingKeywords
from capcritic.common.tokenizer import AUTO
from capcritic.embedder.sentences import Embedder
from capcritic.reward_server.hinge.settings import HINGE, HingeSettings
from capcritic.reward_server.scorer import score
from capcritic.reward_server.service import limits
from capcritic.reward_server.service.client import RewardClient
from capcritic.reward_server.service.messages import ScoreItem, ScoreRequest
from capcritic.reward_server.service.parsing import checked
from capcritic.reward_server.sets import prepared
from capcritic.reward_server.sets.definition import SetDefinition, name_of, references_of, suited_tokenizer
from capcritic.reward_server.sets.summary import summarize

# JSON takes up to six bytes for a character.
_CHARACTERS_PER_REQUEST = limits.SCORE_BODY_BYTES // 8
_LEAST_CHARACTERS_PER_ITEM = 1000
_FOR_LOCAL_REFERENCES = ("split", "tokenizer", "hinge", "id_column", "photo_column", "reference_column", "encoding")


@dataclass(frozen=True, kw_only=True)
class Options:
    rewards: Mapping[str, float] = field(default_factory=lambda: {"cider": 1.0})
    end_token: bool = True
    bad_endings: Sequence[str] | None = None
    extract: Extract | None = None
    filler_penalty: bool = True
    reference_separator: str | None = None

    reference_set: str | None = None
    wait: float = 300

    split: str | None = None
    tokenizer: str | None = None
    hinge: Mapping[str, Any] | None = None
    id_column: str | None = None
    photo_column: str | None = None
    reference_column: str | Sequence[str] | None = None
    encoding: str | None = None

    @property
    def of_request(self) -> dict[str, Any]:
        return self._given(("rewards", "end_token", "bad_endings", "extract", "filler_penalty"))

    @property
    def reading(self) -> Reading:
        return Reading.of(**self._given(ReadingKeywords.__optional_keys__))

    def _given(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name, None)) is not None}


class RemoteSource:
    """Pins what first answered it, so that a server which comes back changed is an error and not another reward."""

    def __init__(self, url: str, options: Options) -> None:
        if local := [name for name in _FOR_LOCAL_REFERENCES if getattr(options, name) is not None]:
            raise SettingError(f"{local[0]}= is for local references. On a server, the reference set decides it.")
        self._url, self._options, self._client = url, options, RewardClient(url, deadline=options.wait, retries=None)
        self._pins: dict[str, Any] = {"reference_set": options.reference_set}

    def score(self, items: Sequence[ScoreItem]) -> list[AnswerItem]:
        answers = []
        for batch in batches_by_weight(items, _characters, _CHARACTERS_PER_REQUEST):
            answer = self._client.score(batch, **self._options.of_request, **self._pins)
            self._pins = answer.model_dump(include={"reference_set", "scorer_version", "encoder"})
            answers += answer.items
        return answers

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteSource, (self._url, self._options), {"_pins": self._pins}


class LocalSource:
    def __init__(self, references: Captions | SetDefinition, options: Options) -> None:
        if options.reference_set:
            raise SettingError("reference_set= names a set on a server, so it goes with a URL.")
        settings = checked(HingeSettings, **(options.hinge or {}))
        if settings.uses_images:
            raise SettingError("The similarity variant needs a set with image vectors, which a server holds.")
        if not isinstance(references, SetDefinition):
            told: list[str] = []
            by_id = references_of(read_references(references, options.reading, options.split, told))
            tell(*told)
            references = SetDefinition(by_id, suited_tokenizer(by_id, options.tokenizer or AUTO), settings.ranking)
        self._definition, self._options, stored = references, options, references.to_bytes()
        self._set = prepared.build(references, name_of(stored))
        for warning in summarize(references, self._set, len(stored)).warnings:
            say(f"Warning: {warning}")
        self._embedder = _embedder_for(settings) if HINGE in options.rewards else None
        if self._embedder:
            self._set = prepared.with_hinge(self._set, references, self._embedder)

    def score(self, items: Sequence[ScoreItem]) -> list[AnswerItem]:
        answers = []
        for batch in batches_by_weight(items, _characters, _CHARACTERS_PER_REQUEST):
            request = checked(ScoreRequest, items=batch, **self._options.of_request)
            answers += score(request, self._set, self._embedder).items
        return answers

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalSource, (self._definition, self._options)


def _characters(item: ScoreItem) -> int:
    return max(sum(map(len, (item.image_id, *item.captions, *(item.references or ())))), _LEAST_CHARACTERS_PER_ITEM)


def _embedder_for(settings: HingeSettings) -> Embedder:
    with needs_extra("train"):
        from capcritic.embedder.server import EmbeddingServer, load_sentence_encoder

    return EmbeddingServer(load_sentence_encoder(settings), cache_bytes=512 * limits.MIB)
