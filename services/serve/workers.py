"""Runs `capcritic serve --workers N`: several processes that answer on one socket.

Each worker is a whole server. The workers share one store of reference sets, as replicas on several machines do.

uvicorn's own `workers=N` is not used, because its supervisor (as of 0.58) fails the tests of workers in
`tests/services/test_serve_speed_ups.py`:

- Its workers go on running, and keep the port, after the parent is killed with SIGKILL.
- When a worker cannot start, the parent exits with status 0 and never learns the error.
- A worker that is killed while it starts, as when its model does not fit in memory, is restarted for ever.
- It has no hook for "all workers are ready", or for "a worker died", which the metrics need.

Closing those gaps means overriding its undocumented methods, and takes about as much code as this module.
"""

import multiprocessing
import os
import signal
import socket
import tempfile
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from threading import Thread
from typing import NamedTuple, NoReturn

from prometheus_client.multiprocess import mark_process_dead

from capcritic.common.console import say
from capcritic.common.errors import CapcriticError, RewardError
from capcritic.reward_server.http.metrics import MULTIPROCESS_FOLDER_VARIABLE

OnReady = Callable[[str], None]
"""A function that a server calls once it can answer, with the message to show the user."""
RunServer = Callable[[socket.socket, OnReady], None]
"""A function that answers requests on the socket until its process is told to stop."""

# A forked process hangs once torch has used its threads, so workers are spawned.
SPAWN_CONTEXT = multiprocessing.get_context("spawn")


def run_workers(run_server: RunServer, listener: socket.socket, count: int) -> None:
    """Keeps `count` workers running until this process is interrupted.

    A worker that dies is replaced. If a worker cannot start, all are stopped and `RewardError` is raised.
    """
    workers: list[_Worker] = []
    with tempfile.TemporaryDirectory(prefix="capcritic-metrics-") as metrics_folder:
        # Every worker writes its metrics to this folder, so that any of them can report the sums.
        os.environ[MULTIPROCESS_FOLDER_VARIABLE] = metrics_folder
        threads_per_worker = max((os.cpu_count() or 1) // count, 1)
        os.environ.setdefault("OMP_NUM_THREADS", str(threads_per_worker))

        try:
            # The first worker starts alone, so that the other workers find the default set stored and its vectors
            # cached.
            workers.append(_Worker(run_server, listener))
            ready_message = workers[0].wait_until_ready()
            for _ in range(count - 1):
                workers.append(_Worker(run_server, listener))
            for worker in workers[1:]:
                worker.wait_until_ready()
            say(ready_message)

            _replace_dead_workers(workers, run_server, listener, metrics_folder)
        finally:
            listener.close()
            for worker in workers:
                worker.process.terminate()
            for worker in workers:
                worker.process.join()


class _StartupResult(NamedTuple):
    """What a worker sends to its parent once it is ready, or has failed."""

    is_ready: bool
    message: str


class _Worker:
    """The parent's handle on one worker process, which starts when the handle is made."""

    def __init__(self, run_server: RunServer, listener: socket.socket) -> None:
        receiver, sender = SPAWN_CONTEXT.Pipe(duplex=False)
        self._receiver = receiver
        # The parent closes its copy of the sending end, so that it reads end-of-file if the worker dies.
        with sender:
            self.process = SPAWN_CONTEXT.Process(target=_worker_main, args=(run_server, listener, sender))
            self.process.start()

    def wait_until_ready(self) -> str:
        """Returns the worker's message for the user once it is ready. Raises `RewardError` if it cannot start."""
        try:
            result: _StartupResult = self._receiver.recv()
        except EOFError:
            self.process.join()
            raise RewardError(f"A worker ended with status {self.process.exitcode} while it started.") from None

        if not result.is_ready:
            raise RewardError(result.message)
        return result.message


def _replace_dead_workers(
    workers: list[_Worker], run_server: RunServer, listener: socket.socket, metrics_folder: str
) -> NoReturn:
    """Waits for workers to die, and replaces each dead worker in `workers` with a new worker."""
    while True:
        ended_sentinels = wait([worker.process.sentinel for worker in workers])
        for index, worker in enumerate(workers):
            if worker.process.sentinel not in ended_sentinels:
                continue
            worker.process.join()
            say(f"A worker ended with status {worker.process.exitcode}. Starting another.")
            mark_process_dead(worker.process.pid, metrics_folder)

            workers[index] = _Worker(run_server, listener)
            workers[index].wait_until_ready()


def _worker_main(run_server: RunServer, listener: socket.socket, to_parent: Connection) -> None:
    # In a process group of its own, a worker does not get Ctrl-C. Otherwise it might stop before the parent does,
    # and be replaced as if it had died.
    os.setpgrp()
    Thread(target=_stop_when_parent_dies, daemon=True).start()

    def report_ready(message: str) -> None:
        to_parent.send(_StartupResult(is_ready=True, message=message))

    with suppress(KeyboardInterrupt):
        try:
            run_server(listener, report_ready)
        except CapcriticError as error:
            # The parent answers with SIGTERM, which as an exception would print a traceback while this process exits.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            to_parent.send(_StartupResult(is_ready=False, message=str(error)))


def _stop_when_parent_dies() -> None:
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
