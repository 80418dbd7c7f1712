"""Every optional member of `Reward` takes effect for a class outside the package."""

import pickle
import re
import shutil
import sys

import every_member
import httpx
import numpy as np
import pytest
from every_member import EVENTS, BySentence, ByToken, Everything, Fitted, Slow
from runs import QUICK, metrics
from servers import Service

import capcritic
from capcritic.client import RequestError, RewardClient
from capcritic.common.errors import RewardError, SettingError
from capcritic.reward_server.rewards import protocols
from capcritic.services.train.backends import BackendPlan

pytestmark = pytest.mark.filterwarnings("ignore::capcritic.CapcriticWarning")
NAME = "every_member:Everything"
REFERENCES = {"1": ["a dog runs"], "2": ["a cat sleeps"], "3": ["a bird sings"]}
PREDICTIONS = {"1": "a dog and a dog", "2": "a cat", "3": "a dog"}


def test_the_base_class_is_small_and_the_example_has_every_optional_member():
    members = {name for name in vars(capcritic.Reward) if not name.startswith("_")}
    assert members == {"Settings", "settings", "needs", "models", "prepare", "score", "fingerprint"}

    optional_members = set()
    for protocol in vars(protocols).values():
        if getattr(protocol, "_is_protocol", False) and protocol.__module__ == protocols.__name__:
            optional_members.update(vars(protocol), protocol.__annotations__)
    optional_members = {name for name in optional_members if not name.startswith("_")}
    assert len(optional_members) == 11 and optional_members <= set(vars(Everything))


def test_in_evaluate():
    result = capcritic.evaluate(PREDICTIONS, REFERENCES, metrics=Everything)

    assert result.scores == {
        "ALL": 42,
        "ALL.characters": pytest.approx(25 / 3),
        "ALL.words": 3,
        "ALL.word_length": 19 / 9,
    }
    assert result.per_image["1"] == {"ALL": 1, "ALL.characters": 15, "ALL.words": 5, "ALL.word_length": 11 / 5}
    assert "Only dog counts." in result.warnings
    assert f"{NAME}:ruler-1@" in result.signature
    assert capcritic.compare(PREDICTIONS, PREDICTIONS, REFERENCES, metrics=Everything).scores["ALL"].a == 42


def test_in_scorer_even_after_pickling():
    scorer = pickle.loads(pickle.dumps(capcritic.Scorer(REFERENCES, {Everything(bonus=3): 2})))

    details = scorer.details(["<think>dog</think>a dog", "a cat"], image_ids=["1", "2"])
    assert details.rewards == [6, 0]
    assert details.components == {NAME: [3, 0], f"{NAME}.characters": [5, 5], f"{NAME}.words": [2, 2]}
    assert [(row.caption, row.by_reward[NAME]) for row in details.spans] == [("a dog", [(2, 5, 3)]), ("a cat", [])]
    assert scorer.explain(["a cat"], image_ids=["1"])[0].missing_words == ["dog"]


def test_a_missing_program_is_found_at_the_start():
    with pytest.raises(capcritic.CapcriticError, match="Install the ruler"):
        capcritic.Scorer(REFERENCES, Everything(is_installed=False))
    with pytest.raises(capcritic.CapcriticError, match="Install the ruler"):
        capcritic.evaluate("absent.json", "absent.json", metrics=Everything(is_installed=False))


def test_the_other_traits():
    with pytest.raises(SettingError, match="needs a corpus, since it counts the images"):
        capcritic.Scorer(rewards=Fitted)
    with pytest.raises(SettingError, match="too slow to be a reward"):
        capcritic.Scorer(rewards=Slow)
    assert capcritic.evaluate(PREDICTIONS, REFERENCES, metrics=Slow).per_image["2"] == {"every_member:Slow": 5}

    many_sentences = "The dog runs. " * 400
    assert capcritic.Scorer(rewards=BySentence).score([many_sentences]) == [0]
    assert capcritic.Scorer(rewards=ByToken).score([many_sentences])[0] > 5000

    def tokenizer_warnings(metric):
        chinese = {"1": "一只狗在草地上奔跑", "2": "一只猫在沙发上睡觉"}
        result = capcritic.evaluate(
            dict.fromkeys(chinese, "一只小狗在草地上"), chinese, metrics=metric, tokenizer="whitespace"
        )
        return [warning for warning in result.warnings if "--tokenizer unicode" in warning]

    assert tokenizer_warnings(ByToken) and not tokenizer_warnings(BySentence)


def test_in_train(scenes, tmp_path, capsys, monkeypatch):
    options = {"recipe": QUICK, "backend": "inline", "device": "cpu", "settings": {"rl.steps": 2}}
    with pytest.raises(capcritic.CapcriticError, match="the empty word"):
        capcritic.train(scenes, out=tmp_path / "refused", rewards=Everything(word=""), **options)
    assert not (tmp_path / "refused").exists()

    # Reading ahead is skipped where it would take the learner's own cores.
    monkeypatch.setattr(BackendPlan, "models_share_learner_cpu", False)
    EVENTS.clear()
    run = capcritic.train(scenes, out=tmp_path / "run", rewards={Everything(word="red"): 1, Fitted: 0}, **options)

    assert EVENTS == [("encoded", ["read ahead"])], "`score` never runs the model, so only `recurring` can have"
    step = next(line for line in metrics(run.path) if "reward" in line)
    assert step[f"reward_{NAME}.words"] == pytest.approx(step["length"])
    assert "kl" in step, "a reward that reads references gets no KL penalty unless its traits ask for one"
    training_images = step["reward_every_member:Fitted"]
    assert training_images > 30 and re.search(rf"\b{training_images:.0f}\b", capsys.readouterr().err)


def test_a_validation_split_shares_the_state(scenes, finished_run, tmp_path):
    options = {"recipe": QUICK, "backend": "inline", "device": "cpu", "settings": {"rl.steps": 2}}
    run = capcritic.train(scenes, out=tmp_path, start=finished_run / "models" / "xe", rewards=Fitted, **options)

    step = next(line for line in metrics(run.path) if "reward" in line)
    assert run.scores["rl"]["val"]["every_member:Fitted"] == step["reward"]


def test_over_http(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    shutil.copy(every_member.__file__, tmp_path)
    item = {"image_id": "1", "captions": ["a dog"]}
    with Service(tmp_path, f"--rewards={NAME}") as service, RewardClient(service.url) as client:

        def reward_with(**settings):
            name = client.create_set(REFERENCES, **{NAME: settings}).reference_set
            return client.score([item], rewards={NAME: 1}, reference_set=name).items[0].rewards

        assert [reward_with(), reward_with(bonus=3), reward_with(bonus=99)] == [[1], [3], [10]]
        with pytest.raises(RequestError, match="a set chooses 'bonus'"):
            reward_with(word="cat")

        name = client.create_set(REFERENCES).reference_set
        body = {"items": [item], "rewards": {NAME: 1}, "reference_set": name, "explain": True}
        (answer,) = httpx.post(f"{service.url}/v1/score", json=body).json()["items"]
        assert answer["spans"] == [{"caption": "a dog", "by_reward": {NAME: [[2, 5, 1]]}}]
        assert answer["explanations"][0]["missing_words"] == ["dog"]
        assert client.evaluate(PREDICTIONS, reference_set=name, metrics=[NAME]).scores["ALL"] == 42


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"score": lambda *_: capcritic.Scores([0] * 3, {"part": [0]})}, r"Faulty.part must give a list of 3"),
        ({"score": lambda *_: capcritic.Scores([0] * 3, spans=[[]])}, "must give 3 lists of spans"),
        ({"score": lambda *_: capcritic.Scores([0] * 3, spans=[[(0, 99, 1)], [], []])}, r"the span \(0, 99, 1\)"),
        ({"score": lambda *_: capcritic.Scores([0] * 3, spans=[[(0, 1, np.nan)], [], []])}, "a finite credit"),
        ({"score": lambda *_: np.array([0, 1, np.inf])}, "gave inf for 'a dog'"),
        ({"parts": lambda *_: [1, 2, 3]}, "parts as a dict"),
        ({"prepare": lambda *_: 1 / 0}, "(?s)Faulty failed.*ZeroDivisionError"),
        ({"warnings": lambda *_: 1 / 0}, "(?s)Faulty failed.*ZeroDivisionError"),
        ({"statistics": lambda *_: [1, 2, 3], "from_statistics": lambda _, rows: rows}, "3 rows of finite numbers"),
        ({"statistics": lambda *_: [[0]] * 3, "from_statistics": lambda _, rows: rows}, "a finite number for each"),
        ({"statistics": lambda *_: [[0]] * 3}, "both statistics and from_statistics"),
        ({"traits": {"title": "A"}}, "must be a capcritic.Traits"),
        ({"needs": ("topic",)}, "column:NAME"),
    ],
)
def test_a_faulty_member_is_an_error_that_names_the_reward(members, message):
    faulty = type("Faulty", (ByToken,), members)
    with pytest.raises((RewardError, SettingError), match=message):
        capcritic.evaluate(PREDICTIONS, REFERENCES, metrics=faulty)
