"""A run's folder: who may write to it, what it was started with, and how far it has come."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field

from capcritic.common.console import say
from capcritic.common.errors import SettingError, StorageError, bulleted
from capcritic.common.files import draft_of, read_record, write_json, writing
from capcritic.services.recipes import Recipe, as_released, build_recipe, differences, layered
from capcritic.services.sample import is_our_sample

SAMPLE_FOLDER, REPORT = "sample", "report.html"
_RECORD, _LOCK = "run.json", ".lock"
_BEFORE_THE_RECORD = {_LOCK, *(draft_of(Path(name)).name for name in (SAMPLE_FOLDER, _RECORD))}
CHANGED_SINCE_VERSION_4 = {"rl.best_by", "data.separate_copies"}

Scores = dict[str, float]


class StageRecord(BaseModel):
    steps: int
    best_step: int


class RunRecord(BaseModel):
    format_version: int = 5
    recipe: dict[str, Any]
    fitted: list[str] | None = None
    """The settings that were left to be chosen from the data. Earlier versions do not say."""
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
        if self._record is None:
            return None
        # Before there was a choice, the best model was the one with the highest CIDEr.
        stored = layered({"rl": {"best_by": "cider"}}, as_released(self._record.recipe))
        return build_recipe(stored, str(self.path / _RECORD))

    @property
    def is_finished(self) -> bool:
        return self._record is not None and self._record.results is not None

    def resumed(self, asked: Recipe, left_open: Collection[str]) -> Recipe:
        """The recipe that it was begun with, if that is the one `asked` for, apart from what the data was to decide."""
        stored, fitted = self.recipe, self.record.fitted
        assert stored is not None
        changes = differences(stored, asked)
        kept = {*left_open} if fitted is None else {*left_open} & {*fitted}
        if fitted is None:
            kept |= CHANGED_SINCE_VERSION_4
        # The data would give one that was set by hand some other value than the one that the command shows.
        dropped = {key: f"{key}: was set, and now is not" for key in {*left_open} - kept}
        self._refuse_changes([line for key, line in (dropped | changes).items() if key not in kept])
        return stored

    def begin(
        self, recipe: Recipe, fitted: Collection[str], inputs: dict[str, str], environment: dict[str, str]
    ) -> None:
        """Record a new run, or check that this is the one that was started here."""
        if self._record is None:
            settings = recipe.model_dump(mode="json")
            self._record = RunRecord(recipe=settings, fitted=sorted(fitted), inputs=inputs, environment=environment)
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


def _comes_before_the_record(entry: Path) -> bool:
    return entry.name in _BEFORE_THE_RECORD or (entry.name == SAMPLE_FOLDER and is_our_sample(entry))


@contextmanager
def open_run(path: Path) -> Iterator[RunFolder]:
    """Hold the folder alone. The system releases the lock if the process is killed."""
    existed = path.exists()
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
        if not (path / _RECORD).exists() and not all(map(_comes_before_the_record, path.iterdir())):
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
