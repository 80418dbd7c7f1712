"""Small requests that arrive together are scored as one, since a call costs far more than a caption does."""

import asyncio
from collections.abc import Hashable
from itertools import islice
from typing import NamedTuple

from capcritic.common.deadline import Deadline, current_deadline
from capcritic.common.errors import RequestError
from capcritic.common.messages import ScoreAnswer, ScoreRequest
from capcritic.reward_server.http.catalog import Scorer
from capcritic.reward_server.http.lanes import Lane

_MOST_IN_A_GROUP = 32
# Odd text can take a thousand times as long as words do, and the event loop must not wait for that.
_SECONDS_IN_THE_LOOP = 0.025


class _Caller(NamedTuple):
    request: ScoreRequest
    deadline: Deadline
    answer: asyncio.Future[ScoreAnswer]


class Merger:
    """A group is the requests of one turn of the event loop that have the same set and options. None waits for more.

    Where a group fails or is slow, each of its requests is scored alone, so that one can harm no other.
    """

    def __init__(self, lane: Lane, scores_here: bool) -> None:
        """With `scores_here`, a group is scored in the event loop, which takes less time than to wake a thread."""
        self._lane, self._scores_here = lane, scores_here
        self._open: dict[Hashable, list[_Caller]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def score(self, scorer: Scorer, request: ScoreRequest) -> asyncio.Future[ScoreAnswer]:
        loop, key = asyncio.get_running_loop(), (scorer, request.model_dump_json(exclude={"items"}))
        if key not in self._open or len(self._open[key]) == _MOST_IN_A_GROUP:
            self._open[key] = []
            loop.call_soon(self._close, key, scorer, self._open[key])
        self._open[key].append(caller := _Caller(request, current_deadline(), loop.create_future()))
        return caller.answer

    def _close(self, key: Hashable, scorer: Scorer, group: list[_Caller]) -> None:
        if self._open.get(key) is group:
            del self._open[key]
        if not self._scores_here:
            self._start(scorer, group)
            return
        try:
            with Deadline(_SECONDS_IN_THE_LOOP).applied():
                _deliver(group, _answers(scorer, group))
        except Exception:  # Whatever it is, the request that caused it meets it again.
            for caller in group:
                self._start(scorer, [caller])

    def _start(self, scorer: Scorer, group: list[_Caller]) -> None:
        self._tasks.add(task := asyncio.create_task(self._score_in_the_lane(scorer, group)))
        task.add_done_callback(self._tasks.discard)

    async def _score_in_the_lane(self, scorer: Scorer, group: list[_Caller]) -> None:
        try:
            with max((caller.deadline for caller in group), key=lambda each: each.seconds_left).applied():
                _deliver(group, await self._lane.run(lambda: _answers(scorer, group), len(group)))
        except Exception as error:  # Whatever it is, the callers are waiting to hear of it.
            for caller in (each for each in group if not each.answer.done()):
                if isinstance(error, RequestError) and len(group) > 1:
                    self._start(scorer, [caller])
                else:
                    caller.answer.set_exception(error)


def _answers(scorer: Scorer, group: list[_Caller]) -> list[ScoreAnswer]:
    requests = [caller.request for caller in group]
    if len(requests) == 1:
        return [scorer(requests[0])]
    whole = scorer(requests[0].model_copy(update={"items": [item for each in requests for item in each.items]}))
    items, shared = iter(whole.items), whole.model_dump(exclude={"items"}, exclude_none=True)
    return [ScoreAnswer(items=[*islice(items, len(each.items))], **shared) for each in requests]


def _deliver(group: list[_Caller], answers: list[ScoreAnswer]) -> None:
    for caller, answer in zip(group, answers, strict=True):
        if not caller.answer.done():  # Or its deadline has passed.
            caller.answer.set_result(answer)
