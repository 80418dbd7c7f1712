"""The /v1/openrlhf route, which serves as OpenRLHF's remote reward model.

OpenRLHF lets a user set only the URL, so the route takes its options from the query string.
"""

from collections.abc import Awaitable, Callable, Sequence
from functools import lru_cache
from typing import Annotated, Any

from pydantic import Field, ValidationError
from starlette.datastructures import QueryParams

from capcritic.common.completions.setting import Extract, is_pattern
from capcritic.common.errors import RequestError
from capcritic.common.message_base import Message
from capcritic.common.messages import ExtractField, Name, NameOrLabel, ScoreAnswer, ScoreRequest, build_message
from capcritic.common.readers.options import ReadOptions
from capcritic.reward_server.adapters.completions import (
    Completion,
    LabelKind,
    WeakSignalMonitor,
    build_completion_results,
    merge_into_items,
)
from capcritic.reward_server.adapters.openrlhf import build_openrlhf_reply, parse_openrlhf_queries
from capcritic.reward_server.http.bodies import LimitedRequest, OpenRlhfAnswer, OpenRlhfRequest, parse_body
from capcritic.reward_server.http.work_queues import WorkQueue
from capcritic.reward_server.rewards.registry import BUILT_IN
from capcritic.reward_server.rewards.request_options import TRAINING_COVERAGE_WEIGHT
from capcritic.reward_server.rewards.user_rewards import is_user_reward

# A body below this size is parsed in the event loop, and a larger one on a thread.
_SMALL_BODY_BYTES = 64 * 1024
# This bounds the memory that is spent on remembering which training runs have started.
_MAX_REMEMBERED_RUNS = 256
# These query parameters may be repeated, and their values form a list.
_LIST_PARAMETERS = ("reward", "bad_ending")


class OpenRlhfOptions(Message):
    """The query parameters of /v1/openrlhf."""

    reward: list[Name] = Field(default=[])
    """A reward, as `NAME` or `NAME:WEIGHT`. Repeat the parameter to mix several rewards.

    The default is `cider`, or `critic` if the references are long.
    """
    reference_set: NameOrLabel | None = None
    """The name of the reference set to score against. The default is the set that the server was started with."""
    labels: LabelKind = "ids"
    """How to read a label that is a single string: as an image's id (`ids`), or as its one reference (`references`)."""
    end_token: bool = True
    """Whether the end of each caption is scored as one more word."""
    bad_ending: Annotated[list[Name], Field(max_length=1000)] | None = None
    """A word that a caption should not end with, for the `ending_penalty` reward. Repeat it for each such word."""
    extract: ExtractField | None = None
    """How to find the caption inside a response. The default is the server's setting.

    With `none`, the whole response is scored. With a regular expression, its first group is the caption.
    """
    filler_penalty: bool = True
    """Whether to lower the reward for filler, such as runs of symbols, emoji or tags."""
    coverage_weight: float = TRAINING_COVERAGE_WEIGHT
    """The weight of coverage against faithfulness, from 0 to 1, in `critic` and related rewards."""
    reference_separator: Name | None = None
    """The mark between several references in one label."""
    scorer_version: int | None = None
    """The version of the scoring code that you expect. A server with another version refuses the request."""
    encoder: Name | None = None
    """The rewards' fingerprint that you expect, as /v1/score gives it.

    A server with another fingerprint refuses the request.
    """


# A trainer sends the same query string with every sample, so nearly every call is a cache hit.
@lru_cache(maxsize=64)
def parse_query_options(query_string: bytes) -> OpenRlhfOptions:
    """Returns the options in a query string. Raises `RequestError` if one of them is invalid."""
    parameters = QueryParams(query_string)
    fields: dict[str, Any] = {}
    for name, value in parameters.items():
        fields[name] = parameters.getlist(name) if name in _LIST_PARAMETERS else value

    try:
        return OpenRlhfOptions.model_validate(fields)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise RequestError(f"{first_error['loc'][0]:.80} in the query: {first_error['msg']}.") from None


class OpenRlhfRoute:
    """Converts OpenRLHF's requests to scoring requests, and their answers back to OpenRLHF's format."""

    def __init__(
        self,
        score: Callable[[ScoreRequest, int], Awaitable[ScoreAnswer]],
        slow_queue: WorkQueue,
        default_extract: Extract,
        columns: Sequence[str],
    ) -> None:
        """Creates the route.

        `score` is a function that takes a request and its body's size. `columns` names every column that the server's
        rewards ask for.
        """
        self._score = score
        self._slow_queue = slow_queue
        self._default_extract = default_extract
        self._columns = columns
        self._signal_monitor = WeakSignalMonitor()
        # A training run is recognised by its reference set and its rewards.
        self._started_runs: set[tuple[str | None, ...]] = set()

    async def answer(self, body: bytes, options: OpenRlhfOptions) -> OpenRlhfAnswer:
        """Returns the rewards for the samples in a request's body."""
        extract = self._default_extract if options.extract is None else options.extract
        reading = ReadOptions.from_keywords(reference_separator=options.reference_separator, extract=extract)
        if len(body) < _SMALL_BODY_BYTES and not is_pattern(extract):
            completions, request = self._convert_request(body, options, reading)
        else:
            completions, request = await self._slow_queue.run(lambda: self._convert_request(body, options, reading))

        # The references' language is checked only at the start of a run. OpenRLHF sends one sample at a time, and a
        # single row in another language must not lose its reward once the run is under way.
        run_key = (options.reference_set, *options.reward)
        request.check_language = run_key not in self._started_runs
        answer = await self._score(request, len(body))
        if completions and len(self._started_runs) < _MAX_REMEMBERED_RUNS:
            self._started_runs.add(run_key)

        results = build_completion_results(completions, answer.items, answer.rewards or request.rewards)
        self._signal_monitor.record_results(completions, results)
        return OpenRlhfAnswer(**build_openrlhf_reply(results, self._signal_monitor))

    def _convert_request(
        self, body: bytes, options: OpenRlhfOptions, reading: ReadOptions
    ) -> tuple[list[Completion], ScoreRequest]:
        """Returns the completions in OpenRLHF's request, and the scoring request for them."""
        samples = parse_body(OpenRlhfRequest, body)
        completions = parse_openrlhf_queries(
            samples.query, samples.prompts, samples.labels, options.labels, reading, self._columns
        )
        weights = dict(map(_split_name_and_weight, options.reward))
        if len(weights) < len(options.reward):
            raise RequestError("reward in the query: a reward is named twice.")

        fields: dict[str, Any] = {
            "items": merge_into_items(completions),
            "reference_set": options.reference_set,
            "extract": reading.extract,
            "end_token": options.end_token,
            "filler_penalty": options.filler_penalty,
            "bad_endings": options.bad_ending,
            "coverage_weight": options.coverage_weight,
            "scorer_version": options.scorer_version,
            "encoder": options.encoder,
        }
        # If `rewards` is left unset, the service chooses the default reward.
        if weights:
            fields["rewards"] = weights
        return completions, build_message(LimitedRequest, **fields)


def _split_name_and_weight(parameter: str) -> tuple[str, str]:
    """Splits a `reward` parameter of the form `NAME` or `NAME:WEIGHT`. The request's model validates the weight."""
    name, colon, weight = parameter.rpartition(":")
    if not colon:
        return parameter, "1"
    # A custom reward's name has a colon of its own, as in `module:function`.
    if is_user_reward(parameter) and name not in BUILT_IN and not weight[0].isdigit():
        return parameter, "1"
    return name, weight or "1"
