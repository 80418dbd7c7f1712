"""`--learners 2`, through Ray Train on a local Ray."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from runs import CAPCRITIC, outcome, start, train_arguments, wait_for_step

pytestmark = pytest.mark.slow


def command(scenes, run, *more):
    return CAPCRITIC + train_arguments(scenes, run, "--learners=2", "rl.steps=150", *more, rewards="ray")


def finish(process):
    output, _ = process.communicate(timeout=900)
    return process.returncode, output


def test_a_killed_learner_and_ctrl_c_change_nothing(scenes, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert finish(start(command(scenes, whole)))[0] == 0

    with start(command(scenes, broken, "checkpoint.every_seconds=0")) as process:
        wait_for_step(process, broken, "xe", 30)
        children = psutil.Process(process.pid).children(recursive=True)
        learners = [child for child in children if "".join(child.cmdline()).startswith("ray::RayTrainWorker")]
        assert len(learners) == 2
        learners[1].kill()
        wait_for_step(process, broken, "rl", 20)
        os.killpg(process.pid, signal.SIGINT)
        status, output = finish(process)
    assert (status, output.count("2 learner(s) have started")) == (130, 2), output
    assert "Resuming XE from step" in output

    status, output = finish(start(command(scenes, broken, "checkpoint.every_seconds=0")))
    assert status == 0 and "Resuming RL from step" in output, output
    assert outcome(broken) == outcome(whole)
    assert not (broken / ".learners").exists()


# It starts no Ray. It has its own process, because no other test may find Ray imported before its guards are set.
CTRL_C_WITH_A_FAKE_RELAY = """
from concurrent.futures import Future
from threading import Timer
from unittest.mock import Mock

from capcritic.services.cluster import learners

learners.ray = Mock(get=lambda _: [KeyboardInterrupt()])
training = Future()
Timer(1, training.set_result, [None]).start()
try:
    learners._wait_for_learners(training, relay=Mock())
except KeyboardInterrupt:
    print("Training has ended:", training.done())
"""


def test_ctrl_c_is_raised_only_once_ray_train_has_returned():
    done = subprocess.run([sys.executable, "-c", CTRL_C_WITH_A_FAKE_RELAY], capture_output=True, text=True)
    assert "Training has ended: True" in done.stdout, done.stdout + done.stderr
