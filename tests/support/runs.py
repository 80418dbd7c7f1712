"""Running the command line, and reading what it wrote."""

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


def invoke(*arguments):
    """In this process, which spares importing torch again. Errors are raised, not printed."""
    return app([str(argument) for argument in arguments], standalone_mode=False)


def train_arguments(data, run, *settings, rewards="inline", recipe=QUICK):
    arguments = ["train", data, "--out", run, "--rewards", rewards, "--device", "cpu"]
    arguments += ["--recipe", recipe] if recipe else []
    for setting in settings:
        arguments += [setting] if setting.startswith("--") else ["--set", setting]
    return [str(argument) for argument in arguments]


def train(data, run, *settings, **options):
    return invoke(*train_arguments(data, run, *settings, **options))


def released(commit, folder):
    """The environment in which `python -m capcritic` is that release."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    if archive.returncode:
        pytest.skip("the release's commit is not in this clone")
    site = folder / "site"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        has_its_own_package = "capcritic" in files.getnames()
        files.extractall(site if has_its_own_package else site / "capcritic", filter="data")
    if not has_its_own_package:
        for file in (site / "capcritic" / "services" / "public").iterdir():
            file.rename(site / "capcritic" / file.name)
    return os.environ | {"PYTHONPATH": str(site)}


def start(command, **options):
    """In its own process group, so that it can be signalled as a terminal does it."""
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True, **options
    )


def wait_for_step(process, run, stage, step):
    deadline = time.monotonic() + 300
    while not any(record["stage"] == stage and record["step"] >= step for record in metrics(run)):
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def metrics(run):
    path = run / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def record(run):
    return json.loads((run / "run.json").read_text())


def contents(folder, pattern="*"):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob(pattern) if path.is_file()}


def outcome(run):
    """All that must not depend on interruptions or on the back end. The last checkpoint has the final weights."""
    timings = ("time", "step_seconds", "reward_wait", "validation_seconds")
    return {
        "models": contents(run / "models", "*.safetensors"),
        "checkpoints": contents(run / "checkpoints"),
        "predictions": contents(run / "predictions"),
        "results": record(run)["results"],
        "metrics": [{key: value for key, value in each.items() if key not in timings} for each in metrics(run)],
    }
