"""The servers that fixtures start."""

import sys

import psutil
import pytest
from servers import Program


def test_a_server_that_never_becomes_ready_is_not_left_running(tmp_path, monkeypatch):
    monkeypatch.setattr(Program, "start_seconds", 0.2)
    before = set(psutil.Process().children())
    with pytest.raises(TimeoutError):
        Program([sys.executable, "-c", "import time; time.sleep(20)"], tmp_path, "ready", {})
    assert set(psutil.Process().children()) <= before
