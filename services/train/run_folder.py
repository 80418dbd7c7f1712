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
from capcritic.common.readers.options import READING_VERSION
from capcritic.services.recipes import Recipe, build_recipe, differences, keys_of, read_recipe, upgraded
from capcritic.services.recipes.choice import Asked
from capcritic.services.train.sample import is_our_sample

SAMPLE_FOLDER, REPORT = "sample", "report.html"
_RECORD, _LOCK = "run.json", ".lock"
_BEFORE_THE_RECORD = {_LOCK, *(draft_of(Path(name)).name for name in (SAMPLE_FOLDER, _RECORD))}

Scores = dict[str, float]


class StageRecord(BaseModel):
    steps: int
    best_step: int


class RunRecord(BaseModel):
    format_version: int = 5
    recipe: dict[str, Any]
    built_in: str | None = None
    given: list[str] = Field(default_factory=list)
    """The built-in recipe that the command named, and the settings that it gave. Earlier versions do not say."""
    inputs: dict[str, str]
    """Digests of the data, the encoders and the `--from` model. A run goes on only with the same ones."""
    reading_version: int = 1
    """The version of the rules by which its captions were read. Earlier releases had only the first."""
    environment: dict[str, str]
    """What may change between starts, though it can change the rounding."""
    stages: dict[str, StageRecord] = Field(default_factory=dict)
    """Those that have finished."""
    seconds: dict[str, float] = Field(default_factory=dict)
    """Spent outside the stages, by activity, over all starts."""
    as_it_came: dict[str, Scores] | None = None
    """A pretrained model's scores before XE, by split. They join the results as `start`."""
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
        stored = upgraded(self._record.recipe, resumed=True) if self._record else None
        return None if stored is None else build_recipe(stored, str(self.path / _RECORD))

    @property
    def is_finished(self) -> bool:
        return self._record is not None and self._record.results is not None

    def resumed(self, asked: Asked) -> Recipe:
        """The recipe that it was begun with, whatever the defaults are now, unless the command asks for another."""
        stored, record = self.recipe, self.record
        assert stored is not None
        if "report.judge" in asked.given:  # It changes nothing that was trained.
            stored = stored.model_copy(update={"report": asked.recipe.report})
        changes, chosen = differences(stored, asked.recipe), {*asked.given, *record.given}
        changes.pop("report.judge", None)
        if record.built_in is None:
            chosen |= keys_of(read_recipe(asked.built_in)) if asked.built_in else set()
        elif record.built_in != asked.built_in:
            chosen |= changes.keys() - asked.left_open
        # The data would give one that was set by hand some other value than the one that the command shows.
        changes |= {key: f"{key}: was set, and now is not" for key in asked.left_open & chosen}
        self._refuse_changes([line for key, line in changes.items() if key in chosen])
        if kept := [line.partition(" -> ")[0] for key, line in changes.items() if key not in asked.left_open]:
            say(f"{self.path} keeps these settings that it began with, which a new run would not get:{bulleted(kept)}")
        return stored

    def begin(self, recipe: Recipe, asked: Asked, inputs: dict[str, str], environment: dict[str, str]) -> None:
        """Record a new run, or check that this is the one that was started here."""
        command: dict[str, Any] = {"recipe": recipe.model_dump(mode="json"), "built_in": asked.built_in}
        command["reading_version"] = READING_VERSION
        self._record = self._record or RunRecord(given=sorted(asked.given), inputs=inputs, environment={}, **command)
        stored = self._record
        changed = [name for name in stored.inputs | inputs if stored.inputs.get(name) != inputs.get(name)]
        self._refuse_changes([f"{name}: not the same" for name in changed])
        for name, value in environment.items():
            if (last := stored.environment.get(name, value)) != value and stored.results is None:
                say(f"Going on with {name} {value}; this run last had {last}.")
            elif last != value and name.endswith("version"):
                say(f"Warning: this run had {name} {last}, not {value}. To train on the new code, give another --out.")
        if stored.results is None:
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
