"""METEOR 1.5: one Java process, kept for as long as this one, which answers each line within a deadline."""

import atexit
import os
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

import numpy as np
from numpy.typing import NDArray

from capcritic.common.errors import RewardError
from capcritic.reward_server.rewards.base import Batch, SummedReward, Table
from capcritic.reward_server.rewards.java.runtime import english_tokens, jar_folder, java_command, sanitized

_ROWS_PER_LINE = 500
# Columns of the jar's statistics.
_LENGTHS, _CHUNKS, _MATCHED = slice(0, 2), -3, slice(-2, None)


class Meteor(SummedReward):
    title = "METEOR"
    is_only_a_metric = True

    def require_installed(self) -> None:
        jar_folder("meteor")
        java_command(self.title)

    def statistics(self, batch: Batch, state: None) -> Table:
        rows = shared_meteor().statistics(*english_tokens(batch, self.title))
        # In the jar's own sum over a corpus, a caption that matches whole adds no chunk.
        rows[(rows[:, _LENGTHS] == rows[:, _MATCHED]).all(axis=1) & (rows[:, _CHUNKS] == 1), _CHUNKS] = 0
        return rows

    def from_statistics(self, rows: Table) -> Table:
        return shared_meteor().scores(rows)


class MeteorJar:
    """Safe to share between threads. After a failure, the next call starts a new process."""

    def __init__(self, deadline_seconds: float = 300) -> None:
        self._deadline_seconds = deadline_seconds
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def statistics(self, candidates: Sequence[str], references: Sequence[Sequence[str]]) -> NDArray[np.float64]:
        """A row per tokenized caption."""
        lines = (
            " ||| ".join(["SCORE", *map(sanitized, texts), sanitized(candidate)])
            for candidate, texts in zip(candidates, references, strict=True)
        )
        return np.array([self._ask(line, 1)[0] for line in lines])

    def scores(self, statistics: NDArray[np.float64]) -> NDArray[np.float64]:
        scores = []
        for start in range(0, len(statistics), _ROWS_PER_LINE):
            rows = [" ".join(map(repr, row)) for row in statistics[start : start + _ROWS_PER_LINE].tolist()]
            scores += self._ask(" ||| ".join(["EVAL", *rows]), len(rows) + 1)[:-1]  # The last is their corpus score.
        return np.array(scores)[:, 0]

    def close(self) -> None:
        if self._process is not None:
            process, self._process = self._process, None
            process.kill()
            self._worker.shutdown()
            with suppress(OSError), process, self._errors:
                pass

    def _ask(self, line: str, answers: int) -> list[list[float]]:
        with self._lock:
            process = self._process if self._process and self._process.poll() is None else self._start()
            try:
                return self._worker.submit(_exchange, process, line, answers).result(self._deadline_seconds)
            except BaseException as error:  # Also Ctrl-C, or the answer that is on its way would go to the next call.
                self._errors.seek(0)
                said = self._errors.read(2000).decode(errors="replace").strip()
                self.close()
                if isinstance(error, TimeoutError):
                    raise RewardError(f"METEOR gave no answer in {self._deadline_seconds:g} seconds.") from None
                if isinstance(error, OSError | ValueError):
                    raise RewardError(f"METEOR's Java process failed: {said or error}") from error
                raise

    def _start(self) -> subprocess.Popen[bytes]:
        self.close()
        jar = jar_folder("meteor") / "meteor-1.5.jar"
        # Java's own warnings would otherwise come on stdout, among the answers.
        options = ["-Xmx2G", "-XX:+DisplayVMOutputToStderr", "-XX:-UsePerfData"]
        command = [*java_command("METEOR"), *options, "-jar", str(jar), "-", "-", "-stdio", "-l", "en", "-norm"]
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (A file: a pipe that nobody reads would stall Java.)
        self._worker = ThreadPoolExecutor(1, "meteor")
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors)
        return self._process


def shared_meteor() -> MeteorJar:
    return _meteor_of(os.getpid())  # A forked child must not talk into its parent's pipes.


@cache
def _meteor_of(pid: int) -> MeteorJar:
    jar = MeteorJar()
    atexit.register(lambda: jar.close() if os.getpid() == pid else None)
    return jar


def _exchange(process: subprocess.Popen[bytes], line: str, answers: int) -> list[list[float]]:
    assert process.stdin is not None and process.stdout is not None
    process.stdin.write(line.encode() + b"\n")
    process.stdin.flush()
    rows = []
    for _ in range(answers):
        if not (answer := process.stdout.readline().decode().split()):
            raise OSError("it ended without an answer")
        rows.append([*map(float, answer)])
    return rows
