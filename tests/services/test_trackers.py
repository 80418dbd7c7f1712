"""`--log-to`, with each tracker's real client and a local store. Each run is a process, as the clients keep state."""

import json
import os
import socket
import sqlite3
import struct
import subprocess
import sys
from contextlib import closing

import pytest
from runs import QUICK, metrics, record, train

from capcritic.common.errors import CapcriticError
from capcritic.learner.training.run_log import RunLog

# This stops the run in the middle, and then resumes it.
_TRAIN_TWICE = """
import sys
import capcritic
from capcritic.services.train import tracking

def stop_at_step_three(entry):
    if entry.step == 3:
        raise KeyboardInterrupt

data, start, recipe, trackers, tracking.FINISH_TIMEOUT_SECONDS = *sys.argv[1:5], float(sys.argv[5])
settings = {"rl.steps": 4, "checkpoint.every_seconds": 0}
options = dict(out="run", start=start, recipe=recipe, backend="inline", settings=settings, log_to=trackers)
try:
    capcritic.train(data, callback=stop_at_step_three, **options)
except KeyboardInterrupt:
    capcritic.train(data, **options)
"""


def train_twice(scenes, finished_run, folder, trackers, variables, timeout=120):
    arguments = [scenes, finished_run / "models" / "xe", QUICK, trackers, str(timeout)]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    command = [sys.executable, "-c", _TRAIN_TWICE, *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.fixture(scope="module")
def tracked(scenes, finished_run, tmp_path_factory):
    """The folder of a run that was logged to all three trackers, and of their stores."""
    folder = tmp_path_factory.mktemp("tracked")
    variables = {
        "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db",
        "TRACKIO_DIR": folder / "trackio",
        "WANDB_MODE": "offline",
        **{f"WANDB_{kind}_DIR": folder / "wandb-home" for kind in ("CACHE", "CONFIG", "DATA")},
    }
    said = train_twice(scenes, finished_run, folder, "wandb,mlflow,Trackio", variables)
    assert "Warning: " not in said
    return folder


def logged_rewards(folder):
    return {row["step"]: row["reward"] for row in metrics(folder / "run") if "reward" in row}


def last_caption(folder):
    return RunLog(folder / "run").samples_by_step()[4][0].caption


@pytest.mark.system
def test_mlflow_has_one_run_with_the_settings_metrics_and_samples(tracked, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{tracked}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("capcritic").experiment_id])
    assert (run.info.run_name, run.info.status, run.data.params["rl.steps"]) == ("run", "FINISHED", "4")
    history = client.get_metric_history(run.info.run_id, "rl/reward")
    assert {metric.step: metric.value for metric in history} == logged_rewards(tracked)
    assert run.data.metrics["final/rl/test/cider"] == record(tracked / "run")["results"]["rl"]["test"]["cider"]
    (table,) = tracked.rglob("step-0000004.json")
    assert json.loads(table.read_text())["data"][0][2] == last_caption(tracked)


@pytest.mark.system
def test_trackio_has_one_run_with_the_settings_metrics_and_samples(tracked):
    with closing(sqlite3.connect(tracked / "trackio" / "capcritic.db")) as store:
        rows = store.execute("SELECT run_name, step, metrics FROM metrics").fetchall()
        (config, *_) = store.execute("SELECT config FROM configs").fetchone()
    assert json.loads(config)["rl.steps"] == 4
    assert len({name for name, _, _ in rows}) == 1
    by_step = {step: json.loads(values) for _, step, values in rows if "rl/reward" in json.loads(values)}
    assert {step: values["rl/reward"] for step, values in by_step.items()} == logged_rewards(tracked)
    assert last_caption(tracked) in json.dumps(by_step[4]["rl/samples"])


def read_wandb_records(path):
    """Reads W&B's offline log. It is in LevelDB's log format, after a header of its own."""
    from wandb.proto.wandb_internal_pb2 import Record

    content = path.read_bytes()
    block_bytes, header_bytes = 32768, 7
    position = header_bytes
    pending = b""
    while position < len(content):
        if block_bytes - position % block_bytes < header_bytes:
            position += block_bytes - position % block_bytes
            continue
        _, length, kind = struct.unpack_from("<IHB", content, position)
        pending += content[position + header_bytes : position + header_bytes + length]
        position += header_bytes + length
        if kind in (1, 4):  # A whole record, or the last piece of one.
            yield Record.FromString(pending)
            pending = b""


@pytest.mark.system
def test_wandb_has_one_run_with_the_settings_metrics_and_samples(tracked):
    logs = sorted((tracked / "run" / "wandb").glob("offline-run-*/*.wandb"))
    records = [entry for log in logs for entry in read_wandb_records(log)]
    runs = [entry.run for entry in records if entry.HasField("run")]
    assert len({run.run_id for run in runs}) == 1
    assert {item.key: item.value_json for item in runs[0].config.update}["rl.steps"] == "4"

    rewards = {}
    for entry in records:
        row = {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in entry.history.item}
        if "rl/reward" in row:
            rewards[row["rl/step"]] = row["rl/reward"]
    assert rewards == logged_rewards(tracked)
    tables = (tracked / "run" / "wandb").rglob("*.table.json")
    assert any(last_caption(tracked) in table.read_text() for table in tables)


@pytest.mark.system
@pytest.mark.parametrize("fault", ["refuses", "hangs"])
def test_a_tracker_that_is_down_never_stops_a_run(scenes, finished_run, tmp_path, fault):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if fault == "hangs":
            server.listen()
        variables = {
            "MLFLOW_TRACKING_URI": f"http://me:secret@127.0.0.1:{server.getsockname()[1]}",
            "MLFLOW_HTTP_REQUEST_MAX_RETRIES": 0,
        }
        said = train_twice(scenes, finished_run, tmp_path, "mlflow", variables, timeout=3 if fault == "hangs" else 60)
    assert ("mlflow does not answer" if fault == "hangs" else "mlflow failed, and the run goes on") in said
    assert "secret" not in said
    assert record(tmp_path / "run")["results"]


def test_an_unknown_tracker_is_refused_before_anything_is_trained(scenes, tmp_path):
    with pytest.raises(CapcriticError, match=r"no tracker 'wand'.*wandb"):
        train(scenes, tmp_path / "run", "--log-to=wand")
    assert not (tmp_path / "run").exists()
