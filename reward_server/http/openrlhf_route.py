"""OpenRLHF's remote reward. It can set only a URL, so the options are in the query."""

from collections.abc import Awaitable, Callable, Sequence
from functools import lru_cache
from typing import Annotated

from pydantic import Field, ValidationError
from starlette.datastructures import QueryParams

from capcritic.common.completions.setting import Extract, is_pattern
from capcritic.common.errors import RequestError
from capcritic.common.message_base import Message
from capcritic.common.messages import ExtractField, Name, ScoreAnswer, ScoreRequest, SetName, checked
from capcritic.common.readers.options import Reading
from capcritic.reward_server.adapters.completions import Completion, Labels, SignalMonitor, scored
from capcritic.reward_server.adapters.openrlhf import completions_of, reply_of
from capcritic.reward_server.http.bodies import LimitedRequest, OpenRlhfAnswer, OpenRlhfRequest, parse
from capcritic.reward_server.http.lanes import Lanes
from capcritic.reward_server.rewards.own import is_own
from capcritic.reward_server.rewards.registry import BUILT_IN
from capcritic.reward_server.rewards.request_options import TRAINING_COVERAGE_WEIGHT

_SMALL_BODY_BYTES = 64 * 1024
_MOST_TRAINERS = 256


class OpenRlhfOptions(Message):
    reward: list[Name] = Field(default=[])
    """`NAME` or `NAME:WEIGHT`. Repeat it to mix rewards. Left out: `cider`, or `critic` for long references."""
    reference_set: SetName | None = None
    labels: Labels = "ids"
    """What a label is when it is one text: an image's id, or its one reference."""
    end_token: bool = True
    bad_ending: Annotated[list[Name], Field(max_length=1000)] | None = None
    extract: ExtractField | None = None
    """`none` keeps the text as it is. A pattern's first group is the caption."""
    filler_penalty: bool = True
    coverage_weight: float = TRAINING_COVERAGE_WEIGHT
    """From 0 to 1, for `critic` and its kin."""
    reference_separator: Name | None = None
    """What stands between several references in one label."""
    scorer_version: int | None = None
    encoder: Name | None = None


@lru_cache(maxsize=64)
def options_in(query: bytes) -> OpenRlhfOptions:
    """A trainer sends the same query with each of its samples."""
    given = QueryParams(query)
    fields = {key: given.getlist(key) if key in ("reward", "bad_ending") else value for key, value in given.items()}
    try:
        return OpenRlhfOptions.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise RequestError(f"{first['loc'][0]:.80} in the query: {first['msg']}.") from None


class OpenRlhfRoute:
    def __init__(
        self,
        score: Callable[[ScoreRequest, int], Awaitable[ScoreAnswer]],
        lanes: Lanes,
        extract: Extract,
        columns: Sequence[str],
    ) -> None:
        """`columns` are those that any of the server's rewards asks for."""
        self._columns = columns
        self._extract = extract
        self._under_way: set[tuple[str | None, ...]] = set()
        self._score, self._lanes, self._signal = score, lanes, SignalMonitor()

    async def answer(self, body: bytes, options: OpenRlhfOptions) -> OpenRlhfAnswer:
        extract = self._extract if options.extract is None else options.extract
        reading = Reading.of(reference_separator=options.reference_separator, extract=extract)
        if len(body) < _SMALL_BODY_BYTES and not is_pattern(extract):
            completions, request = _translate(body, options, reading, self._columns)
        else:
            completions, request = await self._lanes.large.run(
                lambda: _translate(body, options, reading, self._columns)
            )
        # OpenRLHF sends one sample at a time, and one odd row must not lose its reward in a run that is under way.
        trainer = (options.reference_set, *options.reward)
        request.check_language = trainer not in self._under_way
        answer = await self._score(request, len(body))
        if completions and len(self._under_way) < _MOST_TRAINERS:
            self._under_way.add(trainer)
        results = scored(completions, answer.items, answer.rewards or request.rewards)
        self._signal.see(completions, results)
        return OpenRlhfAnswer(**reply_of(results, self._signal))


def _weighted(asked: str) -> tuple[str, str]:
    """The name of an operator's reward has a colon too."""
    name, colon, weight = asked.rpartition(":")
    is_a_name = not colon or (is_own(asked) and name not in BUILT_IN and not weight[0].isdigit())
    return (asked, "1") if is_a_name else (name, weight or "1")


def _translate(
    body: bytes, options: OpenRlhfOptions, reading: Reading, columns: Sequence[str]
) -> tuple[list[Completion], ScoreRequest]:
    asked = parse(OpenRlhfRequest, body)
    completions = completions_of(asked.query, asked.prompts, asked.labels, options.labels, reading, columns)
    weights = dict(map(_weighted, options.reward))
    if len(weights) < len(options.reward):
        raise RequestError("reward in the query: a reward is named twice.")
    fields = options.model_dump(include={"reference_set", "end_token", "filler_penalty", "scorer_version", "encoder"})
    fields |= {"items": [each.item for each in completions], "bad_endings": options.bad_ending}
    fields |= {"coverage_weight": options.coverage_weight} | ({"rewards": weights} if weights else {})
    return completions, checked(LimitedRequest, extract=reading.extract, **fields)
