"""What the routes do, apart from HTTP."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version

from capcritic.common.completions import Extract
from capcritic.common.deadline import Deadline
from capcritic.common.errors import CapcriticError, RequestError, RewardError
from capcritic.common.tokenizer import tokenizer_for
from capcritic.reward_server.hinge.settings import HINGE, RankingSettings
from capcritic.reward_server.rewards import REWARDS, find_reward
from capcritic.reward_server.scorer import SCORER_VERSION
from capcritic.reward_server.service import limits
from capcritic.reward_server.service.catalog import Catalog, LoadedSet, Pool
from capcritic.reward_server.service.corpus import evaluate_corpus
from capcritic.reward_server.service.lanes import Lanes
from capcritic.reward_server.service.limits import Refusal, workload_of
from capcritic.reward_server.service.messages import (
    EncoderInfo,
    EvaluateAnswer,
    EvaluateRequest,
    NewSet,
    ScoreAnswer,
    ScoreItem,
    ScoreRequest,
    ServiceInfo,
)
from capcritic.reward_server.service.new_sets import definition_of
from capcritic.reward_server.service.parsing import parse
from capcritic.reward_server.sets.definition import SetDefinition
from capcritic.reward_server.sets.prepared import without_frequencies
from capcritic.reward_server.sets.store import SetStore
from capcritic.reward_server.sets.summary import SetSummary

_QUICK_BYTES, _QUICK_WORK = 256 * 1024, 2_000_000
_LEAST_HINGE_WEIGHT = 64
_READY_SECONDS = 3
_NO_SET = (
    "There is no reference set, and {}. Start the server with --references FILE. Or POST "
    '{{"references": {{"ID": ["a caption", ...], ...}}}} with all your images to /v1/reference-sets, and send the name '
    'that it answers as "reference_set".'
)


@dataclass(frozen=True)
class ServiceSettings:
    tokenizer: str
    hinge: RankingSettings
    encoder: EncoderInfo | None
    most_sets: int
    extract: Extract = True
    """For requests that do not say."""


class RewardService:
    def __init__(self, settings: ServiceSettings, store: SetStore, pool: Pool, check_embedder: Callable[[], None]):
        self.settings, self.lanes = settings, Lanes()
        self.catalog = Catalog(store, pool, self.lanes, settings.most_sets)
        self._checks = (self.catalog.check, pool.check, check_embedder)
        stand_in = without_frequencies(tokenizer_for([], settings.tokenizer))
        self._no_set = LoadedSet(SetDefinition({}, settings.tokenizer), stand_in, pool.scorer_for(stand_in), 0)

    async def start(self, default: SetDefinition | None, label: str | None) -> None:
        """Do now whatever would make the first request slow."""
        compiled = dict.fromkeys(REWARDS.keys() - {HINGE}, 1.0)
        self._no_set.score(ScoreRequest(items=[ScoreItem(captions=["a"], references=["a"])], rewards=compiled))
        if default:
            summary = await self.catalog.create(default, label, as_default=True)
            await self.catalog.get(summary.reference_set, ranked=self.settings.encoder is not None)

    def info(self) -> ServiceInfo:
        return ServiceInfo(
            version=version("capcritic"),
            scorer_version=SCORER_VERSION,
            rewards=[name for name in REWARDS if name != HINGE or self.settings.encoder],
            tokenizer=(self.catalog.default or self._no_set.built).tokenizer,
            reference_set=self._set_named(None),
            encoder=self.settings.encoder,
        )

    async def check(self) -> None:
        try:
            with Deadline(_READY_SECONDS).applied():
                for check in self._checks:
                    await self.lanes.checking.run(check)
        except CapcriticError as error:
            raise RewardError(f"Not ready. {error}") from error

    async def score(self, request: ScoreRequest, body_bytes: int) -> ScoreAnswer:
        encoder = self._require_servable(request)
        if "extract" not in request.model_fields_set:
            request.extract = self.settings.extract
        name = self._set_named(request.reference_set)
        loaded = await self.catalog.get(name, ranked=encoder is not None) if name else self._without_set(request)
        texts, work = workload_of(request, loaded.definition.references)
        if encoder:
            if texts > limits.TEXTS_PER_HINGE_REQUEST:
                raise Refusal(413, f"hinge takes {limits.TEXTS_PER_HINGE_REQUEST:,} captions and references at most.")
            lane, weight = self.lanes.embedding, max(texts, _LEAST_HINGE_WEIGHT)
        else:
            is_quick = body_bytes < _QUICK_BYTES and work < _QUICK_WORK and isinstance(request.extract, bool)
            lane, weight = self.lanes.quick if is_quick else self.lanes.large, 1
        answer = await lane.run(lambda: loaded.score(request), weight)
        return ScoreAnswer(
            items=answer.items, reference_set=name, scorer_version=answer.scorer_version, encoder=encoder
        )

    async def create_set(self, body: bytes) -> SetSummary:
        asked, settings = await self.lanes.creating.run(lambda: parse(NewSet, body)), self.settings
        definition, notes = await self.lanes.creating.run(
            lambda: definition_of(asked, settings.tokenizer, settings.hinge, settings.extract)
        )
        summary = await self.catalog.create(definition, asked.label)
        return summary.model_copy(update={"warnings": [*notes, *summary.warnings]})

    async def evaluate(self, body: bytes) -> EvaluateAnswer:
        request = await self.lanes.evaluating.run(lambda: parse(EvaluateRequest, body))
        stored = self._no_set
        if request.references is None or request.frozen_idf:
            if not (name := self._set_named(request.reference_set)):
                raise RequestError(_NO_SET.format("frozen_idf needs one" if request.references else "no references"))
            stored = await self.catalog.get(name)
        elif request.reference_set:
            raise RequestError("With references given, reference_set is only for frozen_idf, and that is off.")
        return await self.lanes.evaluating.run(lambda: evaluate_corpus(request, stored, self.settings.extract))

    def _set_named(self, name: str | None) -> str | None:
        default = self.catalog.default
        return name or (default.reference_set if default else None)

    def _require_servable(self, request: ScoreRequest) -> str | None:
        """Gives the encoder's fingerprint if the request needs the encoder."""
        for name in request.rewards:
            find_reward(name)
        if request.scorer_version not in (None, SCORER_VERSION):
            raise Refusal(409, f"The request pins scorer_version {request.scorer_version}; this is {SCORER_VERSION}.")
        if HINGE not in request.rewards:
            return None
        if not (encoder := self.settings.encoder):
            raise RequestError("This server has no sentence encoder. Start it with --rewards cider,hinge.")
        if request.encoder not in (None, encoder.fingerprint):
            raise Refusal(409, f"The request pins encoder {request.encoder}; this one is {encoder.fingerprint}.")
        return encoder.fingerprint

    def _without_set(self, request: ScoreRequest) -> LoadedSet:
        if "cider" in request.rewards:
            raise RequestError(_NO_SET.format("CIDEr-D needs a corpus's document frequencies, or it is always 0"))
        if HINGE in request.rewards:
            raise RequestError(_NO_SET.format("hinge needs other images' captions to rank against"))
        if any(item.references is None for item in request.items):
            raise RequestError(_NO_SET.format("an item has no references of its own"))
        return self._no_set
