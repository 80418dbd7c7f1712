"""What a run does about its data when it is told nothing."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from resolving import resolved
from runs import invoke, metrics, record, train

import capcritic
from capcritic.common.caption_stats import repeated_bigram_fraction
from capcritic.common.dataset import Example
from capcritic.common.errors import SettingError
from capcritic.learner.data.photos import CaptionedPhoto
from capcritic.learner.saved_model import find_model
from capcritic.services.recipes import Recipe, recipe_differences, upgrade_stored_recipe
from capcritic.services.train.data import DataPaths, TrainingData, read_all
from capcritic.services.train.recipe_inputs import measure_training

TINY = ("encoder.model=scratch", "encoder.image_size=32", "model.hidden_size=48", "model.embedding_size=24")
BRIEF = ("xe.epochs=1", "rl.steps=0")


def rows_of(scenes):
    return [
        row | {"image": str(scenes.parent / row["image"])} for row in map(json.loads, scenes.read_text().splitlines())
    ]


def saved(folder, rows):
    (folder / "data.json").write_text(json.dumps(rows))
    return folder / "data.json"


def predicted(run, split, model="xe"):
    return json.loads((run / "predictions" / f"{split}-{model}.json").read_text())


def copied(row, folder, name, **fields):
    return row | {"image": str(shutil.copy(row["image"], folder / name)), **fields}


def test_copies_of_a_photo_stay_on_one_side_of_a_drawn_split(scenes, tmp_path, capsys):
    rows = [copied(row, tmp_path, f"{n}-{copy}.png") for n, row in enumerate(rows_of(scenes)) for copy in "ab"]
    train(saved(tmp_path, rows), tmp_path / "run", *BRIEF)
    assert "Images: 96 train, 12 val, 12 test." in capsys.readouterr().err
    for split in ("val", "test"):
        assert len({row["image_id"].partition("-")[0] for row in predicted(tmp_path / "run", split)}) == 6


@pytest.mark.parametrize("held_out", [("test",), ("val", "test")])
def test_a_users_held_out_photos_are_not_trained_on(scenes, tmp_path, capsys, held_out):
    rows = [row | {"split": "train"} for row in rows_of(scenes)]
    rows += [copied(row, tmp_path, f"{n}.png", split=held_out[n % len(held_out)]) for n, row in enumerate(rows[:20])]
    train(saved(tmp_path, rows), tmp_path / "run", *BRIEF)
    said = capsys.readouterr().err
    assert "20 training photo(s) are in val or test too" in said
    assert ("Images: 40 train, 10 val, 10 test." if "val" in held_out else "Images: 36 train, 4 val, 20 test.") in said


@pytest.mark.parametrize(
    ("copies", "sizes"), [(3, "left out of val.\nImages: 40 train, 7 val, 13 test."), (10, "10 val, 10 test.")]
)
def test_a_photo_is_never_in_both_val_and_test(scenes, tmp_path, capsys, copies, sizes):
    splits = ["val"] * 10 + ["test"] * 10 + ["train"] * 40
    rows = [row | {"split": split} for row, split in zip(rows_of(scenes), splits, strict=True)]
    rows += [copied(row, tmp_path, f"{n}.png", split="test") for n, row in enumerate(rows[:copies])]
    train(saved(tmp_path, rows), tmp_path / "run", *BRIEF)
    assert sizes in capsys.readouterr().err


@pytest.mark.parametrize(
    ("added", "rewards"),
    [(["chrf=2"], {"critic": 1, "chrf": 2}), (["cider=2"], {"cider": 2}), (["critic=2"], {"cider": 1, "critic": 2})],
)
def test_on_long_references_a_reward_adds_to_the_critic(added, rewards):
    examples = [Example("1", Path("1.png"), ("the dog is on the grass with a ball " * 5,), "train")]
    assert resolved(added=added, examples=examples).rl.rewards == rewards


@pytest.mark.parametrize(("rewards", "has_kl"), [("chrf=1", True), ("hinge=1", True), ("chrf=1,rouge_l=1", False)])
def test_a_reward_that_teaches_loops_gets_a_kl_term(scenes, finished_run, text_encoder, tmp_path, rewards, has_kl):
    settings = (f"--from={finished_run}", f"rl.rewards={{{rewards}}}", f"hinge.encoder={text_encoder}", "rl.steps=1")
    train(scenes, tmp_path / "run", *settings)
    assert ("kl" in metrics(tmp_path / "run")[0]) == has_kl


def test_a_run_that_began_without_that_kl_term_goes_on_without_it():
    stored = Recipe().model_dump(mode="json")
    stored["rl"]["rewards"] = {"chrf": 1.0}
    assert upgrade_stored_recipe(stored, resumed=True)["rl"]["kl_weight"] is None
    del stored["hinge"]["own_pooling"]  # As 4f47a85 stored it.
    assert upgrade_stored_recipe(stored, resumed=True)["rl"]["kl_weight"] == 0
    assert upgrade_stored_recipe(stored, resumed=False)["rl"]["kl_weight"] is None


def test_a_small_set_gets_enough_steps_whole_sentences_and_an_early_end(scenes, tmp_path, capsys):
    data, run = saved(tmp_path, [row | {"captions": row["captions"][:1]} for row in rows_of(scenes)]), tmp_path / "run"
    train(data, run, *TINY, recipe=None)
    said, stages = capsys.readouterr().err, record(run)["stages"]
    assert "Chosen for 48 training captions: " in said and "rl.steps=200" in said
    assert 100 < stages["xe"]["steps"] <= 250 and stages["rl"]["steps"] <= stages["rl"]["best_step"] + 80
    for row in predicted(run, "val") + predicted(run, "val", "rl"):
        words = row["caption"].split()
        assert len(words) > 1 and repeated_bigram_fraction(words) < 0.3 and words[-1] not in ("a", "and", "the", "on")

    train(data, run, *TINY, recipe=None)
    assert "is finished" in capsys.readouterr().err
    with pytest.raises(SettingError, match=r"rl\.steps: 200 -> 300"):
        train(data, run, *TINY, "rl.steps=300", recipe=None)


def test_a_setting_that_was_given_is_kept_and_cannot_be_dropped_unnoticed(scenes, tmp_path):
    train(scenes, tmp_path, *TINY, *BRIEF, "xe.batch_size=128", recipe=None)
    assert record(tmp_path)["recipe"]["xe"]["batch_size"] == 128
    with pytest.raises(SettingError, match=r"xe\.batch_size: was set"):
        train(scenes, tmp_path, *TINY, *BRIEF, recipe=None)


def test_long_captions_are_learnt_and_written_whole(scenes, tmp_path):
    rows = [row | {"captions": [" ".join(row["captions"])]} for row in rows_of(scenes)]
    train(saved(tmp_path, rows), tmp_path / "run", *TINY, "xe.lr=0.01", "rl.steps=0", recipe=None)
    scores = record(tmp_path / "run")["results"]["xe"]["val"]
    assert scores["length"] > 30 and scores["cider"] > 0.1


def test_flickr8k_gets_the_settings_that_the_results_were_measured_with(flickr8k, tmp_path):
    examples = [each for each in read_all(flickr8k, DataPaths(flickr8k), tmp_path) if each.split == "train"]
    data = TrainingData({"train": [CaptionedPhoto(each, b"") for each in examples], "val": []}, {})
    recipe = resolved()
    chosen = resolved(training=measure_training(data, "simple", None, 1, torch.device("cpu")))
    on_a_gpu = resolved(training=measure_training(data, "simple", None, 1, torch.device("cuda")))
    schedule = {"xe.patience", "rl.patience", "xe.validate_every", "rl.validate_every", "rl.steps"}
    decoding = {"decoding.no_repeat", "decoding.never_last", "decoding.unseen_cost"}
    assert recipe_differences(recipe, on_a_gpu).keys() == schedule | decoding
    assert (chosen.rl.steps, chosen.decoding.no_repeat, chosen.decoding.unseen_cost) == (1500, 2, 1.5)
    assert recipe_differences(on_a_gpu, chosen).keys() == {"encoder.precision"}
    assert chosen.xe.validate_every == 235  # An epoch, as without it.


@pytest.mark.parametrize("best_by", ["reward", "cider"])
def test_the_best_model_is_chosen_by_the_trained_reward(scenes, finished_run, tmp_path, best_by):
    # This reward pays for what CIDEr does not, so the two disagree on every choice.
    settings = (f"--from={finished_run}/models/rl", "--reward=cider=0", "--reward=rouge_l=-1", "rl.lr=0.01")
    train(scenes, tmp_path, *settings, *([] if best_by == "reward" else ["rl.best_by=cider"]))
    validations = [each for each in metrics(tmp_path) if "val_cider" in each]
    best = max(validations, key=lambda each: each["val_cider"] if best_by == "cider" else -each["val_rouge_l"])
    assert record(tmp_path)["stages"]["rl"]["best_step"] == best["step"]
    assert find_model(tmp_path).name == ("rl" if best_by == "reward" else "start")


def test_escape_codes_never_reach_the_terminal(scenes, tmp_path, capsys):
    code = "\x1b]0;title\x07"
    rows = [
        copied(row, tmp_path, f"{code}{n}.png", captions=[f"a {code} dog"]) for n, row in enumerate(rows_of(scenes))
    ]
    (tmp_path / f"{code}.png").touch()
    train(
        saved(tmp_path, rows),
        tmp_path / "run",
        "xe.epochs=9",
        "decoding.min_length=3",
        "rl.steps=0",
        "model.tokenizer=whitespace",
    )
    with pytest.raises(capcritic.CapcriticError, match="could not be read"):
        invoke("caption", tmp_path / "run", rows[0]["image"], tmp_path / f"{code}.png")
    printed = "".join(capsys.readouterr())
    assert "\x1b" not in printed and re.search(r"\t.*\\x1b]0;title\\x07", printed)
