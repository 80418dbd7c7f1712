"""Runs real servers as child processes on the loopback address, for the benchmarks and the tests."""

import os
import random
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil
import redis

_START_SECONDS = 300
_STOP_SECONDS = 60
# These ports are above those of Ray's workers, and below Linux's ephemeral ports.
_PORTS = range(20_000, 32_768)


def free_port() -> int:
    """Returns an unused port.

    The port is not an ephemeral one, since the system could give that to Ray before the server has bound it.
    """
    while True:
        port = random.SystemRandom().choice(_PORTS)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def wait_until(condition: Callable[[], object], seconds: float = _START_SECONDS, poll_seconds: float = 0.05) -> None:
    """Polls `condition` until it is true. Raises `TimeoutError` if that takes longer than `seconds`."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"The condition was not met within {seconds:g} seconds.")
        time.sleep(poll_seconds)


def _inherited_environment() -> dict[str, str]:
    """Returns this process's environment without capcritic's variables, except for those that locate its cache."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("CAPCRITIC_") or name.startswith("CAPCRITIC_CACHE")
    }


class ServerProcess:
    """A server in a child process, which can be killed and started again with the same command and folder."""

    start_seconds: float = _START_SECONDS
    """The longest that `start` waits for the server to be ready."""

    def __init__(self, command: list[str], folder: Path, ready_message: str, environment: Mapping[str, str]) -> None:
        """Starts the command in `folder`, and returns once it has printed `ready_message`."""
        folder.mkdir(parents=True, exist_ok=True)
        self.command = command
        self._folder = folder
        self._ready_message = ready_message
        self._environment = _inherited_environment() | dict(environment)
        self.start()

    def start(self) -> None:
        """Starts the server and waits until it is ready. Raises `RuntimeError` if it exits first."""
        with (self._folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                self.command, stdout=log, stderr=log, cwd=self._folder, env=self._environment
            )

        try:
            wait_until(lambda: self._is_ready() or self.process.poll() is not None, self.start_seconds)
            if not self._is_ready():
                raise RuntimeError(f"{self.command[0]} did not start:\n{self.log}")
        except BaseException:
            # The caller has not entered its `with` block yet, so nothing else would stop the process.
            self.stop()
            raise

    def _is_ready(self) -> bool:
        return self._ready_message in self.log

    @property
    def log(self) -> str:
        """The text that the server has written to standard output and standard error since its last start."""
        return (self._folder / "log").read_text()

    def kill(self) -> None:
        """Ends the server with SIGKILL, as a crash would."""
        self.process.kill()
        self.process.wait()

    def stop(self) -> None:
        """Sends SIGTERM so that the server can end its own children, and kills the server if it does not exit."""
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_STOP_SECONDS)
        self.kill()

    def actors(self, class_name: str) -> list[psutil.Process]:
        """Returns the processes among the server's descendants that are Ray actors of the named class."""
        actors = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                process_title = "".join(child.cmdline())
                if process_title.startswith(f"ray::{class_name}"):
                    actors.append(child)
        return actors

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class Service(ServerProcess):
    """A `capcritic serve` process on a free port, which stores its reference sets in `folder`."""

    def __init__(self, folder: Path, *arguments: object, **environment: str) -> None:
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"

        command = [sys.executable, "-m", "capcritic", "serve", "--port", str(self.port), "--store", str(folder)]
        command += [str(argument) for argument in arguments]
        super().__init__(command, folder, ready_message="Serving on", environment=environment)


class Redis(ServerProcess):
    """A `redis-server` process on a free port, with a client for it."""

    def __init__(self, folder: Path, *arguments: str) -> None:
        port = free_port()
        self.url = f"redis://127.0.0.1:{port}"
        self.client = redis.Redis("127.0.0.1", port)

        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), *arguments]
        super().__init__(command, folder, ready_message="Ready to accept connections", environment={})
