"""Runs the command line in tests, and reads the files that a training run writes."""

import io
import json
import os
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest

from capcritic.services.cli.main import app

ROOT = Path(__file__).resolve().parents[2]
QUICK = Path(__file__).with_name("quick.toml")
CAPCRITIC = [sys.executable, "-m", "capcritic"]
_TIMING_KEYS = ("time", "step_seconds", "reward_wait", "validation_seconds")


def invoke(*arguments):
    """Runs a command in this process, which saves importing torch again. Errors are raised, not printed."""
    return app([str(argument) for argument in arguments], standalone_mode=False)


def train_arguments(data, run, *settings, rewards="inline", recipe=QUICK):
    """Returns the arguments of `capcritic train` on the CPU. A setting is a flag, or a `key=value` for `--set`."""
    arguments = ["train", data, "--out", run, "--rewards", rewards, "--device", "cpu"]
    if recipe:
        arguments += ["--recipe", recipe]
    for setting in settings:
        if setting.startswith("--"):
            arguments.append(setting)
        else:
            arguments += ["--set", setting]
    return [str(argument) for argument in arguments]


def train(data, run, *settings, **options):
    """Runs `capcritic train` in this process, with the arguments that `train_arguments` builds."""
    return invoke(*train_arguments(data, run, *settings, **options))


def released(commit, folder):
    """Unpacks a commit into `folder`, and returns an environment in which `python -m capcritic` runs that commit."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    if archive.returncode:
        pytest.skip("the release's commit is not in this clone")

    site = folder / "site"
    package = site / "capcritic"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        has_package_folder = "capcritic" in files.getnames()
        files.extractall(site if has_package_folder else package, filter="data")
    if not has_package_folder:
        # The repository's root is the package, and its top-level modules are kept in `services/public`.
        for file in (package / "services" / "public").iterdir():
            file.rename(package / file.name)
    return os.environ | {"PYTHONPATH": str(site)}


def start(command, **options):
    """Starts a command in a new process group, so that a test can signal the whole group as a terminal does."""
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True, **options
    )


def wait_for_step(process, run, stage, step):
    """Waits until the run has logged `step` of `stage`. Fails if the process ends first, or after five minutes."""
    deadline = time.monotonic() + 300
    while not any(row["stage"] == stage and row["step"] >= step for row in metrics(run)):
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def metrics(run):
    """Returns the rows that the run has logged so far."""
    path = run / "metrics.jsonl"
    if not path.exists():
        return []
    # The text after the last newline is either empty or a row that is still being written.
    complete_lines = path.read_text().split("\n")[:-1]
    return [json.loads(line) for line in complete_lines]


def record(run):
    """Returns the run's parsed `run.json`."""
    return json.loads((run / "run.json").read_text())


def contents(folder, pattern="*"):
    """Returns the bytes of every file under `folder` that matches `pattern`, by its relative path."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob(pattern) if path.is_file()}


def outcome(run):
    """Returns every output of a run that must not depend on interruptions or on the reward back end."""
    return {
        "models": contents(run / "models", "*.safetensors"),
        "checkpoints": contents(run / "checkpoints"),  # The last checkpoint has the final weights.
        "predictions": contents(run / "predictions"),
        "results": record(run)["results"],
        "metrics": [_without_timings(row) for row in metrics(run)],
    }


def _without_timings(row):
    return {key: value for key, value in row.items() if key not in _TIMING_KEYS}
