"""The logic behind the routes: it checks each request, finds its reference set, and chooses where the work runs."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from importlib.metadata import version

from capcritic.common.completions.setting import Extract, is_pattern
from capcritic.common.deadline import Deadline
from capcritic.common.errors import CapcriticError, DataError, RequestError, RewardError, needs_extra
from capcritic.common.messages import ScoreAnswer, ScoreItem, ScoreRequest
from capcritic.common.readers.documents import table_from_pairs
from capcritic.common.tokenizer import choose_tokenizer
from capcritic.reward_server.evaluation.evaluator import Evaluator
from capcritic.reward_server.http import limits
from capcritic.reward_server.http.bodies import EvaluateAnswer, EvaluateRequest, NewSet, ServiceInfo, parse_body
from capcritic.reward_server.http.catalog import EMPTY_SET_NAME, Catalog, LoadedSet, ScoringBackend, ServiceSettings
from capcritic.reward_server.http.limits import HttpError, check_workload
from capcritic.reward_server.http.new_sets import build_uploaded_set
from capcritic.reward_server.http.request_batching import RequestBatcher
from capcritic.reward_server.http.work_queues import WorkQueues
from capcritic.reward_server.rewards.base import Reward, combine_fingerprints
from capcritic.reward_server.rewards.default import DEFAULT_FOR_SHORT_REFERENCES, default_reward
from capcritic.reward_server.rewards.registry import canonical_name, get_built_in_reward, metric_names
from capcritic.reward_server.rewards.settings import server_settings
from capcritic.reward_server.rewards.traits import get_traits
from capcritic.reward_server.rewards.user_rewards import is_user_reward
from capcritic.reward_server.scoring.answers import SCORER_VERSION
from capcritic.reward_server.scoring.prepared_set import prepare_set
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.reward_server.sets.store import SetStore
from capcritic.reward_server.sets.summary import SetSummary

# A request that reaches either of these sizes goes to the slow queue, where it does not delay smaller requests.
_LARGE_BODY_BYTES = 256 * 1024
_LARGE_CHARACTERS_READ = 2_000_000
# A request below both of these sizes is batched. It has so few captions that calling a scorer costs more than scoring
# them.
_SMALL_BODY_BYTES = 4 * 1024
_SMALL_CHARACTERS_READ = 10_000
# A request for models counts as at least this many texts, so the queue's capacity also bounds the number of requests.
_MIN_MODEL_JOB_WEIGHT = 64
_READINESS_TIMEOUT_SECONDS = 3


class RewardService:
    """Scores captions, evaluates corpora and creates reference sets for the routes of one server process."""

    def __init__(
        self, settings: ServiceSettings, store: SetStore, backend: ScoringBackend, check_models: Callable[[], None]
    ) -> None:
        """Creates the service.

        `check_models` is a function that raises `CapcriticError` if the model server is not answering.
        """
        self.settings = settings
        self.queues = WorkQueues()
        self.catalog = Catalog(store, backend, self.queues, settings)
        self._backend = backend
        self._batcher = RequestBatcher(self.queues.quick_scoring, score_in_event_loop=backend.is_in_this_process)
        self._readiness_checks = (self.catalog.check_store, backend.check, check_models)

    async def start(self, default_set: CaptionSet | None, label: str | None) -> None:
        """Stores the default set, and does in advance all the work that would make the first request slow."""
        self._warm_up_quick_rewards()
        await self.catalog.get(EMPTY_SET_NAME)

        if default_set:
            summary = await self.catalog.create(default_set, label, as_default=True)
            slow_rewards = self.settings.rewards.keys() - self.settings.quick_rewards
            for name in slow_rewards:
                await self.catalog.get(summary.reference_set, frozenset([name]))

    def info(self) -> ServiceInfo:
        """Returns the server's versions, its default reference set and its rewards, which is the answer of /v1/info."""
        rewards = self.settings.rewards
        default_set = self.catalog.default
        return ServiceInfo(
            version=version("capcritic"),
            scorer_version=SCORER_VERSION,
            rewards=list(rewards),
            tokenizer=default_set.tokenizer if default_set else choose_tokenizer([], self.settings.tokenizer),
            reference_set=default_set.reference_set if default_set else None,
            fingerprints={name: digest for name, digest in self.settings.fingerprints.items() if digest},
            settings={name: server_settings(reward) for name, reward in rewards.items() if not is_user_reward(name)},
            needs={name: list(reward.needs) for name, reward in rewards.items()},
        )

    async def check_ready(self) -> None:
        """Raises `RewardError` unless the store, the scorers and the model server all answer in time."""
        try:
            with Deadline(_READINESS_TIMEOUT_SECONDS).applied():
                for check in self._readiness_checks:
                    await self.queues.readiness_checks.run(check)
        except CapcriticError as error:
            raise RewardError(f"Not ready. {error}") from error

    async def score(self, request: ScoreRequest, body_bytes: int) -> ScoreAnswer:
        """Returns the answer to a scoring request. It fills in the request's `rewards` and `extract` if unset."""
        if request.reference_set:
            request.reference_set = await self.catalog.resolve(request.reference_set)
        set_name = self._name_or_default(request.reference_set)
        loaded = await self.catalog.get(set_name)

        uses_default_reward = "rewards" not in request.model_fields_set
        if uses_default_reward:
            request.rewards = {self._choose_default_reward(request, loaded): 1.0}
        if "extract" not in request.model_fields_set:
            request.extract = self.settings.extract

        rewards = self._find_rewards(request.rewards)
        fingerprint = self._check_pins(request, rewards)
        if not loaded.references:
            _require_scorable_without_set(request, rewards)

        slow_names = frozenset(rewards.keys() - self.settings.quick_rewards)
        slow_rewards = []
        if slow_names:
            slow_rewards = [rewards[name] for name in slow_names]
            loaded = await self.catalog.get(set_name, slow_names)

        answer = await self._schedule_scoring(request, body_bytes, loaded, slow_rewards)
        answer.encoder = fingerprint
        answer.rewards = request.rewards if uses_default_reward else None
        return answer

    async def create_set(self, body: bytes) -> SetSummary:
        """Stores the reference set in a request's body, and returns its summary."""
        request = await self.queues.uploads.run(lambda: parse_body(NewSet, body))
        if request.ranked_as:
            request.ranked_as = await self.catalog.resolve(request.ranked_as)
        data, warnings = await self.queues.uploads.run(lambda: build_uploaded_set(request, self.settings))
        summary = await self.catalog.create(data, request.label)
        return summary.model_copy(update={"warnings": [*warnings, *summary.warnings]})

    async def evaluate(self, body: bytes) -> EvaluateAnswer:
        """Returns the corpus scores that a request's body asks for."""
        queue = self.queues.evaluations
        request = await queue.run(lambda: parse_body(EvaluateRequest, body))
        rewards = self._find_rewards(str(name) for name in metric_names(request.metrics))

        if request.reference_set:
            request.reference_set = await self.catalog.resolve(request.reference_set)
        set_name = self._choose_evaluation_set(request)
        loaded = await self.catalog.get(set_name)
        default_tokenizer = self.settings.tokenizer
        if set_name != EMPTY_SET_NAME:
            if not loaded.references:
                raise RequestError(f"Reference set {set_name} has only photos. /v1/score takes it.")
            default_tokenizer = loaded.data.tokenizer

        photos = dict(zip(loaded.data.ids, loaded.data.photos, strict=False))
        photo_metrics = [name for name, reward in rewards.items() if "photo" in reward.needs]
        if photo_metrics and not photos:
            raise RequestError(f"{photo_metrics[0]} looks at the photos, so it needs a reference_set that has images.")

        metrics_were_named = request.metrics is not None
        evaluator = Evaluator(
            rewards,
            self._backend.models,
            self.settings.fingerprints,
            metrics_were_named,
            tokenizer=request.tokenizer or default_tokenizer,
            images=photos if photo_metrics else None,
            stored_columns=loaded.data,
        )
        answer = await queue.run(lambda: evaluate_corpus(request, loaded, evaluator, self.settings.extract))
        answer.reference_set = set_name or None
        return answer

    def _warm_up_quick_rewards(self) -> None:
        """Scores one caption with every quick reward, which loads their compiled kernels."""
        rewards = self.settings.quick_rewards
        tiny_set = CaptionSet.from_references({"1": ["a"]}, self.info().tokenizer)
        scorer = self._backend.scorer_for(prepare_set(tiny_set, rewards, self._backend.models))
        item = ScoreItem(image_id="1", captions=["a"])
        scorer(ScoreRequest(items=[item], rewards=dict.fromkeys(rewards, 1.0)))

    def _schedule_scoring(
        self, request: ScoreRequest, body_bytes: int, loaded: LoadedSet, slow_rewards: list[Reward]
    ) -> Awaitable[ScoreAnswer]:
        """Hands a request to the batcher or to the work queue that suits its cost, and returns the answer to await."""

        def score_request() -> ScoreAnswer:
            # Only slow rewards look at photos.
            if slow_rewards:
                _check_pixel_limits(request)
            return loaded.score(request)

        texts, characters_read = check_workload(request, loaded.references)
        if any(reward.models for reward in slow_rewards):
            max_texts = limits.MAX_TEXTS_FOR_MODELS
            if texts > max_texts:
                raise HttpError(413, f"These rewards take {max_texts:,} captions and references at most.")
            return self.queues.model_scoring.run(score_request, weight=max(texts, _MIN_MODEL_JOB_WEIGHT))

        is_large = body_bytes >= _LARGE_BODY_BYTES or characters_read >= _LARGE_CHARACTERS_READ
        # A client's regular expression can be slow on text of any size.
        if slow_rewards or is_large or is_pattern(request.extract):
            return self.queues.slow_scoring.run(score_request)

        if body_bytes < _SMALL_BODY_BYTES and characters_read < _SMALL_CHARACTERS_READ:
            return self._batcher.submit(loaded.score, request)
        return self.queues.quick_scoring.run(score_request)

    def _name_or_default(self, requested_name: str | None) -> str:
        """Returns the requested set's name, or else the default set's name, or else the empty set's name."""
        if requested_name:
            return requested_name
        default_set = self.catalog.default
        return default_set.reference_set if default_set else EMPTY_SET_NAME

    def _choose_evaluation_set(self, request: EvaluateRequest) -> str:
        """Returns the name of the set that an evaluation uses.

        An evaluation that needs no stored set uses the empty set.
        """
        if request.references is not None and not request.frozen_idf:
            if request.reference_set:
                raise RequestError("With references given, reference_set is only for frozen_idf, and that is off.")
            return EMPTY_SET_NAME

        set_name = self._name_or_default(request.reference_set)
        if set_name == EMPTY_SET_NAME:
            raise _no_set_error("frozen_idf needs one" if request.references else "no references")
        return set_name

    def _choose_default_reward(self, request: ScoreRequest, loaded: LoadedSet) -> str:
        """Returns the name of the reward for a request that names none.

        If there is a set, the choice depends on the set alone, so that it is the same for every request of a run.
        """
        request_references = []
        if loaded.data.ids:
            name = loaded.default_reward
            if not loaded.references and name not in self.settings.rewards and "image_match" in self.settings.rewards:
                name = "image_match"  # The operator has chosen this one for photos.
        else:
            request_references = [item.references for item in request.items if item.references]
            name = default_reward(request_references) if request_references else DEFAULT_FOR_SHORT_REFERENCES

        if name not in self.settings.rewards:
            kind_of_data = "long references" if loaded.references or request_references else "photos alone"
            raise RequestError(
                f"The request names no reward, and the default for {kind_of_data} is {name}. Start the server with "
                f'--rewards {name}, or name another reward, as in "rewards": {{"{DEFAULT_FOR_SHORT_REFERENCES}": 1}}.'
            )
        return name

    def _find_rewards(self, requested_names: Iterable[str]) -> dict[str, Reward]:
        """Returns the named rewards. Raises `RequestError` if the server was not started with one of them.

        Nothing is ever imported by name here, so a request cannot make the server run code of its choosing.
        """
        rewards = {}
        for requested_name in requested_names:
            name = canonical_name(requested_name)
            if name not in self.settings.rewards:
                if not is_user_reward(name):
                    # For a name that no reward has, this raises an error that suggests the right name.
                    get_built_in_reward(name)
                raise RequestError(f"This server does not have {name}. Start it with --rewards cider,{name}.")
            rewards[name] = self.settings.rewards[name]
        return rewards

    def _check_pins(self, request: ScoreRequest, reward_names: Iterable[str]) -> str | None:
        """Returns the rewards' combined fingerprint, or None if they have none.

        Raises a 409 error if the request pins a different fingerprint or scorer version.
        """
        if request.scorer_version not in (None, SCORER_VERSION):
            raise HttpError(409, f"The request pins scorer_version {request.scorer_version}; this is {SCORER_VERSION}.")
        fingerprint = combine_fingerprints(self.settings.fingerprints[name] for name in reward_names)
        if fingerprint and request.encoder not in (None, fingerprint):
            raise HttpError(409, f"The request pins encoder {request.encoder}; this one is {fingerprint}.")
        return fingerprint or None


def evaluate_corpus(
    request: EvaluateRequest, loaded: LoadedSet, evaluator: Evaluator, default_extract: Extract
) -> EvaluateAnswer:
    """Scores the request's predictions against its own references, or else against the stored set's references."""
    reading = request.reading_options(default_extract)
    references = request.references or loaded.references
    warnings = []
    if request.references is None:
        # A stored set's references were already split when the set was created.
        reading = replace(reading, reference_separator="")
        # Keeping only the predicted images makes the time depend on the size of the request, and not of the set.
        if request.predictions.keys() < references.keys():
            coverage = f"{len(request.predictions):,} of the {len(references):,} reference images"
            warnings.append(f"predictions covers {coverage}, and only those are scored.")
            references = {image_id: references[image_id] for image_id in sorted(request.predictions)}

    # The reader gets tables, because in a dict it would mistake an id such as "images" for a section of a file.
    source_name = "references" if request.references else "the reference set"
    reference_table = table_from_pairs(references.items(), source_name)
    evaluator = replace(evaluator, idf=loaded.data if request.frozen_idf else None, reading=reading)
    try:
        prediction_table = table_from_pairs(request.predictions.items(), "predictions")
        (pairs,) = evaluator.pair([prediction_table], reference_table)
        result = evaluator.evaluate(pairs)
    except DataError as error:
        raise DataError(_reword_for_http(str(error))) from error

    warnings.extend(_reword_for_http(warning) for warning in result.warnings)
    per_image = None
    if request.per_image:
        per_image = {str(image_id): scores for image_id, scores in result.per_image.items()}
    return EvaluateAnswer(
        scores=result.scores, signature=result.signature, warnings=warnings, read=result.read, per_image=per_image
    )


def _reword_for_http(message: str) -> str:
    """Replaces the evaluator's advice about a flag or a Python keyword with advice about the request's fields."""
    return message.replace(
        "as --idf FILE, or as idf= to capcritic.evaluate", 'as a reference set, with "frozen_idf": true'
    )


def _require_scorable_without_set(request: ScoreRequest, rewards: dict[str, Reward]) -> None:
    """Raises `RequestError` if any of the rewards needs references that only a stored set could supply."""
    for name, reward in rewards.items():
        if "corpus" in reward.needs:
            raise _no_set_error(f"{name} needs one: {get_traits(reward).corpus_reason}")
        if "references" in reward.needs and any(item.references is None for item in request.items):
            raise _no_set_error("an item has no references of its own")


def _no_set_error(reason: str) -> RequestError:
    return RequestError(
        f"There is no reference set, and {reason}. Start the server with --references FILE. Or POST "
        '{"references": {"ID": ["a caption", ...], ...}} with all your images to /v1/reference-sets, and send the name '
        'that it answers as "reference_set".'
    )


def _check_pixel_limits(request: ScoreRequest) -> None:
    """Raises a 413 error if the request's photos have too many pixels. A small file can decode to a huge image."""
    photos = {item.image for item in request.items if item.image}
    if not photos:
        return
    with needs_extra("models"):
        from capcritic.embedder.images.files import count_pixels

    pixel_counts = [count_pixels(photo) for photo in photos]
    if max(pixel_counts) > limits.MAX_PIXELS_PER_PHOTO:
        raise HttpError(413, f"A photo has over {limits.MAX_PIXELS_PER_PHOTO:,} pixels. Scale it down.")
    if sum(pixel_counts) > limits.MAX_PIXELS_PER_REQUEST:
        raise HttpError(413, f"The photos have over {limits.MAX_PIXELS_PER_REQUEST:,} pixels in all. Send fewer.")
