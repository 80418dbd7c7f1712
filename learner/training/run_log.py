"""A run's metrics, which are written to `metrics.jsonl` and for TensorBoard."""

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
from capcritic.common.files import reporting_write_errors, write_atomically

FORMAT_VERSION = 1
# These fields of a record are not metrics.
_HEADER_FIELDS = ("format_version", "stage", "step", "time")

Observer = Callable[[str, int, dict[str, float]], None]
"""A callback that gets the stage, step and metrics of each record that is logged."""


class RunLog:
    """The metrics files of a run folder.

    Unlike TensorBoard's own writer, it writes in the caller's thread, so that a full disk is an error and not a hang.
    """

    def __init__(self, run: Path, observer: Observer | None = None) -> None:
        self._observer = observer
        self._jsonl_path = run / "metrics.jsonl"
        self._events_path = run / "tensorboard" / "events.out.tfevents.capcritic"

    def rewind(self, stage: str, step: int) -> None:
        """Removes what `stage` logged after `step`, since those steps are about to be trained again."""
        records = self._read(keep=lambda record: record["stage"] != stage or record["step"] <= step)
        lines = [_to_json_line(record) for record in records]
        events = [_to_event(record) for record in records]
        _replace_if_changed(self._jsonl_path, b"".join(lines))
        _replace_if_changed(self._events_path, _serialize_events([Event(file_version="brain.Event:2"), *events]))

    def records(self, stage: str) -> list[dict[str, Any]]:
        """Returns the records that `stage` has logged, oldest first."""
        return self._read(keep=lambda record: record["stage"] == stage)

    def write(self, stage: str, step: int, metrics: dict[str, float]) -> None:
        """Appends one record to both files, and passes it to the observer."""
        record = {"format_version": FORMAT_VERSION, "stage": stage, "step": step, "time": time.time(), **metrics}
        _append(self._jsonl_path, _to_json_line(record))
        _append(self._events_path, _serialize_events([_to_event(record)]))
        if self._observer:
            self._observer(stage, step, metrics)

    def _read(self, keep: Callable[[dict[str, Any]], bool]) -> list[dict[str, Any]]:
        if not self._jsonl_path.exists():
            return []
        # Anything after the last newline is a line that a crash cut short.
        lines = self._jsonl_path.read_bytes().split(b"\n")[:-1]
        try:
            records = [json.loads(line) for line in lines]
            return [record for record in records if keep(record)]
        except (ValueError, KeyError, TypeError) as error:
            raise StorageError(f"{self._jsonl_path} is damaged ({error}). Move it away to go on without it.") from error


def _append(path: Path, content: bytes) -> None:
    with reporting_write_errors(path), path.open("ab") as file:
        file.write(content)


def _replace_if_changed(path: Path, content: bytes) -> None:
    # A file that is already right is left in place, so that TensorBoard and `tail -f` go on following it.
    if not path.exists() or path.read_bytes() != content:
        write_atomically(path, content)


def _to_json_line(record: dict[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _to_event(record: dict[str, Any]) -> Event:
    values = [
        Summary.Value(tag=f"{record['stage']}/{name}", simple_value=value)
        for name, value in record.items()
        if name not in _HEADER_FIELDS
    ]
    return Event(wall_time=record["time"], step=record["step"], summary=Summary(value=values))


def _serialize_events(events: Iterable[Event]) -> bytes:
    """Returns the events in TensorBoard's record format."""
    buffer = io.BytesIO()
    writer = RecordWriter(buffer)
    for event in events:
        writer.write(event.SerializeToString())
    return buffer.getvalue()
