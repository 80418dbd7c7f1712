import subprocess
import sys

import pytest
import torch
from runs import ROOT

from benchmarks.gpu import chat, long_captions, models
from capcritic.common.errors import SettingError
from capcritic.embedder.devices import choose_device
from capcritic.learner import device_check
from capcritic.learner.policies import CAPTIONERS

BARE = """
import runpy, sys
sys.modules.update(dict.fromkeys("numpy numba pydantic rich typer ray transformers safetensors PIL".split()))
sys.argv = sys.argv[1:]
(runpy.run_path if "/" in sys.argv[0] else runpy.run_module)(sys.argv[0], run_name="__main__")
"""


def bare(*arguments):
    return subprocess.run([sys.executable, "-c", BARE, *arguments], capture_output=True, text=True, cwd=ROOT)


def test_on_a_cpu_the_check_says_that_it_checked_nothing():
    done = bare(ROOT / "services" / "gpu_check.py", "cpu")
    assert done.returncode == 1 and "Nothing was checked" in done.stderr and "ok" not in done.stdout


@pytest.mark.system
def test_the_benchmark_needs_only_torch():
    done = bare("benchmarks.gpu", "cuda" if torch.cuda.is_available() else "cpu")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("\nok ") >= 7 * len(CAPTIONERS) and "Not run: the pretrained" in done.stdout
    assert torch.cuda.is_available() != ("checked nothing about a GPU" in done.stdout)


def test_the_benchmarks_checks_of_models_pass():
    device = choose_device("auto")
    checks = (
        models.pretrained_findings,
        models.server_findings,
        chat.chat_findings,
        long_captions.long_caption_findings,
    )
    assert device_check.report(finding for check in checks for finding in check(device))


def test_the_check_fails_when_training_cannot_work(monkeypatch, capsys):
    monkeypatch.setattr(device_check, "_STEPS", 0)
    assert not device_check.report(device_check.check_captioners(torch.device("cpu")))
    assert "FAILED fc        misses after REINFORCE" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "cuda:-1", ""])
def test_a_device_that_is_not_there_is_an_error(name):
    with pytest.raises(SettingError):
        choose_device(name)
