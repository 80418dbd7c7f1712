import asyncio
from contextlib import closing
from threading import Event

import pytest

from capcritic.common.deadline import Deadline
from capcritic.reward_server.http.limits import HttpError
from capcritic.reward_server.http.work_queues import WorkQueue


@pytest.mark.parametrize(("capacity", "deadline"), [(2, 3600), (100, 0.2)], ids=["full", "far behind"])
def test_an_overloaded_queue_refuses_and_then_recovers(capacity, deadline):
    async def overload(queue, go_on):
        running, queued = (asyncio.create_task(queue.run(go_on.wait)) for _ in range(2))
        await asyncio.sleep(0.1)
        running.cancel()  # Its thread is still busy, so it must still count.
        await asyncio.sleep(0)
        try:
            with pytest.raises(HttpError, match="too many jobs"), Deadline(deadline).applied():
                await asyncio.wait_for(queue.run(int), 5)
        finally:
            go_on.set()
        assert await queued and await queue.run(lambda: 7) == 7

    with closing(WorkQueue("jobs", 1, capacity)) as queue:
        asyncio.run(overload(queue, Event()))
