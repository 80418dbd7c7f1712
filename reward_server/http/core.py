"""What the routes do, apart from HTTP."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from importlib.metadata import version

from capcritic.common.completions.setting import Extract, is_pattern
from capcritic.common.deadline import Deadline
from capcritic.common.errors import CapcriticError, DataError, RequestError, RewardError, needs_extra
from capcritic.common.messages import ScoreAnswer, ScoreItem, ScoreRequest
from capcritic.common.readers.documents import table_of_pairs
from capcritic.common.tokenizer import tokenizer_for
from capcritic.reward_server.evaluation.evaluator import Evaluator
from capcritic.reward_server.http import bodies, limits
from capcritic.reward_server.http.bodies import EvaluateAnswer, EvaluateRequest, ServiceInfo, parse
from capcritic.reward_server.http.catalog import NO_SET, Catalog, Loaded, Pool, ServiceSettings
from capcritic.reward_server.http.lanes import Lanes
from capcritic.reward_server.http.limits import Refusal, workload_of
from capcritic.reward_server.http.merging import Merger
from capcritic.reward_server.http.new_sets import set_asked_for
from capcritic.reward_server.rewards.base import Reward, combined
from capcritic.reward_server.rewards.default import SHORT, default_reward
from capcritic.reward_server.rewards.own import is_own
from capcritic.reward_server.rewards.registry import built_in, canonical, metric_names
from capcritic.reward_server.rewards.settings import server_settings
from capcritic.reward_server.rewards.traits import traits_of
from capcritic.reward_server.scoring.answers import SCORER_VERSION
from capcritic.reward_server.scoring.prepared_set import prepare_set
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.reward_server.sets.store import SetStore
from capcritic.reward_server.sets.summary import SetSummary

_QUICK_BYTES, _QUICK_WORK = 256 * 1024, 2_000_000
# A few captions, for which to call a scorer costs more than to score them.
_MERGED_BYTES, _MERGED_WORK = 4 * 1024, 10_000
_LEAST_TEXTS_FOR_MODELS = 64
_READY_SECONDS = 3
_NO_SET = (
    "There is no reference set, and {}. Start the server with --references FILE. Or POST "
    '{{"references": {{"ID": ["a caption", ...], ...}}}} with all your images to /v1/reference-sets, and send the name '
    'that it answers as "reference_set".'
)


class RewardService:
    def __init__(self, settings: ServiceSettings, store: SetStore, pool: Pool, check_models: Callable[[], None]):
        self.settings, self.lanes, self._pool = settings, Lanes(), pool
        self.catalog = Catalog(store, pool, self.lanes, settings)
        self._merger = Merger(self.lanes.quick, pool.is_in_this_process)
        self._checks = (self.catalog.check, pool.check, check_models)

    async def start(self, default: CaptionSet | None, label: str | None) -> None:
        """Do now whatever would make the first request slow."""
        quick = self.settings.quick
        small = prepare_set(CaptionSet.of({"1": ["a"]}, self.info().tokenizer), quick, self._pool.models)
        items = [ScoreItem(image_id="1", captions=["a"])]
        self._pool.scorer_for(small)(ScoreRequest(items=items, rewards=dict.fromkeys(quick, 1.0)))
        await self.catalog.get(NO_SET)
        if default:
            summary = await self.catalog.create(default, label, as_default=True)
            for name in self.settings.rewards.keys() - quick:
                await self.catalog.get(summary.reference_set, frozenset([name]))

    def info(self) -> ServiceInfo:
        settings, default = self.settings, self.catalog.default
        return ServiceInfo(
            version=version("capcritic"),
            scorer_version=SCORER_VERSION,
            rewards=list(settings.rewards),
            tokenizer=default.tokenizer if default else tokenizer_for([], settings.tokenizer),
            reference_set=self._set_named(None) or None,
            fingerprints={name: each for name, each in settings.fingerprints.items() if each},
            settings={name: server_settings(each) for name, each in settings.rewards.items() if not is_own(name)},
            needs={name: list(reward.needs) for name, reward in settings.rewards.items()},
        )

    async def check(self) -> None:
        try:
            with Deadline(_READY_SECONDS).applied():
                for check in self._checks:
                    await self.lanes.checking.run(check)
        except CapcriticError as error:
            raise RewardError(f"Not ready. {error}") from error

    async def score(self, request: ScoreRequest, body_bytes: int) -> ScoreAnswer:
        plain = await self.catalog.get(name := self._set_named(request.reference_set))
        if is_chosen := "rewards" not in request.model_fields_set:
            request.rewards = {self._default_for(request, plain): 1.0}
        rewards = self._served(request.rewards)
        pin, slow = self._require_pins(request, rewards), frozenset(rewards.keys() - self.settings.quick)
        if "extract" not in request.model_fields_set:
            request.extract = self.settings.extract
        if not plain.references:
            _require_no_set_needed(request, rewards)
        loaded = await self.catalog.get(name, slow) if slow else plain
        answer = await self._scored(request, body_bytes, loaded, [rewards[each] for each in slow])
        answer.encoder, answer.rewards = pin, request.rewards if is_chosen else None
        return answer

    def _scored(
        self, request: ScoreRequest, body_bytes: int, loaded: Loaded, slow: list[Reward]
    ) -> Awaitable[ScoreAnswer]:
        """In the way that suits its cost."""

        def work_on_it() -> ScoreAnswer:
            if slow:
                _require_few_pixels(request)
            return loaded.score(request)

        texts, work = workload_of(request, loaded.references)
        if any(reward.models for reward in slow):
            if texts > limits.TEXTS_FOR_MODELS:
                raise Refusal(413, f"These rewards take {limits.TEXTS_FOR_MODELS:,} captions and references at most.")
            return self.lanes.with_models.run(work_on_it, max(texts, _LEAST_TEXTS_FOR_MODELS))
        if slow or is_pattern(request.extract) or body_bytes >= _QUICK_BYTES or work >= _QUICK_WORK:
            return self.lanes.large.run(work_on_it)
        if body_bytes < _MERGED_BYTES and work < _MERGED_WORK:
            return self._merger.score(loaded.score, request)
        return self.lanes.quick.run(work_on_it)

    async def create_set(self, body: bytes) -> SetSummary:
        asked = await self.lanes.creating.run(lambda: parse(bodies.NewSet, body))
        data, notes = await self.lanes.creating.run(lambda: set_asked_for(asked, self.settings))
        summary = await self.catalog.create(data, asked.label)
        return summary.model_copy(update={"warnings": [*notes, *summary.warnings]})

    async def evaluate(self, body: bytes) -> EvaluateAnswer:
        request, name = await self.lanes.evaluating.run(lambda: parse(EvaluateRequest, body)), NO_SET
        rewards = self._served(map(str, metric_names(request.metrics)))
        if request.references is None or request.frozen_idf:
            if not (name := self._set_named(request.reference_set)):
                raise RequestError(_NO_SET.format("frozen_idf needs one" if request.references else "no references"))
        elif request.reference_set:
            raise RequestError("With references given, reference_set is only for frozen_idf, and that is off.")
        stored, settings = await self.catalog.get(name), self.settings
        if name and not stored.references:
            raise RequestError(f"Reference set {name} has only photos. /v1/score takes it.")
        photos = dict(zip(stored.data.ids, stored.data.photos, strict=False))
        if (looking := [each for each in rewards if "photo" in rewards[each].needs]) and not photos:
            raise RequestError(f"{looking[0]} looks at the photos, so it needs a reference_set that has images.")
        tokenizer = request.tokenizer or (stored.data.tokenizer if name else settings.tokenizer)
        evaluator = Evaluator(rewards, self._pool.models, settings.fingerprints, request.metrics is not None, tokenizer)
        evaluator.images = photos if looking else None
        evaluator.stored_columns = stored.data
        return await self.lanes.evaluating.run(lambda: evaluate_corpus(request, stored, evaluator, settings.extract))

    def _default_for(self, request: ScoreRequest, stored: Loaded) -> str:
        """By the set, where there is one, so that it is the same for every request of a run."""
        given = [] if stored.data.ids else [item.references for item in request.items if item.references]
        name = stored.default_reward if stored.data.ids else default_reward(given) if given else SHORT
        if name not in self.settings.rewards:
            what = "long references" if stored.references or given else "photos alone"
            raise RequestError(
                f"The request names no reward, and the default for {what} is {name}. Start the server with "
                f'--rewards {name}, or name another reward, as in "rewards": {{"{SHORT}": 1}}.'
            )
        return name

    def _set_named(self, name: str | None) -> str:
        default = self.catalog.default
        return name or (default.reference_set if default else NO_SET)

    def _served(self, names: Iterable[str]) -> dict[str, Reward]:
        """Only those that the server was started with, so that no request can name code."""
        names = [*map(canonical, names)]
        for name in (name for name in names if name not in self.settings.rewards):
            if not is_own(name):
                built_in(name)
            raise RequestError(f"This server does not have {name}. Start it with --rewards cider,{name}.")
        return {name: self.settings.rewards[name] for name in names}

    def _require_pins(self, request: ScoreRequest, names: Iterable[str]) -> str | None:
        """Gives the rewards' fingerprint, if they have one."""
        if request.scorer_version not in (None, SCORER_VERSION):
            raise Refusal(409, f"The request pins scorer_version {request.scorer_version}; this is {SCORER_VERSION}.")
        pin = combined(self.settings.fingerprints[name] for name in names)
        if pin and request.encoder not in (None, pin):
            raise Refusal(409, f"The request pins encoder {request.encoder}; this one is {pin}.")
        return pin or None


def _require_no_set_needed(request: ScoreRequest, rewards: dict[str, Reward]) -> None:
    for name, reward in rewards.items():
        if "corpus" in reward.needs:
            raise RequestError(_NO_SET.format(f"{name} needs one: {traits_of(reward).corpus_reason}"))
        if "references" in reward.needs and any(item.references is None for item in request.items):
            raise RequestError(_NO_SET.format("an item has no references of its own"))


def _require_few_pixels(request: ScoreRequest) -> None:
    """A small file can hold a vast picture."""
    if photos := {item.image for item in request.items if item.image}:
        with needs_extra("models"):
            from capcritic.embedder.images.files import count_pixels

        pixels = [*map(count_pixels, photos)]
        if max(pixels) > limits.PIXELS_PER_PHOTO:
            raise Refusal(413, f"A photo has over {limits.PIXELS_PER_PHOTO:,} pixels. Scale it down.")
        if sum(pixels) > limits.PIXELS_PER_REQUEST:
            raise Refusal(413, f"The photos have over {limits.PIXELS_PER_REQUEST:,} pixels in all. Send fewer.")


def evaluate_corpus(request: EvaluateRequest, stored: Loaded, evaluator: Evaluator, extract: Extract) -> EvaluateAnswer:
    reading, held, notes = request.reading(extract), request.references or stored.references, []
    if request.references is None:
        reading = replace(reading, reference_separator="")  # They were split when the set was made.
        if request.predictions.keys() < held.keys():  # So that the time follows the request, and not the set.
            covered = f"{len(request.predictions):,} of the {len(held):,} reference images"
            notes = [f"predictions covers {covered}, and only those are scored."]
            held = {image_id: held[image_id] for image_id in sorted(request.predictions)}
    # Tables, since in a dict, ids such as "images" would be taken for the parts of a file.
    references = table_of_pairs(held.items(), "references" if request.references else "the reference set")
    evaluator = replace(evaluator, idf=stored.data if request.frozen_idf else None, reading=reading)
    try:
        (pairs,) = evaluator.pair([table_of_pairs(request.predictions.items(), "predictions")], references)
        result = evaluator.evaluate(pairs)
    except DataError as error:
        raise DataError(_for_a_request(str(error))) from error
    return EvaluateAnswer(
        scores=result.scores,
        signature=result.signature,
        warnings=[*notes, *map(_for_a_request, result.warnings)],
        read=result.read,
        per_image={str(key): row for key, row in result.per_image.items()} if request.per_image else None,
    )


def _for_a_request(message: str) -> str:
    return message.replace(
        "as --idf FILE, or as idf= to capcritic.evaluate", 'as a reference set, with "frozen_idf": true'
    )
