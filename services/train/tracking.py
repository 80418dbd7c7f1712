"""Feeds a run's log to its trackers from threads of their own, so that a slow or broken tracker never stops the run."""

import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from threading import Thread
from typing import Any

from pydantic import BaseModel

from capcritic.common.console import say
from capcritic.common.deadline import Deadline
from capcritic.common.files import read_record, write_json
from capcritic.learner.training.run_log import LogEntry, Observer
from capcritic.services.train.run_folder import RunFolder
from capcritic.services.train.trackers import TrackedRun, Tracker, start_tracker

_IDENTITY_FILE = "tracking.json"
FINISH_TIMEOUT_SECONDS = 60
"""How long the end of a run waits for its trackers to catch up."""
_MAX_QUOTED_CHARACTERS = 300
# MLflow's errors quote its URL, which may hold these.
_USER_AND_PASSWORD = re.compile(r"//\S*@")


class _Identity(BaseModel):
    """The content of a run's tracking.json."""

    format_version: int = 1
    id: uuid.UUID


class _TrackerThread:
    """An observer that passes the entries on to one tracker. An entry that the tracker fails to take is dropped."""

    def __init__(self, name: str, run: TrackedRun) -> None:
        self._name = name
        self._run = run
        self._tracker: Tracker | None = None
        self._has_warned = False
        self._has_succeeded = False
        self._entries: SimpleQueue[LogEntry | None] = SimpleQueue()
        self._thread = Thread(target=self._send_all, name=name, daemon=True)
        self._thread.start()

    def __call__(self, entry: LogEntry) -> None:
        self._entries.put(entry)

    def finish(self, has_succeeded: bool) -> None:
        self._has_succeeded = has_succeeded
        self._entries.put(None)

    def wait(self, deadline: Deadline) -> None:
        self._thread.join(deadline.seconds_left)
        if self._thread.is_alive():
            say(f"Warning: {self._name} does not answer, so it lacks some of this run's log. metrics.jsonl has it all.")

    def _send_all(self) -> None:
        while entry := self._entries.get():
            with self._warning_of_errors():
                # A tracker that was down at the start is tried again with each entry.
                self._tracker = self._tracker or start_tracker(self._name, self._run)
                self._tracker.log(entry)
        if self._tracker:
            with self._warning_of_errors():
                self._tracker.finish(self._has_succeeded)

    @contextmanager
    def _warning_of_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each client has errors of its own.
            if not self._has_warned:
                cause = _USER_AND_PASSWORD.sub("//", str(error))[:_MAX_QUOTED_CHARACTERS]
                say(f"Warning: {self._name} failed, and the run goes on. metrics.jsonl has its whole log. {cause}")
            self._has_warned = True


@contextmanager
def tracking(names: Sequence[str], callback: Observer | None, run: RunFolder) -> Iterator[list[Observer]]:
    """Yields an observer for each tracker, and the user's callback. The trackers also get the run's final scores."""
    callbacks = [callback] if callback else []
    if not names:
        yield callbacks
        return

    tracked = TrackedRun(run.path, run.path.resolve().name, _run_identity(run), _flatten(run.record.recipe))
    threads = [_TrackerThread(name, tracked) for name in names]
    try:
        yield [*threads, *callbacks]
    finally:
        for thread in threads:
            if run.record.results:
                thread(LogEntry("final", step=0, metrics=_flatten(run.record.results, separator="/")))
            thread.finish(has_succeeded=run.is_finished)
        deadline = Deadline(FINISH_TIMEOUT_SECONDS)
        for thread in threads:
            thread.wait(deadline)


def _run_identity(run: RunFolder) -> str:
    path = run.path / _IDENTITY_FILE
    if not path.exists():
        write_json(path, _Identity(id=uuid.uuid4()).model_dump(mode="json"))
    return read_record(_Identity, path).id.hex


def _flatten(table: Mapping[str, Any], separator: str = ".") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in table.items():
        if isinstance(value, Mapping) and value:
            flat |= {f"{name}{separator}{key}": inner for key, inner in _flatten(value, separator).items()}
        else:
            flat[name] = value
    return flat
