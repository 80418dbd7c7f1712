"""A run's folder: who may write to it, what it was started with, and how far it has come."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field

from capcritic.common.console import say
from capcritic.common.errors import SettingError, StorageError, bulleted
from capcritic.common.files import draft_of, read_record, write_json, writing
from capcritic.services.recipes import Recipe, build_recipe, differences

SAMPLE_FOLDER, REPORT = "sample", "report.html"
_RECORD, _LOCK = "run.json", ".lock"
_BEFORE_THE_RECORD = {_LOCK, SAMPLE_FOLDER, *(draft_of(Path(name)).name for name in (SAMPLE_FOLDER, _RECORD))}

Scores = dict[str, float]


class StageRecord(BaseModel):
    steps: int
    best_step: int


class RunRecord(BaseModel):
    format_version: int = 4
    recipe: dict[str, Any]
    inputs: dict[str, str]
    """Digests of the data, the encoders and the `--from` model. A run goes on only with the same ones."""
    environment: dict[str, str]
    """What may change between starts, though it can change the rounding."""
    stages: dict[str, StageRecord] = Field(default_factory=dict)
    """Those that have finished."""
    seconds: dict[str, float] = Field(default_factory=dict)
    """Spent outside the stages, by activity, over all starts."""
    results: dict[str, dict[str, Scores]] | None = None
    """By model, then by split. Written last: a run that has results is finished."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._record = read_record(RunRecord, path / _RECORD) if (path / _RECORD).exists() else None

    @property
    def record(self) -> RunRecord:
        assert self._record is not None, "begin() comes first"
        return self._record

    @property
    def recipe(self) -> Recipe | None:
        """The one that it was begun with."""
        return build_recipe(self._record.recipe, str(self.path / _RECORD)) if self._record else None

    @property
    def is_finished(self) -> bool:
        return self._record is not None and self._record.results is not None

    def require_same_recipe(self, recipe: Recipe) -> None:
        if stored := self.recipe:
            self._refuse_changes(list(differences(stored, recipe).values()))

    def begin(self, recipe: Recipe, inputs: dict[str, str], environment: dict[str, str]) -> None:
        """Record a new run, or check that this is the one that was started here."""
        if self._record is None:
            self._record = RunRecord(recipe=recipe.model_dump(mode="json"), inputs=inputs, environment=environment)
        stored = self._record
        changed = [name for name in stored.inputs | inputs if stored.inputs.get(name) != inputs.get(name)]
        self._refuse_changes([f"{name}: not the same" for name in changed])
        if stored.results is None:
            for name, value in environment.items():
                if stored.environment.get(name, value) != value:
                    say(f"Going on with {name} {value}; this run last had {stored.environment[name]}.")
            stored.environment = environment
            self.save()

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.record.seconds[activity] = self.record.seconds.get(activity, 0) + time.perf_counter() - started

    def reload(self) -> None:
        """After other processes have trained in it."""
        self._record = read_record(RunRecord, self.path / _RECORD)

    def save(self) -> None:
        write_json(self.path / _RECORD, self.record.model_dump(mode="json"))

    def _refuse_changes(self, changes: list[str]) -> None:
        if changes:
            state = "an unfinished" if self.record.results is None else "a finished"
            raise SettingError(
                f"{self.path} holds {state} run that differs from this command:{bulleted(changes)}\n"
                "Repeat the run's own command, or give another --out (with --from to start from its model)."
            )


@contextmanager
def open_run(path: Path) -> Iterator[RunFolder]:
    """Hold the folder alone. The system releases the lock if the process is killed."""
    existed = path.exists()
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
        if not (path / _RECORD).exists() and any(entry.name not in _BEFORE_THE_RECORD for entry in path.iterdir()):
            raise StorageError(f"{path} is not empty, and is not a run. Give a new folder as --out.")
        lock = FileLock(path / _LOCK)
        try:
            lock.acquire(blocking=False)
        except Timeout as error:
            raise StorageError(f"Another process is training in {path}.") from error
    try:
        yield RunFolder(path)
    finally:
        lock.release()
        if not existed and not (path / _RECORD).exists():  # A command that was refused leaves no empty folder.
            with suppress(OSError):
                (path / _LOCK).unlink(missing_ok=True)
                path.rmdir()
