"""`make cluster`, which runs the services of docker-compose.yml as local processes."""

import os
import subprocess
import sys
from contextlib import closing

import pytest
from captions import REFERENCES, items, rewards_of
from runs import QUICK, ROOT, outcome
from servers import ServerProcess, free_port, wait_until

from capcritic.client import RewardClient
from capcritic.services.cluster import secret_files
from capcritic.services.emulator.local_stack import LocalStack

COMPOSE = ROOT / "docker-compose.yml"
UNTIL_THE_RUN_ENDS = """
import os, sys
from contextlib import closing
from pathlib import Path
from capcritic.services.emulator.local_stack import LocalStack

with closing(LocalStack(Path(sys.argv[1]), Path(sys.argv[2]), os.environ)) as stack:
    stack.up()
    assert stack.processes["learner-1"].wait() == 0
"""


@pytest.fixture
def variables(scenes, start_redis):
    """The compose file's variables for a quick run on free ports."""
    ports = {name: str(free_port()) for name in ("DASHBOARD_PORT", "ENDPOINT_PORT", "PROMETHEUS_PORT")}
    quick = {"DATA": str(scenes.parent), "TRAIN_ARGS": f"--device cpu --recipe {QUICK}"}
    return ports | quick | {"SCORERS": "1", "SERVE_ARGS": ""}


def test_no_port_is_assigned_twice(tmp_path):
    with closing(LocalStack(COMPOSE, tmp_path, {})) as stack:
        assert len(set(stack.ports.values())) == len(stack.ports) == 6


def test_make_passes_on_the_data_that_the_environment_names():
    variables = {"PATH": os.environ["PATH"], "DATA": "/my photos"}
    commands = subprocess.check_output(["make", "--dry-run", "cluster"], cwd=ROOT, env=variables, text=True)
    assert commands.splitlines()[-1].startswith('DATA="/my photos" ')


@pytest.mark.system
def test_the_services_train_and_serve(variables, finished_run, client, tmp_path):
    command = [sys.executable, "-m", "capcritic.services.emulator", str(COMPOSE), "cluster"]
    with ServerProcess(command, tmp_path, "The endpoint is at", variables) as cluster:
        run = tmp_path / "cluster" / "runs" / "run-data"
        wait_until((run / "report.html").exists)
        assert outcome(run) == outcome(finished_run)

        api_key = secret_files.read("api", tmp_path / "cluster" / "secrets")
        with RewardClient(f"http://127.0.0.1:{variables['ENDPOINT_PORT']}", api_key=api_key) as theirs:
            assert theirs.score([{"image_id": "scene-0001.png", "captions": ["a big purple cross"]}]).reference_set
            answer = theirs.score(items(70), reference_set=theirs.create_set(REFERENCES).reference_set)
        assert rewards_of(answer) == rewards_of(client.score(items(70)))
    assert cluster.process.returncode == 0


@pytest.mark.slow
def test_the_services_contact_nothing_but_each_other(traced, variables, monkeypatch, tmp_path):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert traced([sys.executable, "-c", UNTIL_THE_RUN_ENDS, COMPOSE, tmp_path / "stack"]) == set()
