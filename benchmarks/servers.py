"""Real servers in processes of their own, for the benchmarks and the tests."""

import os
import random
import re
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
_PORTS = range(20_000, 32_768)  # Above those of Ray's workers, and below Linux's ephemeral ports.


def free_port() -> int:
    """Returns one that the system does not hand out by itself, or Ray could take it before its server starts."""
    while True:
        port = random.SystemRandom().choice(_PORTS)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def wait_until(condition: Callable[[], object], seconds: float = _START_SECONDS) -> None:
    end = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > end:
            raise TimeoutError(f"It did not happen in {seconds:g} seconds.")
        time.sleep(0.05)


class Program:
    """Can be killed and started again, on the same port and folder."""

    start_seconds: float = _START_SECONDS

    def __init__(self, command: list[str], folder: Path, ready: str, environment: Mapping[str, str]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        inherited = {name: value for name, value in os.environ.items() if not re.match("CAPCRITIC_(?!CACHE)", name)}
        self.command, self._folder, self._ready = command, folder, ready
        self._environment = inherited | dict(environment)
        self.start()

    def start(self) -> None:
        with (self._folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                self.command, stdout=log, stderr=log, cwd=self._folder, env=self._environment
            )
        try:
            wait_until(lambda: self._ready in self.log or self.process.poll() is not None, self.start_seconds)
            if self._ready not in self.log:
                raise RuntimeError(f"{self.command[0]} did not start:\n{self.log}")
        except BaseException:
            self.stop()  # No `with` block has been entered, so nothing else would.
            raise

    @property
    def log(self) -> str:
        return (self._folder / "log").read_text()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def stop(self) -> None:
        """Asks the process to end before killing it, so that it can end its own children."""
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(60)
        self.kill()

    def actors(self, kind: str) -> list[psutil.Process]:
        """Among its descendants, the Ray actors of that class."""
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                found += [child] if "".join(child.cmdline()).startswith(f"ray::{kind}") else []
        return found

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class Service(Program):
    def __init__(self, folder: Path, *arguments: object, **environment: str) -> None:
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        command = [sys.executable, "-m", "capcritic", "serve", "--port", self.port, "--store", folder, *arguments]
        super().__init__([*map(str, command)], folder, "Serving on", environment)


class Redis(Program):
    def __init__(self, folder: Path, *arguments: str) -> None:
        port = free_port()
        self.url, self.client = f"redis://127.0.0.1:{port}", redis.Redis("127.0.0.1", port)
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), *arguments]
        super().__init__(command, folder, "Ready to accept connections", {})
