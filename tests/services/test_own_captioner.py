"""A user's own `nn.Module`, trained through XE and RL, resumed, and used to caption photos."""

import json
import os
import shutil
import signal
import sys
import tomllib
from pathlib import Path

import own_captioner
import pytest
import torch
from own_captioner import Gru, Transformer
from runs import CAPCRITIC, QUICK, invoke, metrics, outcome, record, start, train, train_arguments, wait_for_step

import capcritic
from capcritic.common.errors import CapcriticError, SettingError, StorageError

MODEL_FLAG = "--model=own_captioner:Gru"
SHORT = {"xe.epochs": 1, "rl.steps": 2}


def train_in_python(data, out, model, settings=SHORT, **options):
    return capcritic.train(data, out=out, model=model, recipe=QUICK, settings=settings, backend="inline", **options)


def stored_captions(run, scenes):
    """Returns the paths of the validation photos, and the captions that the run's RL model wrote for them."""
    rows = json.loads((run / "predictions" / "val-rl.json").read_text())
    return [scenes.parent / row["image_id"] for row in rows], [row["caption"] for row in rows]


@pytest.fixture(scope="module")
def gru_run(scenes, tmp_path_factory):
    run = tmp_path_factory.mktemp("gru") / "run"
    train(scenes, run, MODEL_FLAG, "model.settings.width=32")
    return run


def test_xe_and_rl_both_train_the_module(gru_run):
    xe_losses = [row["loss"] for row in metrics(gru_run) if row["stage"] == "xe" and "loss" in row]
    assert xe_losses[-1] < xe_losses[0] / 2

    after_xe = capcritic.load_captioner(gru_run / "models" / "xe", model=Gru).module
    after_rl = capcritic.load_captioner(gru_run / "models" / "rl", model=Gru).module
    assert type(after_rl) is Gru
    assert after_rl.cell.hidden_size == 32
    assert after_rl.output.weight is after_rl.embedding.weight
    assert not torch.equal(after_rl.cell.weight_hh, after_xe.cell.weight_hh)


def test_a_killed_run_resumes_to_the_same_result(gru_run, scenes, tmp_path):
    run = tmp_path / "run"
    flags = (MODEL_FLAG, "model.settings.width=32", "checkpoint.every_seconds=0")
    process = start([*CAPCRITIC, *train_arguments(scenes, run, *flags)], cwd=Path(own_captioner.__file__).parent)
    wait_for_step(process, run, "rl", 5)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    assert record(run)["results"] is None

    train(scenes, run, *flags)
    assert outcome(run) == outcome(gru_run)


def test_the_saved_model_writes_the_captions_of_its_run(gru_run, scenes, capsys):
    photos, expected = stored_captions(gru_run, scenes)
    folder = gru_run / "models" / "rl"
    assert capcritic.load_captioner(folder, model=Gru).caption(photos) == expected

    invoke("caption", folder, *photos, MODEL_FLAG, "--json")
    assert [row["caption"] for row in json.loads(capsys.readouterr().out)] == expected


def test_a_class_trains_as_its_name_does(gru_run, scenes, tmp_path):
    run = train_in_python(scenes, tmp_path / "run", Gru, {"model.settings.width": 32})
    assert outcome(run.path) == outcome(gru_run)
    assert f"capcritic.load_captioner({str(run.path)!r}, model=Gru)" in repr(run)


def test_a_transformer_with_its_own_forward_trains(scenes, tmp_path):
    run = train_in_python(scenes, tmp_path / "run", Transformer, {**SHORT, "rl.kl_weight": 0.1})
    photos, expected = stored_captions(run.path, scenes)
    assert capcritic.load_captioner(run.path / "models" / "rl", model=Transformer).caption(photos) == expected


def test_rl_starts_from_an_instance_and_leaves_it_unchanged(gru_run, scenes, tmp_path):
    instance = capcritic.load_captioner(gru_run, model=Gru).module
    weights = {name: tensor.clone() for name, tensor in instance.state_dict().items()}

    run = train_in_python(scenes, tmp_path / "run", instance, {"rl.steps": 10}, skip_xe=True)
    starting_model = capcritic.load_captioner(run.path / "models" / "start", model=Gru).module
    assert set(run.scores) == {"start", "rl"}
    assert starting_model.vocabulary.words == instance.vocabulary.words
    torch.testing.assert_close(starting_model.state_dict(), weights, rtol=0, atol=0)
    torch.testing.assert_close(instance.state_dict(), weights, rtol=0, atol=0)


def test_an_instance_that_could_not_be_loaded_again_is_refused(gru_run, scenes, tmp_path):
    instance = capcritic.load_captioner(gru_run, model=Gru).module
    instance.start = torch.nn.Sequential(instance.start, torch.nn.ReLU())
    with pytest.raises(CapcriticError, match="could not be loaded again"):
        train_in_python(scenes, tmp_path / "run", instance)


def test_rl_goes_on_from_an_earlier_run(gru_run, scenes, tmp_path):
    train(scenes, tmp_path / "run", f"--from={gru_run}", MODEL_FLAG, "rl.steps=2", recipe=None)
    assert record(tmp_path / "run")["recipe"]["model"]["settings"] == {"width": 32}
    assert record(tmp_path / "run")["stages"]["rl"]["steps"] == 2


def test_a_dry_run_prints_a_recipe_that_names_the_class(scenes, tmp_path):
    printed = str(capcritic.train(scenes, model="own_captioner:Gru", recipe=QUICK, dry_run=True))
    model_table = tomllib.loads(printed)["model"]
    assert (model_table["kind"], model_table["settings"]) == ("own_captioner:Gru", {"width": 24})

    (tmp_path / "recipe.toml").write_text(printed)
    again = capcritic.train(scenes, recipe=tmp_path / "recipe.toml", dry_run=True)
    assert tomllib.loads(str(again)) == tomllib.loads(printed)


def test_a_stored_name_is_never_imported(gru_run, scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    Path("intruder.py").write_text("open('imported', 'w').close()")
    run = shutil.copytree(gru_run, tmp_path / "downloaded")
    for path in [run / "run.json", *run.glob("models/*/model.json")]:
        path.write_text(path.read_text().replace("own_captioner:Gru", "intruder:Gru"))

    commands = [
        lambda: capcritic.load_captioner(run),
        lambda: train(scenes, run),
        lambda: train(scenes, run, "--dry-run"),
        lambda: train(scenes, tmp_path / "next", f"--from={run}", recipe=None),
    ]
    for command in commands:
        with pytest.raises(SettingError, match="If you trust that code, add --model intruder:Gru"):
            command()
    with pytest.raises(StorageError, match="not a transformers model"):
        invoke("export", run, tmp_path / "exported")
    invoke("report", run)
    assert not Path("imported").exists()


def test_a_model_loads_only_with_the_class_that_trained_it(gru_run, finished_run):
    with pytest.raises(SettingError, match="own_captioner:Gru, not with own_captioner:Transformer"):
        capcritic.load_captioner(gru_run, model=Transformer)
    with pytest.raises(SettingError, match="Leave out --model"):
        capcritic.load_captioner(finished_run, model=Gru)


class ReturnsNoState(Gru):
    def step(self, state, tokens):
        return super().step(state, tokens)[0]


class LayersFirst(Gru):
    def encode(self, features):
        return {"hidden": super().encode(features)["hidden"][None]}


class ChangesItsState(Gru):
    def step(self, state, tokens):
        logits, new_state = super().step(state, tokens)
        state.update(new_state)
        return logits, state


class KeepsTheImageInAnAttribute(Gru):
    def encode(self, features):
        state = super().encode(features)
        self.image = state["hidden"]
        return state

    def step(self, state, tokens):
        return super().step({"hidden": state["hidden"] + self.image}, tokens)


class SeesTheFuture(Transformer):
    def causal_mask(self, length):
        return None


class TakesOtherArguments(Gru):
    def __init__(self, vocabulary_size):
        raise AssertionError("the signature is checked first")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (ReturnsNoState, r"`step` must return a pair"),
        (LayersFirst, r"state from `encode` must be a tensor whose first dimension is the batch"),
        (ChangesItsState, r"`step` changed the state"),
        (KeepsTheImageInAnAttribute, r"(?s)failed in `step`.*test_own_captioner\.py"),
        (SeesTheFuture, r"`forward` and `step` must give the same logits"),
        (TakesOtherArguments, r"must take \(self, vocabulary, feature_size, \*\*settings\)"),
        (torch.nn.Linear(2, 2), r"a subclass of capcritic\.Captioner"),
        ("own_captioner:Lstm", r"no subclass of capcritic\.Captioner named 'Lstm'"),
        ("own_captioner.py:Gru", r"without \.py, as own_captioner:Gru"),
        ("nowhere:Gru", r"needs a file nowhere\.py"),
    ],
)
def test_a_faulty_captioner_fails_before_training(model, message, scenes, tmp_path):
    with pytest.raises(CapcriticError, match=message):
        train_in_python(scenes, tmp_path / "run", model)
    assert not metrics(tmp_path / "run")


def test_a_misspelt_setting_is_named(scenes, tmp_path):
    with pytest.raises(SettingError, match=r"widht.*width"):
        train_in_python(scenes, tmp_path / "run", Gru, {"model.settings.widht": 8})


@pytest.mark.slow
def test_two_learners_train_a_class_that_was_passed_as_an_object(scenes, tmp_path):
    run = train_in_python(scenes, tmp_path / "run", Gru, learners=2, device="cpu")
    assert record(run.path)["stages"]["rl"]["steps"] == 2
    assert type(run.captioner.module) is Gru
