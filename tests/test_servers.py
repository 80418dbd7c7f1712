"""Tests the helper that starts servers for the fixtures and the benchmarks."""

import sys

import psutil
import pytest
from servers import ServerProcess


def test_a_server_that_never_becomes_ready_is_not_left_running(tmp_path, monkeypatch):
    monkeypatch.setattr(ServerProcess, "start_seconds", 0.2)
    silent_command = [sys.executable, "-c", "import time; time.sleep(20)"]
    children_before = set(psutil.Process().children())

    with pytest.raises(TimeoutError):
        ServerProcess(silent_command, tmp_path, ready_message="ready", environment={})

    assert set(psutil.Process().children()) <= children_before
