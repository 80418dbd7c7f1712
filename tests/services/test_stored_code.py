"""A run or a model folder cannot make capcritic import a module that the user has not named."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from runs import invoke, record, train

from capcritic.common.errors import SettingError

MODULE = """
from pathlib import Path

Path("imported").touch()

def brevity(captions):
    return [-len(caption) / 100 for caption in captions]
"""
REWARDS = {"cider": 1.0, "stranger:brevity": 0.5}


@pytest.fixture
def marker(tmp_path, monkeypatch):
    """Returns the file that appears if the module `stranger` is imported."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    # A module runs once for each text, so every test needs a text of its own.
    Path("stranger.py").write_text(f"# {tmp_path}{MODULE}")
    return tmp_path / "imported"


@pytest.fixture
def downloaded(finished_run, tmp_path):
    """Returns an unfinished run whose stored recipes all name the reward, though no command did."""
    run = shutil.copytree(finished_run, tmp_path / "downloaded")
    for path in [run / "run.json", *run.glob("models/*/model.json")]:
        stored = json.loads(path.read_text())
        stored["recipe"]["rl"]["rewards"] = REWARDS
        if path.name == "run.json":
            stored["results"] = None
        path.write_text(json.dumps(stored))
    return run


@pytest.mark.parametrize("flags", [[], ["--dry-run"], ["--reward=chrf"], ["rl.rewards.chrf=1"]])
def test_a_from_model_cannot_import_a_reward(scenes, downloaded, marker, flags):
    with pytest.raises(SettingError, match="stranger:brevity, which is Python code that this command does not name"):
        train(scenes, "run", f"--from={downloaded}", *flags, recipe=None)
    assert not marker.exists()
    assert not Path("run").exists()


def test_the_flags_in_the_error_drop_the_reward_or_name_it(scenes, downloaded, marker):
    start = (f"--from={downloaded}", "rl.steps=1")
    with pytest.raises(SettingError) as error:
        train(scenes, "run", *start, recipe=None)
    naming, dropping = re.search(r"add --reward (\S+)\. .* use --set (.*)\.$", str(error.value)).groups()

    train(scenes, "without", *start, *shlex.split(dropping), recipe=None)
    assert record(Path("without"))["recipe"]["rl"]["rewards"] == {"cider": 1}
    assert not marker.exists()

    train(scenes, "with", *start, f"--reward={naming}", recipe=None)
    assert record(Path("with"))["recipe"]["rl"]["rewards"] == REWARDS
    assert marker.exists()


def test_the_users_recipe_file_may_name_the_reward(scenes, downloaded, marker):
    Path("mine.toml").write_text('[rl]\nrewards = { "stranger:brevity" = 1 }')
    train(scenes, "run", f"--from={downloaded}", "--dry-run", recipe="mine.toml")
    assert marker.exists()


def test_resuming_cannot_import_a_reward(scenes, downloaded, marker):
    for flags in ([], ["--dry-run"]):
        with pytest.raises(SettingError, match=r"The run in --out .* add --reward stranger:brevity=0\.5"):
            train(scenes, downloaded, *flags)
    assert not marker.exists()

    train(scenes, downloaded, "--reward=stranger:brevity=0.5", "--dry-run")
    assert marker.exists()


def test_reports_and_captions_import_no_reward(scenes, downloaded, marker):
    invoke("report", downloaded)
    invoke("caption", downloaded, scenes.parent / "scene-0000.png")

    stored = record(downloaded)
    stored["recipe"]["report"]["rewards"] = ["stranger:brevity"]
    (downloaded / "run.json").write_text(json.dumps(stored))
    with pytest.raises(SettingError, match=r"report\.rewards: There is no reward"):
        train(scenes, downloaded, "--reward=stranger:brevity=0.5")
    assert not marker.exists()
