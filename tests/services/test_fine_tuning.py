"""`capcritic train --model`."""

import json

import pytest
import safetensors.torch
import torch
from runs import CAPCRITIC, metrics, outcome, record, start, train, train_arguments, wait_for_step
from tiny_pretrained import POSITIONS, plain_model, save_captioner

import capcritic
from capcritic.common.errors import SettingError

SHORT = "xe.epochs=1 xe.lr=5e-3 xe.log_every=1 decoding.max_length=12 rl.steps=4 rl.lr=1e-3 rl.log_every=1".split()


@pytest.fixture(scope="module")
def blip(tmp_path_factory):
    return save_captioner(tmp_path_factory.mktemp("blip"), "blip")


def changed(before, after):
    old, new = (safetensors.torch.load_file(folder / "model.safetensors") for folder in (before, after))
    assert old.keys() == new.keys()
    is_image = {name: any(part in f".{name}" for part in ("vision_model", "image_encoder")) for name in old}
    is_image |= {name: True for name in old if name.startswith("encoder.")}
    return {"image" if is_image[name] else "text" for name in old if not torch.equal(old[name], new[name])}


@pytest.mark.parametrize("family", ["vit-gpt2", "blip", "git"])
def test_both_stages_train_it_and_it_loads_with_or_without_us(scenes, tmp_path, family):
    model, run = save_captioner(tmp_path / "model", family), tmp_path / "run"
    train(scenes, run, f"--model={model}", *SHORT, recipe=None)
    xe, rl = run / "models" / "xe", run / "models" / "rl"
    assert (changed(model, xe), changed(xe, rl)) == ({"image", "text"}, {"text"})
    losses = [line["loss"] for line in metrics(run) if line["stage"] == "xe" and "loss" in line]
    assert losses[-1] < 0.95 * losses[0]
    assert type(plain_model(rl)[0]) is type(plain_model(model)[0])

    model.rename(tmp_path / "gone")
    row = json.loads((run / "predictions" / "val-rl.json").read_text())[0]
    photo = next(scenes.parent.glob(f"{row['image_id'].removesuffix('.png')}.png"))
    assert capcritic.load_captioner(rl).caption(photo) == row["caption"]


def test_a_frozen_encoder_is_cached_and_accumulating_gives_the_same_gradient(scenes, blip, tmp_path):
    logs = []
    for parts in (1, 3):
        run, flags = tmp_path / f"run{parts}", ("--freeze-encoder", f"--accumulate={parts}", f"--cache={tmp_path}")
        train(scenes, run, f"--model={blip}", *flags, *SHORT, "rl.xe_weight=0.5", "rl.steps=1", recipe=None)
        logs.append([line[key] for line in metrics(run) if "loss" in line for key in ("loss", "grad_norm")])
    assert logs[0] == pytest.approx(logs[1], rel=2e-3)
    assert changed(blip, run / "models" / "rl") == {"text"} and len([*tmp_path.glob("features/*/*")]) == 1


@pytest.mark.slow
def test_without_xe_it_starts_from_the_given_weights_and_resumes(scenes, blip, tmp_path, capsys):
    settings = (f"--model={blip}", "--skip-xe", *SHORT, "rl.steps=12", "model.prompt=a big")
    train(scenes, tmp_path / "unbroken", *settings, recipe=None)
    assert [*record(tmp_path / "unbroken")["results"]] == ["start", "rl"]
    assert not changed(blip, tmp_path / "unbroken" / "models" / "start")

    with start([*CAPCRITIC, *train_arguments(scenes, tmp_path / "run", *settings, recipe=None)]) as process:
        wait_for_step(process, tmp_path / "run", "rl", 2)
        process.terminate()
        process.communicate()
    train(scenes, tmp_path / "run", *settings, recipe=None)
    assert "Resuming RL" in capsys.readouterr().err and outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")

    train(scenes, tmp_path / "more", f"--from={tmp_path / 'run'}", "--accumulate=2", "rl.steps=1", recipe=None)
    assert record(tmp_path / "more")["recipe"]["model"]["prompt"] == "a big"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["--model={blip}", f"decoding.max_length={POSITIONS + 1}"], f"room for {POSITIONS} tokens"),
        (["--model={blip}", "--features={blip}"], "reads the photos itself"),
        (["--model={blip}", "--from={blip}"], "Give one of them"),
        (["--model={blip}", "--skip-xe", "rl.steps=0"], "nothing to train"),
        (["--model={blip}/missing"], "Cannot use .*missing"),
        (["--skip-xe"], "only a pretrained model can skip XE"),
    ],
)
def test_what_cannot_work_fails_before_training(scenes, blip, tmp_path, settings, message):
    with pytest.raises(SettingError, match=message):
        train(scenes, tmp_path / "run", *(each.format(blip=blip) for each in settings), recipe=None)
    assert not (tmp_path / "run").exists()
