import subprocess
import sys

import pytest
import torch
from runs import ROOT

from capcritic.common.errors import SettingError
from capcritic.embedder.devices import choose_device
from capcritic.learner import device_check
from capcritic.learner.policies import CAPTIONERS

BARE = """
import runpy, sys
sys.modules.update(dict.fromkeys("numpy numba pydantic rich typer ray transformers safetensors PIL".split()))
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_the_check_needs_only_torch(tmp_path):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    command = [sys.executable, "-c", BARE, ROOT / "services" / "gpu_check.py", device]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("\nok ") == 7 * len(CAPTIONERS)


def test_the_check_fails_when_training_cannot_work(monkeypatch, capsys):
    monkeypatch.setattr(device_check, "_STEPS", 0)
    assert not device_check.check_device("cpu")
    assert "FAILED fc      misses after REINFORCE" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "cuda:-1", ""])
def test_a_device_that_is_not_there_is_an_error(name):
    with pytest.raises(SettingError):
        choose_device(name)
