"""A run's folder: its lock, and its `run.json`, which records how the run began and how far it has come."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field

from capcritic.common.console import say
from capcritic.common.errors import SettingError, StorageError, format_indented_list
from capcritic.common.files import read_record, reporting_write_errors, temporary_path_for, write_json
from capcritic.common.readers.options import READING_VERSION
from capcritic.services.recipes import Recipe, build_recipe, read_recipe, recipe_differences, upgrade_stored_recipe
from capcritic.services.recipes.connections import require_named_urls, with_connections_of
from capcritic.services.recipes.resolution import Resolution
from capcritic.services.recipes.schema import setting_keys
from capcritic.services.train.sample import is_built_in_sample

SAMPLE_FOLDER = "sample"
REPORT_FILE = "report.html"
JUDGE_SETTING = "report.judge"
"""This setting may change when a run is resumed, since it changes nothing that is trained."""
_RECORD = "run.json"
_LOCK = ".lock"
_DIGESTS_VERSION = 2
# What a command may leave in the folder if it is killed before it has written the record.
_FILES_BEFORE_RECORD = {_LOCK, temporary_path_for(Path(SAMPLE_FOLDER)).name, temporary_path_for(Path(_RECORD)).name}

Scores = dict[str, float]


class StageRecord(BaseModel):
    """How long a finished stage ran, and at which step it had its best model."""

    steps: int
    best_step: int


class RunRecord(BaseModel):
    """The content of `run.json`."""

    format_version: int = 6
    recipe: dict[str, Any]
    built_in: str | None = None
    """The built-in recipe that the command named, or "". It is None in the records of early releases."""
    given: list[str] = Field(default_factory=list)
    """The keys of the settings that the user gave, in flags or in a recipe file. Early releases left it empty."""
    inputs: dict[str, str]
    """Digests of the data, the encoders and the `--from` model. A run is resumed only with the same ones."""
    digests_version: int = 1
    """The version of the way in which those digests are computed. Earlier releases had only version 1."""
    reading_version: int = 1
    """The version of the rules by which the run's captions were read. Early releases had only version 1."""
    environment: dict[str, str]
    """The device, the back end and the like. These may change between starts, though that can change the rounding."""
    stages: dict[str, StageRecord] = Field(default_factory=dict)
    """The stages that have finished."""
    seconds: dict[str, float] = Field(default_factory=dict)
    """The time spent outside the stages, by activity, summed over all starts."""
    as_it_came: dict[str, Scores] | None = None
    """A pretrained model's zero-shot scores, by split. They join the results under the name `start`."""
    results: dict[str, dict[str, Scores]] | None = None
    """The scores by model and then by split. They are written last, so a run that has results is finished."""


def keys_given_by_user(resolution: Resolution, built_in: str) -> frozenset[str]:
    """Returns the keys of the settings that the user wrote down, which must not change when a run is resumed.

    A built-in recipe's settings are not among them, so that a release may change one without stranding older runs.
    """
    if built_in:
        return resolution.flag_keys
    return resolution.flag_keys | resolution.recipe_keys


class RunFolder:
    """Reads and writes the record of the run in a folder, which need not exist yet."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._record: RunRecord | None = None
        if (path / _RECORD).exists():
            self.reload()

    @property
    def has_begun(self) -> bool:
        return self._record is not None

    @property
    def hashes_whole_model(self) -> bool:
        """Whether the run is from a release that hashed an adapter together with its base model, as one model."""
        return self._record is not None and self._record.digests_version == 1

    @property
    def is_finished(self) -> bool:
        return self._record is not None and self._record.results is not None

    @property
    def record(self) -> RunRecord:
        assert self._record is not None, "create_record() comes first"
        return self._record

    @property
    def recipe(self) -> Recipe | None:
        """Returns the recipe that the run began with, or None if it has not begun."""
        if self._record is None:
            return None
        return build_recipe(upgrade_stored_recipe(self._record.recipe, resumed=True), str(self.path / _RECORD))

    def resume_recipe(self, resolution: Resolution, built_in: str) -> Recipe:
        """Returns the recipe that the run began with, even where a default has changed since.

        Raises `SettingError` if the command, whose settings are `resolution`, asks for something else.
        """
        stored = self.recipe
        assert stored is not None
        given_keys = keys_given_by_user(resolution, built_in)
        require_named_urls(stored, stored, given_keys, owner="The run in --out")
        stored = with_connections_of(resolution.recipe, stored)
        if JUDGE_SETTING in given_keys:
            stored = stored.model_copy(update={"report": resolution.recipe.report})

        changes = recipe_differences(stored, resolution.recipe)
        changes.pop(JUDGE_SETTING, None)

        # These are the settings that the user chose, in this command or in the one that began the run.
        chosen_keys = set(given_keys) | set(self.record.given)
        if self.record.built_in is None:
            if built_in:
                chosen_keys |= setting_keys(read_recipe(built_in))
        elif self.record.built_in != built_in:
            chosen_keys |= changes.keys() - resolution.open_keys

        # A setting that was given then, and is left to the data now, would get another value than it had.
        for key in resolution.open_keys & chosen_keys:
            changes[key] = f"{key}: was set, and now is not"
        self._refuse_changes([line for key, line in changes.items() if key in chosen_keys])

        kept = [line.partition(" -> ")[0] for key, line in changes.items() if key not in resolution.open_keys]
        if kept:
            say(
                f"{self.path} keeps these settings that it began with, which a new run would not get:"
                f"{format_indented_list(kept)}"
            )
        return stored

    def create_record(self, recipe: Recipe, resolution: Resolution, built_in: str, inputs: dict[str, str]) -> None:
        """Makes the record of a new run, which `begin` then writes."""
        self._record = RunRecord(
            recipe=recipe.model_dump(mode="json"),
            built_in=built_in,
            given=sorted(keys_given_by_user(resolution, built_in)),
            inputs=inputs,
            digests_version=_DIGESTS_VERSION,
            reading_version=READING_VERSION,
            environment={},
        )

    def begin(self, inputs: dict[str, str], environment: dict[str, str]) -> None:
        """Checks that the digests in `inputs` are those that the run began with, and records this start."""
        recorded_inputs = self.record.inputs
        changed = [name for name in recorded_inputs | inputs if recorded_inputs.get(name) != inputs.get(name)]
        self._refuse_changes([f"{name}: not the same" for name in changed])

        for name, value in environment.items():
            last = self.record.environment.get(name, value)
            if last == value:
                continue
            if not self.is_finished:
                say(f"Going on with {name} {value}; this run last had {last}.")
            elif name.endswith("version"):
                say(f"Warning: this run had {name} {last}, not {value}. To train on the new code, give another --out.")

        if not self.is_finished:
            self.record.environment = environment
            self.save()

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        """Adds the time that the block takes to the record's total for this activity."""
        started = time.perf_counter()
        yield
        self.record.seconds[activity] = self.record.seconds.get(activity, 0) + time.perf_counter() - started

    def reload(self) -> None:
        """Reads the record from disk, as is needed after other processes have trained in the folder."""
        self._record = read_record(RunRecord, self.path / _RECORD)

    def save(self) -> None:
        """Writes the record to `run.json`."""
        write_json(self.path / _RECORD, self.record.model_dump(mode="json"))

    def _refuse_changes(self, changes: list[str]) -> None:
        if not changes:
            return
        state = "a finished" if self.is_finished else "an unfinished"
        raise SettingError(
            f"{self.path} holds {state} run that differs from this command:{format_indented_list(changes)}\n"
            "Repeat the run's own command, or give another --out (with --from to start from its model)."
        )


@contextmanager
def open_run(path: Path) -> Iterator[RunFolder]:
    """Creates the folder if need be, and locks it. The operating system releases the lock if the process is killed."""
    existed = path.exists()
    with reporting_write_errors(path):
        path.mkdir(parents=True, exist_ok=True)
        if not _is_run_or_empty(path):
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


def _is_run_or_empty(path: Path) -> bool:
    """Returns whether the folder holds a run, or at most what a command writes before the record."""
    if (path / _RECORD).exists():
        return True
    for entry in path.iterdir():
        is_sample = entry.name == SAMPLE_FOLDER and is_built_in_sample(entry)
        if not is_sample and entry.name not in _FILES_BEFORE_RECORD:
            return False
    return True
