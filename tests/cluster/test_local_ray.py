"""Every address that a training run over Ray binds, connects or sends to, from a trace of its system calls."""

import os
import subprocess
import sys

import pytest
from runs import CAPCRITIC, outcome, train_arguments

RAY_IMPORTED_FIRST = """
import os, ray
from capcritic.services.cluster.guarded_ray import local_ray

before = dict(os.environ)
with local_ray(cpus=1, shared_bytes=0):
    from ray._private.authentication.authentication_utils import is_token_auth_enabled

    assert ray.get(ray.remote(is_token_auth_enabled).remote())
assert {name: os.environ.get(name) for name in before} == before and "RAY_AUTH_TOKEN" not in os.environ
"""

# Ray's agent takes longer to start than Ray would wait, as it does if other work starves it.
STALLED_AGENT = """
import os, sys, time

if any(argument.endswith("dashboard/agent.py") for argument in sys.orig_argv[:4]):
    open(os.environ["STALLED_FILE"], "w").close()
    time.sleep(40)
"""
NICENESS_OF_A_TASK = """
import os
from capcritic.services.cluster.guarded_ray import local_ray

with local_ray(cpus=1, shared_bytes=0):
    import ray

    assert ray.get(ray.remote(lambda: os.nice(0)).remote()) == os.nice(0)
"""


def test_a_local_ray_waits_for_no_agent_and_keeps_its_priority(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STALLED_AGENT)
    variables = os.environ | {"PYTHONPATH": str(tmp_path), "STALLED_FILE": str(tmp_path / "stalled")}
    subprocess.run([sys.executable, "-c", NICENESS_OF_A_TASK], env=variables, check=True)
    assert (tmp_path / "stalled").exists()


@pytest.mark.system
def test_training_over_ray_stays_on_loopback_and_equals_inline(traced, scenes, finished_run, tmp_path):
    assert traced(CAPCRITIC + train_arguments(scenes, tmp_path / "run", "--reward-actors=2", rewards="ray")) == set()
    assert outcome(tmp_path / "run") == outcome(finished_run)


def test_the_guards_hold_when_ray_was_imported_first(traced):
    assert traced([sys.executable, "-c", RAY_IMPORTED_FIRST]) == set()


def test_the_trace_sees_a_listener_on_every_interface(traced):
    program = "import socket; s = socket.create_server(('', 8123)); socket.create_connection(('127.0.0.1', 8123))"
    assert traced([sys.executable, "-c", program]) == {("bind", "0.0.0.0", "8123")}


@pytest.mark.slow
def test_two_learners_stay_on_loopback(traced, scenes, tmp_path):
    assert traced(CAPCRITIC + train_arguments(scenes, tmp_path / "run", "--learners=2", "rl.steps=2")) == set()
