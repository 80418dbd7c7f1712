"""Sends a run's settings, metrics and samples to W&B, MLflow or Trackio, each through its own client.

A client takes its server, its project and its key from its usual environment variables.
"""

import os
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from capcritic.common.errors import SettingError, suggest
from capcritic.learner.training.run_log import LogEntry

DEFAULT_PROJECT = "capcritic"
_SAMPLE_COLUMNS = ["step", "image_id", "caption", "reward", "advantage"]
# The clients would otherwise report their use and their errors to their makers, whom the user has not named.
_NO_TELEMETRY = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    "GRADIO_ANALYTICS_ENABLED": "False",
}


@dataclass(frozen=True)
class TrackedRun:
    """What a tracker is told when a run starts or is resumed."""

    folder: Path
    name: str
    identity: str
    """An id that stays the same when the run is resumed, so that it goes on in the same run of the tracker."""
    settings: Mapping[str, Any]
    """The recipe's values by their dotted keys."""


class Tracker(Protocol):
    """One run in a tracker."""

    def __init__(self, run: TrackedRun) -> None: ...

    def log(self, entry: LogEntry) -> None: ...

    def finish(self, has_succeeded: bool) -> None: ...


class WandbTracker:
    """Weights & Biases."""

    def __init__(self, run: TrackedRun) -> None:
        import wandb

        self._wandb = wandb
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", DEFAULT_PROJECT),
            name=os.environ.get("WANDB_NAME", run.name),
            id=run.identity,
            resume="allow",
            dir=os.environ.get("WANDB_DIR", run.folder),
            config=dict(run.settings),
            reinit="create_new",  # The caller may have a run of its own.
            settings=wandb.Settings(console="off"),  # It would take over the terminal, progress bars and all.
        )
        # W&B's own step may only grow, and each stage counts from 0.
        for stage in ("xe", "rl"):
            self._run.define_metric(f"{stage}/*", step_metric=f"{stage}/step")

    def log(self, entry: LogEntry) -> None:
        values: dict[str, Any] = {**_metrics_by_stage(entry), f"{entry.stage}/step": entry.step}
        if entry.samples:
            values["rl/samples"] = self._wandb.Table(columns=[*_SAMPLE_COLUMNS], data=_sample_rows(entry))
        self._run.log(values)

    def finish(self, has_succeeded: bool) -> None:
        self._run.finish(exit_code=0 if has_succeeded else 1)


class MlflowTracker:
    """MLflow."""

    _IDENTITY_TAG = "capcritic_run"

    def __init__(self, run: TrackedRun) -> None:
        import mlflow

        self._entities = mlflow.entities
        self._client = mlflow.MlflowClient()
        experiment_id = self._find_experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME", DEFAULT_PROJECT))

        earlier = self._client.search_runs([experiment_id], f"tags.{self._IDENTITY_TAG} = '{run.identity}'")
        if earlier:
            self._run_id = earlier[0].info.run_id
            self._client.update_run(self._run_id, status="RUNNING")
            return

        tags = {self._IDENTITY_TAG: run.identity}
        self._run_id = self._client.create_run(experiment_id, run_name=run.name, tags=tags).info.run_id
        parameters = [self._entities.Param(self._as_key(key), str(value)) for key, value in run.settings.items()]
        self._client.log_batch(self._run_id, params=parameters)

    def log(self, entry: LogEntry) -> None:
        milliseconds = int(time.time() * 1000)
        metrics = [
            self._entities.Metric(self._as_key(name), value, milliseconds, entry.step)
            for name, value in _metrics_by_stage(entry).items()
        ]
        self._client.log_batch(self._run_id, metrics=metrics)
        if entry.samples:
            table = {"columns": _SAMPLE_COLUMNS, "data": _sample_rows(entry)}
            self._client.log_dict(self._run_id, table, f"samples/step-{entry.step:07}.json")

    def finish(self, has_succeeded: bool) -> None:
        self._client.set_terminated(self._run_id, "FINISHED" if has_succeeded else "KILLED")

    def _find_experiment(self, name: str) -> str:
        experiment = self._client.get_experiment_by_name(name)
        return experiment.experiment_id if experiment else self._client.create_experiment(name)

    @staticmethod
    def _as_key(name: str) -> str:
        """Replaces the characters that MLflow refuses, which the name of a user's reward may have."""
        return re.sub(r"[^\w./ -]", "_", name)


class TrackioTracker:
    """Hugging Face's Trackio."""

    def __init__(self, run: TrackedRun) -> None:
        import trackio

        self._trackio = trackio
        self._run = trackio.init(
            project=os.environ.get("TRACKIO_PROJECT", DEFAULT_PROJECT),
            name=f"{run.name}-{run.identity[:6]}",  # Trackio resumes a run by its name.
            resume="allow",
            config=dict(run.settings),
            embed=False,
        )

    def log(self, entry: LogEntry) -> None:
        values: dict[str, Any] = dict(_metrics_by_stage(entry))
        if entry.samples:
            values["rl/samples"] = self._trackio.Table(columns=_SAMPLE_COLUMNS, data=_sample_rows(entry))
        self._run.log(values, step=entry.step)

    def finish(self, has_succeeded: bool) -> None:
        self._run.finish()


TRACKERS: dict[str, type[Tracker]] = {"wandb": WandbTracker, "mlflow": MlflowTracker, "trackio": TrackioTracker}
"""The class of each tracker, by the name of its package."""


def check_tracker_names(names: str | Sequence[str] | None) -> list[str]:
    """Returns the trackers that `--log-to` names. Raises `SettingError` for one that is unknown or not installed."""
    listed = names if isinstance(names, str) else ",".join(names or ())
    trackers = list(dict.fromkeys(listed.lower().replace(",", " ").split()))
    for name in trackers:
        if name not in TRACKERS:
            raise SettingError(f"There is no tracker {name!r:.80} for --log-to. {suggest(name, TRACKERS)}")
        if find_spec(name) is None:
            raise SettingError(f"--log-to {name} needs its client. Run: pip install {name}")
    return trackers


def start_tracker(name: str, run: TrackedRun) -> Tracker:
    for variable, value in _NO_TELEMETRY.items():
        os.environ.setdefault(variable, value)
    return TRACKERS[name](run)


def _metrics_by_stage(entry: LogEntry) -> dict[str, float]:
    return {f"{entry.stage}/{name}": value for name, value in entry.metrics.items()}


def _sample_rows(entry: LogEntry) -> list[list[Any]]:
    return [[entry.step, sample.image_id, sample.caption, sample.reward, sample.advantage] for sample in entry.samples]
