"""Several processes that answer on one socket. Each is a whole server, and they share a store as replicas do."""

import multiprocessing
import os
import signal
import socket
import tempfile
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from threading import Thread

from prometheus_client.multiprocess import mark_process_dead

from capcritic.common.console import say
from capcritic.common.errors import CapcriticError, RewardError
from capcritic.reward_server.http.metrics import SHARED_FOLDER

Server = Callable[[socket.socket, Callable[[str], None]], None]
"""Answers on the socket until it is told to stop. Once it is ready, it calls its second argument with what to tell."""
# Not a fork, which hangs once torch has used its threads.
_PROCESSES = multiprocessing.get_context("spawn")


def run_workers(server: Server, listener: socket.socket, count: int) -> None:
    """Until it is interrupted. A worker that dies is replaced, and one that cannot start stops them all."""
    workers: list[_Worker] = []
    with tempfile.TemporaryDirectory(prefix="capcritic-metrics-") as folder:
        os.environ[SHARED_FOLDER] = folder
        os.environ.setdefault("OMP_NUM_THREADS", str(max((os.cpu_count() or 1) // count, 1)))
        try:
            # The first goes alone, so that the others find the default set stored, and its vectors cached.
            workers.append(_Worker(server, listener))
            news = workers[0].wait_until_ready()
            workers += (_Worker(server, listener) for _ in range(count - 1))
            for worker in workers[1:]:
                worker.wait_until_ready()
            say(news)
            while True:
                ended = wait([worker.process.sentinel for worker in workers])
                for at in (at for at, worker in enumerate(workers) if worker.process.sentinel in ended):
                    workers[at].process.join()
                    say(f"A worker ended with status {workers[at].process.exitcode}. Starting another.")
                    mark_process_dead(workers[at].process.pid, folder)
                    workers[at] = _Worker(server, listener)
                    workers[at].wait_until_ready()
        finally:
            listener.close()
            for worker in workers:
                worker.process.terminate()
            for worker in workers:
                worker.process.join()


class _Worker:
    def __init__(self, server: Server, listener: socket.socket) -> None:
        self._news, theirs = _PROCESSES.Pipe(duplex=False)
        with theirs:
            self.process = _PROCESSES.Process(target=_work, args=(server, listener, theirs))
            self.process.start()

    def wait_until_ready(self) -> str:
        try:
            is_ready, news = self._news.recv()
        except EOFError:
            self.process.join()
            raise RewardError(f"A worker ended with status {self.process.exitcode} while it started.") from None
        if not is_ready:
            raise RewardError(news)
        return news


def _work(server: Server, listener: socket.socket, news: Connection) -> None:
    os.setpgrp()  # So that Ctrl-C reaches the parent alone, which does not take a worker that stops for a dead one.
    Thread(target=_stop_with_the_parent, daemon=True).start()
    with suppress(KeyboardInterrupt):
        try:
            server(listener, lambda text: news.send((True, text)))
        except CapcriticError as error:
            news.send((False, str(error)))


def _stop_with_the_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
