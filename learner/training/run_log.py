"""A run's log: its metrics in `metrics.jsonl` and for TensorBoard, and a few of RL's captions in `samples.jsonl`."""

import io
import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from capcritic.common.errors import StorageError
from capcritic.common.files import reporting_write_errors, write_atomically
from capcritic.learner.objectives.samples import TrainingSample

FORMAT_VERSION = 1
# These fields of a record are not metrics.
_HEADER_FIELDS = ("format_version", "stage", "step", "time")


@dataclass(frozen=True)
class LogEntry:
    """What a run logs at one time: either the mean metrics of its latest steps, or the scores of one validation."""

    stage: str
    """`xe` or `rl`."""
    step: int
    """The number of updates that the stage has made."""
    metrics: dict[str, float]
    samples: list[TrainingSample] = field(default_factory=list)
    """A few of the captions that RL sampled in this step."""


Observer = Callable[[LogEntry], object]
"""A callback that gets each entry that is logged."""


class RunLog:
    """The log files of a run folder.

    Unlike TensorBoard's own writer, it writes in the caller's thread, so that a full disk is an error and not a hang.
    """

    def __init__(self, run: Path, observers: Sequence[Observer] = ()) -> None:
        self._observers = observers
        self._metrics_path = run / "metrics.jsonl"
        self._samples_path = run / "samples.jsonl"
        self._events_path = run / "tensorboard" / "events.out.tfevents.capcritic"

    def rewind(self, stage: str, step: int) -> None:
        """Removes what `stage` logged after `step`, since those steps are about to be trained again."""

        def is_kept(record: dict[str, Any]) -> bool:
            return record["stage"] != stage or record["step"] <= step

        records = _read_lines(self._metrics_path, is_kept)
        events = [_to_event(record) for record in records]
        _replace_if_changed(self._metrics_path, b"".join(map(_to_json_line, records)))
        _replace_if_changed(self._events_path, _serialize_events([Event(file_version="brain.Event:2"), *events]))
        if self._samples_path.exists():
            sample_records = _read_lines(self._samples_path, is_kept)
            _replace_if_changed(self._samples_path, b"".join(map(_to_json_line, sample_records)))

    def records(self, stage: str) -> list[dict[str, Any]]:
        """Returns the records of metrics that `stage` has logged, oldest first."""
        return _read_lines(self._metrics_path, keep=lambda record: record["stage"] == stage)

    def samples_by_step(self) -> dict[int, list[TrainingSample]]:
        """Returns the captions that RL has logged, oldest first."""
        samples_by_step = {}
        with _reporting_damage(self._samples_path):
            for record in _read_lines(self._samples_path, keep=lambda record: record["stage"] == "rl"):
                samples_by_step[record["step"]] = [TrainingSample(**sample) for sample in record["samples"]]
        return samples_by_step

    def write(self, entry: LogEntry) -> None:
        """Appends an entry to the files, and passes it to the observers."""
        header = {"format_version": FORMAT_VERSION, "stage": entry.stage, "step": entry.step}
        record = {**header, "time": time.time(), **entry.metrics}
        _append(self._metrics_path, _to_json_line(record))
        _append(self._events_path, _serialize_events([_to_event(record)]))
        if entry.samples:
            samples = [sample.model_dump() for sample in entry.samples]
            _append(self._samples_path, _to_json_line({**header, "samples": samples}))

        for observer in self._observers:
            observer(entry)


def _read_lines(path: Path, keep: Callable[[dict[str, Any]], bool]) -> list[dict[str, Any]]:
    if not path.exists():
        return []
    # Anything after the last newline is a line that a crash cut short.
    lines = path.read_bytes().split(b"\n")[:-1]
    with _reporting_damage(path):
        records = [json.loads(line) for line in lines]
        return [record for record in records if keep(record)]


@contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError) as error:
        raise StorageError(f"{path} is damaged ({error}). Move it away to go on without it.") from error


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
