"""`capcritic scenes`, and training on its scenes with credit by clause."""

import json

import pytest
from runs import invoke, metrics, outcome, train

import capcritic
from capcritic.common.errors import SettingError, StorageError


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long") / "scenes"
    invoke("scenes", folder, "--count", 60)
    return folder


def test_the_descriptions_name_only_their_scenes_objects_and_leave_some_out(folder):
    rows = [json.loads(line) for line in (folder / "captions.jsonl").read_text().splitlines()]
    scorer = capcritic.Scorer(rewards="chair", chair={"synonyms": folder / "synonyms.txt"})
    parts = scorer.details(
        [row["captions"][0] for row in rows], columns={"objects": [row["objects"] for row in rows]}
    ).components
    assert len(rows) == 60 and not any(parts["chair.CHAIRi"])
    assert 0.7 < sum(parts["chair.recall"]) / len(rows) < 0.9


def test_a_folder_that_has_files_is_left_alone(folder):
    with pytest.raises(StorageError, match="not empty"):
        invoke("scenes", folder)


def test_credit_by_clause_changes_what_is_learned_and_not_what_is_scored(folder, tmp_path):
    settings = [f"chair.synonyms={folder / 'synonyms.txt'}", "xe.epochs=12", "rl.steps=1", "rl.log_every=1"]
    steps = {}
    for credit in ("caption", "clause"):
        train(folder / "captions.jsonl", tmp_path / credit, *settings, f"rl.credit={credit}", recipe="scenes")
        (steps[credit],) = [line for line in metrics(tmp_path / credit) if "reward_chair" in line]
    assert steps["caption"]["reward_chair"] == steps["clause"]["reward_chair"]
    assert steps["caption"]["loss"] != steps["clause"]["loss"]
    assert outcome(tmp_path / "caption") != outcome(tmp_path / "clause")


def test_without_spans_a_service_gives_each_clause_its_captions_advantage(service, scenes, finished_run, tmp_path):
    losses = []
    for credit in ("caption", "clause"):
        settings = [f"--from={finished_run}", "rl.steps=1", f"rl.credit={credit}"]
        train(scenes, tmp_path / credit, *settings, rewards=service.url)
        losses += [line["loss"] for line in metrics(tmp_path / credit) if "loss" in line]
    assert losses[0] != 0 and losses == pytest.approx([losses[0]] * 2)


def test_a_discount_does_not_go_with_it(scenes, tmp_path):
    with pytest.raises(SettingError, match="must be 1 with credit 'clause'"):
        train(scenes, tmp_path / "run", "rl.credit=clause", "rl.gamma=0.9")
