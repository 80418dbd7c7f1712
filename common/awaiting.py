"""Runs coroutines, such as those of async rewards and remote judges, for callers that are not async."""

import asyncio
import math
import os
from collections.abc import Awaitable
from functools import cache
from threading import Lock, Thread
from typing import Any

from capcritic.common.deadline import current_deadline

_starting_loop = Lock()


def wait_for(awaitable: Awaitable[Any]) -> Any:
    """Returns the awaitable's result, or raises what it raised. It is cancelled if the current deadline passes."""
    with _starting_loop:
        loop = _event_loop(os.getpid())
    future = asyncio.run_coroutine_threadsafe(_result_or_error(awaitable), loop)

    deadline = current_deadline()
    timeout = None if math.isinf(deadline.seconds_left) else deadline.seconds_left
    try:
        result, error = future.result(timeout)
    except TimeoutError:
        raise deadline.error() from None
    finally:
        future.cancel()
    if error is not None:
        raise error
    return result


@cache
def _event_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """Returns this process's event loop for rewards, which runs in a thread of its own.

    The caller's thread may be running a loop already, as in a notebook. And an async HTTP client that a reward keeps
    between calls works only in the loop where it was first used.
    """
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, name="async rewards", daemon=True).start()
    return loop


async def _result_or_error(awaitable: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    """Returns an error instead of raising it, since `SystemExit` would end the loop and leave the caller waiting."""
    try:
        return await awaitable, None
    except (Exception, SystemExit) as error:
        return None, error
