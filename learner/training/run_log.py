"""A run's measurements, in `metrics.jsonl` and for TensorBoard."""

import io
import json
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from capcritic.common.errors import StorageError
from capcritic.common.files import write_atomically, writing

FORMAT_VERSION = 1
_NOT_METRICS = ("format_version", "stage", "step", "time")

Observer = Callable[[str, int, dict[str, float]], None]
"""Is told the stage, step and metrics of each line."""


class RunLog:
    """Writes in the caller's thread, unlike TensorBoard's own writer, so that a full disk is an error and no hang."""

    def __init__(self, run: Path, observer: Observer | None = None) -> None:
        self._observer = observer
        self._lines = run / "metrics.jsonl"
        self._events = run / "tensorboard" / "events.out.tfevents.capcritic"

    def rewind(self, stage: str, step: int) -> None:
        """Forget what `stage` logged after `step`, which is about to be trained again."""
        records = self._read(lambda each: each["stage"] != stage or each["step"] <= step)
        events = [Event(file_version="brain.Event:2"), *map(_as_event, records)]
        for path, content in ((self._lines, b"".join(map(_as_line, records))), (self._events, _framed(events))):
            # A file that is right is left in place, so that TensorBoard and `tail -f` go on following it.
            if not path.exists() or path.read_bytes() != content:
                write_atomically(path, content)

    def records(self, stage: str) -> list[dict[str, Any]]:
        return self._read(lambda each: each["stage"] == stage)

    def write(self, stage: str, step: int, metrics: dict[str, float]) -> None:
        record = {"format_version": FORMAT_VERSION, "stage": stage, "step": step, "time": time.time(), **metrics}
        for path, content in ((self._lines, _as_line(record)), (self._events, _framed([_as_event(record)]))):
            with writing(path), path.open("ab") as file:
                file.write(content)
        if self._observer:
            self._observer(stage, step, metrics)

    def _read(self, wanted: Callable[[dict[str, Any]], bool]) -> list[dict[str, Any]]:
        # What follows the last newline is a line that a crash cut short.
        lines = self._lines.read_bytes().split(b"\n")[:-1] if self._lines.exists() else []
        try:
            return [*filter(wanted, map(json.loads, lines))]
        except (ValueError, KeyError, TypeError) as error:
            raise StorageError(f"{self._lines} is damaged ({error}). Move it away to go on without it.") from error


def _as_line(record: dict[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _as_event(record: dict[str, Any]) -> Event:
    values = [
        Summary.Value(tag=f"{record['stage']}/{name}", simple_value=value)
        for name, value in record.items()
        if name not in _NOT_METRICS
    ]
    return Event(wall_time=record["time"], step=record["step"], summary=Summary(value=values))


def _framed(events: Iterable[Event]) -> bytes:
    buffer = io.BytesIO()
    writer = RecordWriter(buffer)
    for event in events:
        writer.write(event.SerializeToString())
    return buffer.getvalue()
