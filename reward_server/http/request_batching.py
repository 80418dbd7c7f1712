"""Request batching: small requests that arrive together are scored in one call.

A call to a scorer has a fixed cost that is far above the cost of one caption.
"""

import asyncio
from collections.abc import Hashable
from itertools import islice
from typing import NamedTuple

from capcritic.common.deadline import Deadline, current_deadline
from capcritic.common.errors import RequestError
from capcritic.common.messages import ScoreAnswer, ScoreRequest
from capcritic.reward_server.http.catalog import ScoreFunction
from capcritic.reward_server.http.work_queues import WorkQueue

_MAX_BATCH_SIZE = 32
# Unusual text can take a thousand times as long to score as words do, and must not block the event loop meanwhile.
_MAX_SECONDS_IN_EVENT_LOOP = 0.025


class _PendingRequest(NamedTuple):
    """A request in a batch, with the future that its caller awaits."""

    request: ScoreRequest
    deadline: Deadline
    future: asyncio.Future[ScoreAnswer]


_Batch = list[_PendingRequest]


class RequestBatcher:
    """Batches the requests that arrive in one iteration of the event loop and have the same set and options.

    It never waits for a batch to fill. If one request makes its batch fail, or makes it too slow for the event loop,
    each request is scored again alone, so that the other requests are not harmed.
    """

    def __init__(self, queue: WorkQueue, score_in_event_loop: bool) -> None:
        """Creates a batcher.

        Set `score_in_event_loop` for a scorer in this process, where scoring is quicker than waking a thread.
        """
        self._queue = queue
        self._score_in_event_loop = score_in_event_loop
        self._open_batches: dict[Hashable, _Batch] = {}
        # The event loop holds only weak references to tasks, so this set keeps them alive.
        self._tasks: set[asyncio.Task[None]] = set()

    def submit(self, scorer: ScoreFunction, request: ScoreRequest) -> asyncio.Future[ScoreAnswer]:
        """Adds a request to a batch, and returns a future for its answer."""
        loop = asyncio.get_running_loop()
        key = (scorer, request.model_dump_json(exclude={"items"}))
        batch = self._open_batches.get(key)
        if batch is None or len(batch) == _MAX_BATCH_SIZE:
            batch = []
            self._open_batches[key] = batch
            loop.call_soon(self._flush, key, scorer, batch)

        future = loop.create_future()
        batch.append(_PendingRequest(request, current_deadline(), future))
        return future

    def _flush(self, key: Hashable, scorer: ScoreFunction, batch: _Batch) -> None:
        """Closes a batch to further requests, and starts to score it."""
        # If the batch was full, a newer batch has already taken its key.
        if self._open_batches.get(key) is batch:
            del self._open_batches[key]
        if not self._score_in_event_loop:
            self._enqueue(scorer, batch)
            return

        try:
            with Deadline(_MAX_SECONDS_IN_EVENT_LOOP).applied():
                _set_results(batch, _score_batch(scorer, batch))
        except Exception:
            # No error is lost here, because the request that caused it raises it again when it is scored alone.
            for pending in batch:
                self._enqueue(scorer, [pending])

    def _enqueue(self, scorer: ScoreFunction, batch: _Batch) -> None:
        task = asyncio.create_task(self._score_on_queue(scorer, batch))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _score_on_queue(self, scorer: ScoreFunction, batch: _Batch) -> None:
        # The batch gets the latest of its deadlines, so that one caller's timeout does not fail the other callers.
        deadlines = [pending.deadline for pending in batch]
        latest_deadline = max(deadlines, key=lambda deadline: deadline.seconds_left)
        try:
            with latest_deadline.applied():
                answers = await self._queue.run(lambda: _score_batch(scorer, batch), weight=len(batch))
                _set_results(batch, answers)
        except Exception as error:
            # Every kind of error is caught, since the callers would otherwise go on waiting.
            retry_separately = isinstance(error, RequestError) and len(batch) > 1
            for pending in batch:
                if pending.future.done():
                    continue
                if retry_separately:
                    self._enqueue(scorer, [pending])
                else:
                    pending.future.set_exception(error)


def _score_batch(scorer: ScoreFunction, batch: _Batch) -> list[ScoreAnswer]:
    """Scores a batch in one call, and returns an answer for each of its requests."""
    if len(batch) == 1:
        return [scorer(batch[0].request)]

    all_items = []
    for pending in batch:
        all_items.extend(pending.request.items)
    batch_answer = scorer(batch[0].request.model_copy(update={"items": all_items}))

    shared_fields = batch_answer.model_dump(exclude={"items"}, exclude_none=True)
    remaining_items = iter(batch_answer.items)
    answers = []
    for pending in batch:
        items = list(islice(remaining_items, len(pending.request.items)))
        answers.append(ScoreAnswer(items=items, **shared_fields))
    return answers


def _set_results(batch: _Batch, answers: list[ScoreAnswer]) -> None:
    for pending, answer in zip(batch, answers, strict=True):
        # A future is already done if it was cancelled when its request timed out.
        if not pending.future.done():
            pending.future.set_result(answer)
