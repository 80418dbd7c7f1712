import json
import shutil
import subprocess
from statistics import fmean

import pytest
from oracle import pycocoevalcap_cider
from runs import CAPCRITIC, contents, metrics, outcome, record, train, train_arguments
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import save_backbone

from capcritic.common.errors import DataError, DivergedError, SettingError, StorageError
from capcritic.common.readers.examples import read_examples
from capcritic.common.tokenizer import spaced_tokens
from capcritic.services.train.run_folder import open_run

BRIEF = ("xe.epochs=0.2", "rl.steps=2")


@pytest.fixture
def own_scenes(scenes, tmp_path):
    return shutil.copytree(scenes.parent, tmp_path / "data") / scenes.name


def test_both_stages_learn(finished_run, scenes, tmp_path):
    settings = ("rl.batch_size=48", "rl.lr=1e-2")  # Every image in every step, so that rewards can be compared.
    train(scenes, tmp_path / "run", f"--from={finished_run / 'models' / 'xe'}", *settings)
    losses = [each["loss"] for each in metrics(finished_run) if each["stage"] == "xe" and "loss" in each]
    rewards = [each["reward"] for each in metrics(tmp_path / "run") if "reward" in each]
    assert fmean(losses[-5:]) < 0.6 * fmean(losses[:5])
    assert fmean(rewards[-3:]) > 1.3 * fmean(rewards[:3])


@pytest.mark.parametrize("stage", ["xe", "rl"])
def test_pycocoevalcap_gives_the_same_scores_for_the_saved_predictions(finished_run, scenes, stage):
    references = {each.path.name: [*map(spaced_tokens, each.captions)] for each in read_examples(scenes)}
    results = record(finished_run)["results"][stage]
    for split in ("val", "test"):
        rows = json.loads((finished_run / "predictions" / f"{split}-{stage}.json").read_text())
        assert [set(row) for row in rows] == [{"image_id", "caption"}] * 6
        scores = pycocoevalcap_cider([references[row["image_id"]] for row in rows], [row["caption"] for row in rows])
        assert results[split]["cider"] == pytest.approx(scores.mean(), abs=1e-9)
    seen = [each["val_cider"] for each in metrics(finished_run) if each["stage"] == stage and "val_cider" in each]
    assert results["val"]["cider"] == max(seen) > 0


def test_tensorboard_reads_what_metrics_jsonl_holds(finished_run):
    board = EventAccumulator(str(finished_run / "tensorboard")).Reload()
    names = "reward baseline advantage entropy length bad_endings reward_wait val_cider"
    for stage, name in [("xe", "loss"), ("xe", "val_cider"), *(("rl", name) for name in names.split())]:
        logged = {each["step"]: each[name] for each in metrics(finished_run) if each["stage"] == stage and name in each}
        assert {event.step: event.value for event in board.Scalars(f"{stage}/{name}")} == pytest.approx(logged)


def test_fine_tuning_changes_the_encoder_in_xe_only(finished_run, scenes, tmp_path):
    train(scenes, tmp_path / "frozen", *BRIEF, "xe.finetune_encoder=false")
    frozen = contents(tmp_path / "frozen/models/xe/encoder", "*.safetensors")
    tuned = [contents(finished_run / "models" / stage / "encoder", "*.safetensors") for stage in ("xe", "rl")]
    assert tuned[0] == tuned[1] != frozen


@pytest.mark.parametrize(("kind", "baseline"), [("fc", "sample"), ("attentive", "greedy"), ("att", "group")])
def test_each_captioner_trains_on_a_transformers_backbone(scenes, tmp_path, kind, baseline):
    settings = (f"encoder.model={save_backbone(tmp_path / 'vit')}", "xe.finetune_encoder=false", "rl.gamma=0.9")
    train(scenes, tmp_path / "run", *BRIEF, *settings, f"model.kind={kind}", f"rl.baseline={baseline}")
    assert [each["grad_norm"] > 0 for each in metrics(tmp_path / "run") if "reward" in each] == [True, True]
    assert set(record(tmp_path / "run")["results"]) == {"xe", "rl"}


def test_a_finished_run_is_shown_again_and_left_alone(finished_run, own_scenes, capsys):
    before = contents(finished_run)
    train(own_scenes, finished_run)  # The data has moved, which is no change.
    assert f"{100 * record(finished_run)['results']['rl']['test']['cider']:.1f}" in capsys.readouterr().out
    with pytest.raises(SettingError, match=r"(?s)a finished run.*rl\.steps: 40 -> 41"):
        train(own_scenes, finished_run, "rl.steps=41")
    assert contents(finished_run) == before


@pytest.mark.parametrize("what", ["caption", "photo"])
def test_changed_data_is_reported(finished_run, own_scenes, what):
    if what == "caption":
        own_scenes.write_text(own_scenes.read_text().replace("red", "pink", 1))
    else:
        shutil.copy(own_scenes.with_name("scene-0001.png"), own_scenes.with_name("scene-0002.png"))
    with pytest.raises(SettingError, match=r"data \(captions, splits or photos\): not the same"):
        train(own_scenes, finished_run)


def test_a_folder_of_other_files_or_in_use_is_refused(scenes, tmp_path):
    with open_run(tmp_path / "run"), pytest.raises(StorageError, match="Another process"):
        train(scenes, tmp_path / "run")
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(StorageError, match="is not empty"):
        train(scenes, tmp_path)


def test_from_the_xe_model_repeats_the_rl_stage(finished_run, scenes, tmp_path):
    train(scenes, tmp_path / "run", f"--from={finished_run / 'models' / 'xe'}", recipe=None)
    again, first = outcome(tmp_path / "run"), outcome(finished_run)
    assert again["metrics"] == [each for each in first["metrics"] if each["stage"] == "rl"]
    assert [again[part] == first[part] for part in ("models", "predictions")] == [True, True]
    with pytest.raises(SettingError, match="--from model: not the same"):
        train(scenes, tmp_path / "run", f"--from={finished_run / 'models' / 'rl'}", recipe=None)


def test_from_a_run_takes_its_best_model_and_keeps_its_architecture(finished_run, scenes, tmp_path, capsys):
    with pytest.raises(SettingError, match=r"model\.hidden_size: 24 -> 99"):
        train(scenes, tmp_path / "run", f"--from={finished_run}", "model.hidden_size=99")
    train(scenes, tmp_path / "run", f"--from={finished_run}", "rl.steps=2", recipe="td-fc")
    assert "model.kind: 'att' -> 'fc'" in capsys.readouterr().err
    run = record(tmp_path / "run")
    assert (run["recipe"]["model"]["kind"], run["recipe"]["rl"]["baseline"]) == ("att", "sample")
    best = max(each["val"]["cider"] for each in record(finished_run)["results"].values())
    assert run["results"]["start"]["val"]["cider"] == pytest.approx(best)


def test_bad_images_are_named_and_skipped_only_up_to_the_stated_share(own_scenes, tmp_path, capsys):
    own_scenes.with_name("scene-0003.png").unlink()
    own_scenes.with_name("scene-0004.png").write_text("<html>")
    shutil.copy(own_scenes.with_name("scene-0005.png"), own_scenes.with_name("[red]x.png"))
    with own_scenes.open("a") as file:
        file.write('{"image": "[red]x.png", "captions": ["", " ."]}\n')
    named = ["3 of 61 images", "0003.png: no such file", "0004.png: not an image", "[red]x.png: no caption"]

    with pytest.raises(DataError, match=r"data\.max_skipped") as raised:
        train(own_scenes, tmp_path / "run", *BRIEF)
    assert all(part in str(raised.value) for part in named)
    assert not (tmp_path / "run").exists()

    train(own_scenes, tmp_path / "run", *BRIEF, "data.max_skipped=0.05")
    printed = capsys.readouterr().err
    assert all(part in printed for part in named)


def test_data_without_a_test_split_and_a_run_without_rl(own_scenes, tmp_path, capsys):
    own_scenes.write_text(own_scenes.read_text().replace('{"image"', '{"split": "train", "image"'))
    train(own_scenes, tmp_path / "run", "xe.epochs=0.2", "rl.steps=0")
    assert list(contents(tmp_path / "run" / "predictions")) == ["val-xe.json"]
    assert "no test split" in capsys.readouterr().out


def test_divergence_in_rl_leaves_the_xe_model(scenes, tmp_path):
    with pytest.raises(DivergedError, match=r"lower rl\.lr"):
        train(scenes, tmp_path / "run", "xe.epochs=0.2", "rl.lr=1e37")
    assert (tmp_path / "run/models/xe/model.json").exists()


def test_an_error_is_one_message_without_a_traceback(tmp_path):
    command = CAPCRITIC + train_arguments(tmp_path / "absent.jsonl", tmp_path / "run")
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith(f"Error: {tmp_path / 'absent.jsonl'} does not exist.")
    assert done.stderr.count("\n") == 1
