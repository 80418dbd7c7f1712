"""Keeps a remote judge's answers on disk, so that no question is paid for twice."""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from capcritic.common.errors import StorageError
from capcritic.embedder.questions.question import Question
from capcritic.embedder.serving.models import Vectors

_FILE_NAME = "judge-answers-v1.sqlite"
_LOCK_WAIT_SECONDS = 60


class AnswerCache:
    """One judge's answers, in a SQLite file that all judges and processes share. Use it from one thread only.

    The file holds hashes and probabilities, and no text.
    """

    def __init__(self, folder: Path, judge_identity: str) -> None:
        """`judge_identity` must cover everything but the question that shapes an answer."""
        self._path = folder / _FILE_NAME
        self._judge_identity = judge_identity
        with self._reporting_errors():
            folder.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(self._path, timeout=_LOCK_WAIT_SECONDS, isolation_level=None)
            # With these two, a write waits for no disk flush, and a power cut still cannot damage the file.
            self._database.execute("PRAGMA journal_mode = WAL")
            self._database.execute("PRAGMA synchronous = NORMAL")
            self._database.execute(
                "CREATE TABLE IF NOT EXISTS answers (key BLOB PRIMARY KEY, probabilities BLOB) WITHOUT ROWID"
            )

    def get(self, question: Question) -> Vectors | None:
        """Returns the stored probabilities of the question's answers, or None if it has not been asked."""
        with self._reporting_errors():
            rows = self._database.execute("SELECT probabilities FROM answers WHERE key = ?", [self._key(question)])
            row = rows.fetchone()
        return None if row is None else np.frombuffer(row[0], "<f4")

    def put(self, question: Question, probabilities: Vectors) -> None:
        row = (self._key(question), probabilities.astype("<f4").tobytes())
        with self._reporting_errors():
            self._database.execute("INSERT OR IGNORE INTO answers VALUES (?, ?)", row)

    def _key(self, question: Question) -> bytes:
        return hashlib.sha256(f"{self._judge_identity}\0{question.key}".encode(errors="replace")).digest()

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise StorageError(
                f"Cannot use {self._path}, the cache of the judge's answers: {error}. If it is damaged, delete it."
            ) from error
