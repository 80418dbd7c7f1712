"""The one order in which a setting gets its value, and `train --dry-run`, which shows the result."""

import shutil
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from resolving import resolution_for, resolved
from runs import ROOT, contents, invoke, record, train
from tiny_chat import save_chat_model

import capcritic
from capcritic.common.dataset import Example
from capcritic.common.errors import SettingError
from capcritic.learner.data.photos import CaptionedPhoto
from capcritic.reward_server.rewards.registry import BUILT_IN
from capcritic.services.recipes import Recipe, build_recipe, builtin_recipes, read_recipe
from capcritic.services.recipes.layers import Source
from capcritic.services.recipes.migration import upgrade_stored_recipe
from capcritic.services.recipes.toml_text import format_recipe
from capcritic.services.train.data import TrainingData
from capcritic.services.train.recipe_inputs import measure_training
from capcritic.services.train.reward_defaults import with_reward_defaults

TINY = ("encoder.model=scratch", "encoder.image_size=32", "model.hidden_size=8")
CHAT = ["model.pretrained=mine"]
MODELS = {
    "ours": {},
    "chat": {"overrides": CHAT, "is_chat": True},
    "whole chat": {"overrides": [*CHAT, "model.lora_rank=0"], "is_chat": True},
    "from ours": {"earlier": resolved("sc-rank-cpu").model_dump()},
    "from chat": {"earlier": resolved(None, CHAT, is_chat=True).model_dump(), "is_chat": True},
}


def data_with(caption):
    """Returns the facts of 40 photos that each have this caption, or none."""
    captions = (caption,) if caption else ()
    examples = [Example(number, Path(), captions, None, not captions) for number in range(40)]
    data = TrainingData({"train": [CaptionedPhoto(example, b"") for example in examples], "val": []}, {})
    return {"examples": examples, "training": measure_training(data, "simple", None, 1, torch.device("cpu"))}


DATA = {
    "short": data_with("a dog runs on the grass"),
    "long": data_with("the dog is on the grass with a ball " * 5),
    "german": data_with("Ein Hund rennt auf der Wiese"),
    "sample": data_with("a red circle and the cross") | {"is_sample": True},
    "photos alone": data_with(None),
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", builtin_recipes())
def test_a_built_in_recipe_and_a_copy_of_its_file_resolve_alike(name, model, tmp_path):
    copy = shutil.copy(ROOT / "services" / "recipes" / f"{name}.toml", tmp_path / "copy.toml")
    if name.startswith("sc-rank") and model in ("chat", "whole chat"):
        for recipe in (name, copy):
            with pytest.raises(SettingError, match="a pretrained model has no object stream"):
                resolved(recipe, **MODELS[model])
        return

    for kind, facts in DATA.items():
        if kind == "photos alone" and model == "ours":  # A new captioner needs captions.
            continue
        by_name = resolution_for(name, **MODELS[model], **facts)
        by_path = resolution_for(copy, **MODELS[model], **facts)
        assert by_name.recipe == by_path.recipe, kind
        assert by_name.sources == by_path.sources, kind


def test_distinctive_keeps_its_temperature_with_a_chat_model_and_takes_the_steps_that_suit_it():
    recipe = resolved("distinctive", **MODELS["chat"])
    assert (recipe.rl.temperature, recipe.rl.steps) == (0.5, 1000)
    assert resolved("distinctive", **MODELS["chat"], **DATA["short"]).rl.steps == 50


def test_each_layer_overrides_those_before_it(tmp_path):
    def steps(text, overrides=(), **facts):
        (tmp_path / "mine.toml").write_text(text)
        resolution = resolution_for(tmp_path / "mine.toml", overrides, is_chat=True, **facts)
        return resolution.recipe.rl.steps, resolution.sources["rl.steps"]

    as_default = "[defaults.rl]\nsteps = 3000\n"
    as_setting = as_default + "[rl]\nsteps = 7\n"
    assert steps("") == (5000, Source.DEFAULT)
    assert steps(as_default) == (3000, Source.RECIPE_DEFAULT)
    assert steps(as_default, CHAT) == (1000, Source.MODEL)
    assert steps(as_default, CHAT, **DATA["short"]) == (50, Source.DATA)
    assert steps(as_setting, CHAT, **DATA["short"]) == (7, Source.RECIPE)
    assert steps(as_setting, [*CHAT, "rl.steps=9"], **DATA["short"]) == (9, Source.FLAG)


def test_resolving_returns_its_notes_and_prints_nothing(capsys):
    notes = resolution_for("distinctive", **DATA["german"]).notes
    assert "do not seem to be English" in notes[0]
    assert notes[1].startswith("Chosen for 40 training captions")
    assert capsys.readouterr() == ("", "")


def test_a_papers_recipe_gives_up_what_needs_captions_but_a_plain_file_does_not(tmp_path):
    (tmp_path / "mine.toml").write_text('[rl]\nbest_by = "cider"')
    facts = MODELS["from ours"] | DATA["photos alone"]
    assert resolved("sc-rank", **facts).rl.selection_weights == {"fact_check": 1}
    assert resolved(tmp_path / "mine.toml", **facts).rl.best_by == "cider"


def test_a_wrong_rule_in_a_recipe_file_is_named(tmp_path):
    (tmp_path / "mine.toml").write_text("[recipe]\nfit_to_dta = false")
    with pytest.raises(SettingError, match="Did you mean 'fit_to_data'"):
        resolved(tmp_path / "mine.toml")


def test_any_value_survives_being_written_as_toml(tmp_path):
    overrides = [
        *CHAT,
        ("model.prompt", 'Say "what" it\'s \\ of.\n# Not a comment\t\x1b[0m \x7f é 犬 🐕'),
        ("model.image_options", {"size": {"longest edge": 512, "shortest": None}}),
        ("rl.rewards", {"my.rewards:brevity": 1e-7, "CIDEr-D": 2}),
        ("my.rewards:brevity.words", ["a", 'b"']),
        ("my.rewards:brevity.limit", None),
        "rl.validate_every=none",
        "rl.lr_drops=[[10, 0.5]]",
    ]
    first = resolution_for(None, overrides, is_chat=True, **DATA["long"])
    text = format_recipe(first.recipe, first.sources)
    assert "\x1b" not in text

    (tmp_path / "saved.toml").write_text(text, encoding="utf-8")
    assert resolved(tmp_path / "saved.toml", is_chat=True, **DATA["long"]) == first.recipe


def test_a_dry_run_prints_only_toml_and_training_uses_those_values(scenes, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("my_rewards.py").write_text("print('imported')\ndef brevity(captions):\n    return [0.0] * len(captions)\n")
    settings = (*TINY, "xe.epochs=1", "rl.steps=2", "--reward=my_rewards:brevity=0.5")

    train(scenes, "run", *settings, "--dry-run", recipe=None)
    printed = capsys.readouterr()
    assert not Path("run").exists()
    assert tomllib.loads(printed.out)["rl"]["rewards"] == {"cider": 1, "my_rewards:brevity": 0.5}
    assert "batch_size = 16  # fitted to the data" in printed.out
    assert "steps = 2  # a flag" in printed.out
    assert "Chosen for 240 training captions" in printed.err

    Path("saved.toml").write_text(printed.out, encoding="utf-8")
    from_file = capcritic.train(scenes, recipe="saved.toml", dry_run=True).recipe
    train(scenes, "run", *settings, recipe=None)
    assert record(Path("run"))["recipe"] == from_file.model_dump(mode="json")

    train(scenes, "run", recipe="saved.toml")
    assert "is finished, and is left as it is" in capsys.readouterr().err


def test_a_dry_run_of_the_sample_leaves_no_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    invoke("train", "--dry-run")
    assert 'model = "scratch"  # the model' in capsys.readouterr().out
    assert not list(tmp_path.iterdir())
    with pytest.raises(SettingError, match="--out RUN"):
        invoke("train")


def test_a_dry_run_of_an_existing_run_shows_what_it_would_resume_with(scenes, finished_run, capsys):
    before = contents(finished_run)
    train(scenes, finished_run, "--dry-run")
    printed = capsys.readouterr().out
    assert "steps = 40  # the run being resumed" in printed

    values = tomllib.loads(printed)
    del values["recipe"]
    assert build_recipe(values, "") == Recipe(**record(finished_run)["recipe"])
    with pytest.raises(SettingError, match=r"rl\.gamma: 1\.0 -> 0\.5"):
        train(scenes, finished_run, "--dry-run", "rl.gamma=0.5")
    assert contents(finished_run) == before


@pytest.mark.parametrize(("rewards", "kl_weight"), [({"chrf": 1}, 0.02), ({"chrf": 1, "rouge_l": 1}, 0.0)])
def test_a_dry_run_shows_the_kl_weight_that_the_rewards_get(scenes, rewards, kl_weight):
    result = capcritic.train(scenes, rewards=rewards, dry_run=True)
    assert result.kl_weight == kl_weight
    assert f"# kl_weight is not set  # default; with these rewards, RL uses {kl_weight}\n" in str(result)


@pytest.mark.parametrize(
    ("settings", "credit", "kl_weight"),
    [
        ({}, "word", 0.02),
        ({"rl.rewards": {"CIDEr": 1, "chrf": 1}, "rl.kl_weight": 0}, "word", 0),
        ({"rl.xe_weight": 1}, "word", 0),
        ({"rl.rewards": {"cider": 0, "rouge_l": 1}}, "caption", 0),
        ({"rl.baseline": "greedy"}, "caption", 0),
        ({"rl.gamma": 0.9}, "caption", 0),
        ({"rl.credit": "caption"}, "caption", 0),
    ],
)
def test_credit_is_by_word_where_the_rewards_and_the_other_settings_suit_it(scenes, settings, credit, kl_weight):
    result = capcritic.train(scenes, recipe="sample", settings=settings, dry_run=True)
    assert (result.credit, result.kl_weight) == (credit, kl_weight)


@pytest.mark.parametrize(
    ("pretrained", "rl", "credit"),
    [
        ("a/model", {"rewards": {"cider": 1}}, "caption"),
        ("a/model", {"rewards": {"cider": 1, "fact_check": 1}}, "clause"),
        ("a/model", {"rewards": {"fact_check": 1}, "gamma": 0.9}, "caption"),
        ("a/model", {"rewards": {"critic": 1}}, "caption"),
        (None, {"rewards": {"chair": 1}}, "clause"),
    ],
)
def test_credit_is_by_clause_for_rewards_that_check_claims(pretrained, rl, credit):
    recipe = build_recipe({"model": {"pretrained": pretrained} if pretrained else {}, "rl": rl}, "the test")
    assert with_reward_defaults(recipe, BUILT_IN).credit == credit


def test_a_run_from_before_credit_was_a_setting_resumes_with_credit_by_caption_and_no_kl_penalty():
    stored = Recipe().model_dump()
    del stored["rl"]["credit"]
    resumed = build_recipe(upgrade_stored_recipe(stored, resumed=True), "the test")
    settings = with_reward_defaults(resumed, BUILT_IN)
    assert (settings.credit, settings.kl_weight) == ("caption", 0)


@pytest.mark.parametrize("name", ["td-fc", "td-att", "sc-rank", "sc-rank-cpu"])
def test_the_papers_recipes_sample_at_temperature_1_with_credit_by_caption(name):
    settings = with_reward_defaults(build_recipe(read_recipe(name), name), BUILT_IN)
    assert (settings.temperature, settings.credit, settings.kl_weight) == (1, "caption", 0)


def test_a_dry_run_with_a_chat_model_can_be_given_back_as_the_recipe(scenes, tmp_path):
    model = save_chat_model(tmp_path / "chat", "llava")
    first = capcritic.train(scenes, model=model, recipe="distinctive", dry_run=True)
    assert first.recipe.model.lora_rank == 16
    assert first.sources["model.lora_rank"] == "the model"

    (tmp_path / "saved.toml").write_text(str(first), encoding="utf-8")
    assert capcritic.train(scenes, recipe=tmp_path / "saved.toml", dry_run=True).recipe == first.recipe
