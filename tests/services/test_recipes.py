import re
from pathlib import Path

import pytest
from resolving import resolution_for, resolved
from runs import ROOT

from capcritic.common.dataset import Example
from capcritic.common.errors import SettingError
from capcritic.services.recipes import Recipe, build_recipe, builtin_recipes, read_recipe
from capcritic.services.recipes.model_layer import LONG_PROMPTS, SHORT_PROMPT


def recipe(name, *overrides):
    return build_recipe(read_recipe(name), name, overrides)


@pytest.mark.parametrize("name", builtin_recipes())
def test_builtin_recipes_survive_being_stored(name):
    assert build_recipe(recipe(name).model_dump(mode="json"), "stored") == recipe(name)


def test_a_recipe_file_sits_on_the_same_defaults_as_no_recipe(tmp_path):
    (tmp_path / "empty.toml").touch()
    recipes = [resolved(name) for name in (None, "flickr8k", str(tmp_path / "empty.toml"))]
    assert recipes == [Recipe()] * 3 and Recipe().model.kind == "attentive"


def test_a_reward_is_one_however_its_name_is_spelt():
    assert resolved(added=["CIDEr-D=0", "ROUGE_L=2"]).rl.rewards == {"cider": 0, "ROUGE_L": 2}


def test_a_pretrained_model_gets_its_own_defaults_however_it_is_named(tmp_path):
    (tmp_path / "mine.toml").write_text('[model]\npretrained = "mine"\n[rl]\ngamma = 0.5')
    from_file = resolved(tmp_path / "mine.toml")
    from_flags = resolved(None, ["model.pretrained=mine", "rl.gamma=0.5"])
    assert from_file == from_flags == resolved("pretrained", ["model.pretrained=mine", "rl.gamma=0.5"])
    adapted = resolved(None, ["model.pretrained=mine"], is_chat=True)
    whole = resolved(None, ["model.pretrained=mine", "model.lora_rank=0"], is_chat=True)
    assert adapted.model.lora_rank and adapted.xe.lr > whole.xe.lr == from_flags.xe.lr
    assert from_flags.xe.finetune_encoder and not (adapted.xe.finetune_encoder or whole.xe.finetune_encoder)


@pytest.mark.parametrize(("is_chat", "more"), [(True, []), (True, ["model.lora_rank=0"]), (False, [])])
def test_a_fine_tuned_model_goes_on_with_any_recipe(is_chat, more, tmp_path):
    file = tmp_path / "mine.toml"
    file.write_text('[model]\nprompt = "Name the dish."\n[rl]\ngamma = 0.5')
    first = resolved(file, ["model.pretrained=mine", *more], is_chat=is_chat)

    def going_on(name):
        return resolution_for(name, earlier=first.model_dump(), is_chat=is_chat)

    assert going_on(file).recipe == first and going_on("pretrained").recipe.rl.lr == first.rl.lr
    assert not going_on(file).notes and not going_on("pretrained").notes
    assert all(going_on(name).recipe.model == first.model for name in builtin_recipes())
    assert "model.streams" in going_on("sc-rank").notes[0]  # It does not apply.


def test_a_chat_models_prompt_and_judge_suit_its_training_captions():
    short = "a dog runs on the grass with a ball"
    long = "The dog runs on the grass, and then it sits down. " * 12

    def suited(training, held_out, overrides=(), earlier=None):
        examples = [Example(0, Path(), (training,), "train"), *[Example(1, Path(), (held_out,), "val")] * 5]
        recipe = resolved(None, overrides, earlier=earlier, is_chat=True, examples=examples)
        return recipe.model.prompt, recipe.report.rewards

    assert suited(short, long, ["model.pretrained=mine"]) == (SHORT_PROMPT, ["critic"])
    assert suited(long, short, ["model.pretrained=mine"]) == (LONG_PROMPTS[SHORT_PROMPT], ["critic"])
    earlier = resolved(None, ["model.pretrained=mine", "report.rewards=['chrf', 'critic']"], is_chat=True).model_dump()
    assert suited("ein Hund läuft über eine Wiese", short, earlier=earlier) == (SHORT_PROMPT, ["chrf"])


@pytest.mark.parametrize("name", ["td-fc", "td-att"])
def test_the_papers_learning_rate_schedule(name):
    rl = recipe(name).rl
    steps = [0, 49_999, 50_000, 149_999, 150_000, 250_000, 350_000, 450_000, 549_999]
    expected = [1e-4, 1e-4, 5e-5, 5e-5, 4e-5, 3e-5, 2e-5, 1e-5, 1e-5]
    assert [rl.lr * rl.lr_factor(step, rl.steps) for step in steps] == pytest.approx(expected)


def test_set_overrides_one_key_and_keeps_the_rest():
    changed = recipe("td-fc", "rl.gamma = .8", "rl.baseline=greedy", "xe.patience=none", "rl.rewards.cider=2", "seed=3")
    assert (changed.rl.gamma, changed.rl.baseline, changed.rl.rewards) == (0.8, "greedy", {"cider": 2})
    assert (changed.seed, changed.xe.patience, changed.rl.batch_size) == (3, None, 16)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rl.gama=0.9", "rl.gama: no such setting. Did you mean 'gamma'"),
        ("rl.Gamma=0.9", "Did you mean 'gamma'"),
        ("gamma=0.9", "Did you mean 'rl.gamma'"),
        ("lr=0.1", "Did you mean 'xe.lr' or 'rl.lr'"),
        ("decodng.beam=2", "Did you mean 'decoding'"),
        ("rl.gamma=2", "rl.gamma: .*less than or equal to 1, not 2"),
        ("rl.lr=nan", "rl.lr: .*finite"),
        ("rl.baseline=gready", "rl.baseline: .*'greedy'"),
        ("rl.samples=1", "samples must be 2 or more"),
        ("rl.rewards.cidr=1", "Did you mean 'cider'"),
        ("model.kind=attn", "Did you mean 'att'"),
        ("encoder.short_edge=256", "needs an image_size"),
        ("rl.gamma", "--set takes key=value"),
        ("rl={gamma=0.5}", "for one setting"),
    ],
)
def test_a_wrong_setting_is_named_with_the_way_out(override, message):
    with pytest.raises(SettingError, match=message):
        recipe("flickr8k", override)


def test_a_discount_from_the_limit_must_leave_something_to_learn_from():
    assert recipe("td-fc", "rl.discount_from=limit").rl.gamma == 0.9
    with pytest.raises(SettingError, match="no weight"):
        recipe("td-fc", "rl.discount_from=limit", "decoding.max_length=200")


def test_a_later_set_does_not_drop_an_earlier_entry_of_a_table():
    with pytest.raises(SettingError, match="no reward 'other'"):
        recipe("flickr8k", "rl.rewards.other=1", "rl.rewards.cider=1")


def test_recipe_files(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_bytes(b"\xef\xbb\xbf[rl]\r\ngamma = 0.5\r\n")
    assert recipe(str(path)).rl.gamma == 0.5
    for text, message in [("[rl]\ngamma = ", "line 2"), ("[xe]\nepoch = 1", "'epochs'"), ("a=" + "[" * 9000, "TOML")]:
        path.write_text(text + "\n")
        with pytest.raises(SettingError, match=rf"(?s)mine\.toml.*{message}"):
            recipe(str(path))
    with pytest.raises(SettingError, match="Did you mean 'flickr8k'"):
        recipe("flicker8k")


def test_the_docs_list_every_setting():
    sections = Recipe().model_dump()
    keys = {"seed"} | {f"{name}.{key}" for name, keys in sections.items() if name != "seed" for key in keys}
    rows = re.findall(r"^\| (`[a-z_.`, ]+`) \|", (ROOT / "docs" / "recipes.md").read_text(), re.MULTILINE)
    documented = set(re.findall(r"`([a-z_.]+)`", " ".join(rows)))

    # These rewards have a page of their own, which lists the settings that all judges share without a prefix.
    on_that_page = set(re.findall(r"`([a-z_.]+)`", (ROOT / "docs" / "judges.md").read_text()))
    for key in keys:
        section, _, name = key.partition(".")
        if section in ("fact_check", "rubric", "caption_qa", "chair") and {key, name} & on_that_page:
            documented.add(key)
    assert keys <= documented
