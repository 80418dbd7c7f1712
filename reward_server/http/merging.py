"""Small requests that arrive together are scored as one, since a call costs far more than a caption does."""

import asyncio
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import islice

from capcritic.common.errors import RequestError
from capcritic.common.messages import ScoreAnswer, ScoreRequest
from capcritic.reward_server.http.catalog import Scorer
from capcritic.reward_server.http.lanes import Lane

_MOST_IN_A_GROUP = 32
Outcome = ScoreAnswer | Exception


@dataclass
class _Group:
    scorer: Scorer
    requests: list[ScoreRequest] = field(default_factory=list)
    answers: list[asyncio.Future[ScoreAnswer]] = field(default_factory=list)

    def outcomes(self) -> list[Outcome]:
        try:
            return [*self._together()]
        except Exception as error:  # Whatever it is, each caller is waiting to hear of it.
            if len(self.requests) == 1 or not isinstance(error, RequestError):
                return [error] * len(self.requests)
        # One of them is at fault, and must fail no other.
        return [_Group(self.scorer, [request]).outcomes()[0] for request in self.requests]

    def deliver(self, outcomes: list[Outcome]) -> None:
        for answer, outcome in zip(self.answers, outcomes, strict=True):
            if answer.done():  # Its deadline has passed.
                continue
            if isinstance(outcome, Exception):
                answer.set_exception(outcome)
            else:
                answer.set_result(outcome)

    def _together(self) -> list[ScoreAnswer]:
        first, *others = self.requests
        if not others:
            return [self.scorer(first)]
        whole = self.scorer(first.model_copy(update={"items": [item for each in self.requests for item in each.items]}))
        items = iter(whole.items)
        shared = whole.model_dump(exclude={"items"}, exclude_none=True)
        return [ScoreAnswer(items=[*islice(items, len(each.items))], **shared) for each in self.requests]


class Merger:
    """A group is the requests of one turn of the event loop that have the same set and options. None waits for more."""

    def __init__(self, lane: Lane | None) -> None:
        """With no lane, groups are scored in the event loop, which takes less time than to wake a thread."""
        self._lane = lane
        self._open: dict[Hashable, _Group] = {}
        self._in_the_lane: set[asyncio.Task[None]] = set()

    def score(self, scorer: Scorer, request: ScoreRequest) -> asyncio.Future[ScoreAnswer]:
        loop, key = asyncio.get_running_loop(), (scorer, request.model_dump_json(exclude={"items"}))
        if key not in self._open or len(self._open[key].requests) == _MOST_IN_A_GROUP:
            self._open[key] = _Group(scorer)
            loop.call_soon(self._close, key, self._open[key])
        group = self._open[key]
        group.requests.append(request)
        group.answers.append(loop.create_future())
        return group.answers[-1]

    def _close(self, key: Hashable, group: _Group) -> None:
        if self._open.get(key) is group:
            del self._open[key]
        if self._lane is None:
            group.deliver(group.outcomes())
        else:
            self._in_the_lane.add(task := asyncio.create_task(_score_in(self._lane, group)))
            task.add_done_callback(self._in_the_lane.discard)


async def _score_in(lane: Lane, group: _Group) -> None:
    try:
        group.deliver(await lane.run(group.outcomes, len(group.requests)))
    except Exception as error:  # The lane is full, or the deadline passed in its queue.
        group.deliver([error] * len(group.requests))
