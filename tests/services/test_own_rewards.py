"""`capcritic train --reward my_module:function`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from runs import CAPCRITIC, metrics, outcome, record, train, train_arguments

from benchmarks.corpus import prepare_reference_set
from capcritic.common.errors import CapcriticError, RewardError
from capcritic.common.messages import ScoreItem, ScoreRequest
from capcritic.embedder.serving.server import NO_MODELS
from capcritic.reward_server.scoring.answers import score

MODULE = """
import json, os
from dataclasses import dataclass

from neighbour import SCALE

@dataclass
class Unused:
    value: "int"

def brevity(captions, references, image_ids, images):
    with open(__file__ + ".calls", "a") as file:
        print(json.dumps([os.getpid(), image_ids[-1], images[-1], references[-1]]), file=file)
    return [-len(caption.split()) * SCALE for caption in captions]
"""


@pytest.fixture
def own(tmp_path, monkeypatch, finished_run, scenes):
    """Writes the user's module in the current folder, and gives the arguments of a short run with it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def write(source, *settings, run="run"):
        (tmp_path / "mine.py").write_text(source)
        return scenes, tmp_path / run, f"--from={finished_run}/models/xe", "rl.steps=10", *settings

    return write


def test_it_runs_in_the_pool_mixes_with_ours_and_is_learnt(own, scenes, tmp_path):
    Path("neighbour.py").write_text("SCALE = 0.5")
    arguments = train_arguments(*own(MODULE, "--reward=mine:brevity=4", "rl.lr=2e-2"), rewards="ray")
    with subprocess.Popen([*CAPCRITIC, *arguments], stdout=subprocess.PIPE, text=True) as learner:
        assert "mine:brevity" in learner.communicate()[0]

    steps = [line for line in metrics(tmp_path / "run") if "reward" in line]
    for line in steps:
        assert line["reward_mine:brevity"] == pytest.approx(-0.5 * line["length"])
        assert line["reward"] == pytest.approx(line["reward_cider"] + 4 * line["reward_mine:brevity"])
    assert steps[-1]["length"] < 0.7 * steps[0]["length"]

    trial, _, *calls = map(json.loads, Path("mine.py.calls").read_text().splitlines())
    truth = {row["image"]: row["captions"] for row in map(json.loads, scenes.read_text().splitlines())}
    assert trial[0] == learner.pid and len(calls) > 10
    for process, image_id, path, references in calls:
        assert process != learner.pid and references == truth[Path(path).name] and image_id in path

    train(*own(MODULE, "--reward=mine.py:brevity=4", "rl.lr=2e-2", run="inline"))
    assert outcome(tmp_path / "inline") == outcome(tmp_path / "run")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return [1 / len(each) for each in captions]", r"(?s)mine\.py\", line 2.*ZeroDivisionError"),
        ("raise SystemExit(3)", r'(?s)failed:\s+File "[^"]+mine\.py", line 2, in f.*SystemExit: 3'),
        ("return 1.0", "a list of 2 numbers"),
        ("return [1.0]", "a list of 2 numbers"),
        ("return [1.0, float('nan')]", "gave nan for ''"),
        ("return [None, None]", "gave None for"),
        ("return ['1', '2']", "gave '1' for"),
        ("return [", "SyntaxError"),
        ("pass\ndef f(texts): pass", "must take 'captions'"),
        ("pass\ndel f", "has no function or class 'f'"),
    ],
)
def test_a_faulty_function_is_an_error_before_training(own, tmp_path, body, message):
    with pytest.raises(RewardError, match=message):
        train(*own(f"def f(captions):\n    {body}", "--reward=mine:f"))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--reward=absent:f", "needs a file absent.py"),
        ("--reward=mine", "my_module:function"),
        ("--reward=mine:f=much", "--reward takes a name"),
        ("--reward=mine:f=nan", "finite"),
        ("--rewards=http://127.0.0.1:9", "runs no code of its clients"),
    ],
)
def test_a_wrong_flag_is_explained(own, flag, message):
    with pytest.raises(CapcriticError, match=message):
        train(*own("def f(captions): return [0] * len(captions)", "--reward=mine:f", flag))


def test_a_run_goes_on_once_the_function_is_mended(own, tmp_path, capsys):
    source = "calls = []\ndef f(captions, **_):\n    assert len(calls) < {}\n    calls.append(1)\n"
    source += "    return [0] * len(captions)"
    with pytest.raises(RewardError, match="AssertionError"):
        train(*own(source.format(7), "--reward=mine:f"))
    train(*own(source.format(99), "--reward=mine:f"))
    said = capsys.readouterr().err
    assert "Going on with mine:f" in said and "Resuming RL from step 3" in said and record(tmp_path / "run")["results"]


def test_a_request_cannot_name_a_function():
    references = prepare_reference_set({"1": ["a dog"]})
    items = [ScoreItem(image_id="1", captions=["a"])]
    with pytest.raises(RewardError, match="no reward 'json:dumps'"):
        score(
            ScoreRequest(items=items, reference_set=references.name, rewards={"json:dumps": 1}), references, NO_MODELS
        )
