"""`train` with the two-stream captioner and the hinge reward."""

import json

import numpy as np
import pytest
from runs import invoke, metrics, record, train
from tiny import save_detector
from tiny_text import save_infersent

import capcritic
from capcritic.common.errors import DataError, SettingError
from capcritic.common.readers.examples import read_examples

SMALL = (
    *("encoder.model=scratch", "encoder.image_size=32", "encoder.short_edge=none", "objects.image_size=32"),
    *("model.hidden_size=12", "model.embedding_size=8", "model.min_word_count=1", "decoding.max_length=12"),
    *("xe.epochs=1", "xe.lr=3e-3", "rl.steps=4", "rl.batch_size=6", "rl.validate_every=2", "rl.log_every=1"),
    "hinge.layers=2",
)


@pytest.fixture(scope="module")
def sc_rank(scenes, text_encoder, tmp_path_factory):
    """Trains the paper's recipe with small parts."""
    models = (f"objects.model={save_detector(tmp_path_factory.mktemp('detr'))}", f"hinge.encoder={text_encoder}")
    return lambda run, *settings, **options: train(scenes, run, *SMALL, *models, *settings, recipe="sc-rank", **options)


@pytest.fixture(scope="module")
def fused_run(sc_rank, tmp_path_factory):
    run = tmp_path_factory.mktemp("fused") / "run"
    sc_rank(run, "rl.rewards.cider=0.5", rewards="ray")
    return run


def save_objects(scenes, folder, size=7):
    folder.mkdir()
    rng = np.random.default_rng(0)
    for example in read_examples(scenes):
        np.save(folder / example.path.stem, rng.random((rng.integers(1, 6), size), np.float32))
    return folder


def predictions(run):
    return {row["image_id"]: row["caption"] for row in json.loads((run / "predictions/val-rl.json").read_text())}


@pytest.mark.system
def test_each_part_is_logged_and_ray_agrees_with_inline(sc_rank, fused_run, tmp_path, capsys):
    sc_rank(tmp_path / "run", "rl.rewards.cider=0.5")
    assert "hinge" in capsys.readouterr().out
    over_ray, inline = (
        [each for each in metrics(run) if each["stage"] == "rl"] for run in (fused_run, tmp_path / "run")
    )
    first = over_ray[0]
    assert first["reward"] == pytest.approx(first["reward_hinge"] + first["reward_cider"] / 2)
    assert first["reward_hinge"] < 0 < first["xe_loss"]
    assert first["reward_hinge"] == pytest.approx(inline[0]["reward_hinge"], abs=1e-5)
    assert [each["step"] for each in over_ray if "val_hinge" in each] == [2, 4]
    assert all(scores["val"]["hinge"] < 0 for scores in record(fused_run)["results"].values())


def test_the_saved_model_detects_objects_itself(fused_run, scenes):
    expected, captioner = predictions(fused_run), capcritic.load_captioner(fused_run / "models" / "rl")
    assert captioner.caption([scenes.parent / name for name in expected]) == list(expected.values())
    with pytest.raises(SettingError, match="objects= does not apply"):
        captioner.caption(scenes.parent / "scene-0000.png", objects=np.ones((2, 16)))


def test_lambda_0_samples_nothing_but_is_validated_on_the_reward(sc_rank, fused_run, tmp_path):
    sc_rank(tmp_path / "run", f"--from={fused_run / 'models' / 'xe'}", "rl.rl_weight=0")
    logged = {key for each in metrics(tmp_path / "run") for key in each}
    assert {"xe_loss", "val_hinge"} <= logged
    assert "reward" not in logged
    start, before = record(tmp_path / "run")["results"]["xe"], record(fused_run)["results"]["xe"]
    assert start["val"] == pytest.approx(before["val"], abs=1e-5)


def test_an_lstm_trains_on_infersents_hinge_and_is_warned_of_drift(scenes, finished_run, tmp_path, capsys):
    settings = [f"hinge.{key}={value}" for key, value in save_infersent(tmp_path, 2)[0].items()]
    against_cider = ("rl.rewards={hinge=0.01, cider=-1}", "rl.lr=0.02", "rl.steps=20")
    train(scenes, tmp_path / "run", f"--from={finished_run}", *settings, *against_cider)
    assert "while validation CIDEr has fallen" in capsys.readouterr().err
    assert metrics(tmp_path / "run")[0]["reward_hinge"] < 0


@pytest.mark.parametrize("image_input", ["photos", "features", "none"])
def test_precomputed_objects_train_and_caption(sc_rank, scenes, tmp_path, capsys, image_input):
    run, objects = tmp_path / "run", save_objects(scenes, tmp_path / "objects")
    features = save_objects(scenes, tmp_path / "features", size=3)
    options = {"photos": [], "features": [f"--features={features}"], "none": ["model.streams=objects"]}[image_input]
    sc_rank(run, f"--objects={objects}", *options)
    capsys.readouterr()

    expected = predictions(run)
    folder, suffix = {"photos": (scenes.parent, "png"), "features": (features, "npy"), "none": (objects, "npy")}[
        image_input
    ]
    inputs = [folder / name.replace("png", suffix) for name in expected]
    invoke("caption", run / "models" / "rl", *inputs, *([] if image_input == "none" else ["--objects", objects]))
    assert [line.split("\t")[1] for line in capsys.readouterr().out.splitlines()] == list(expected.values())
    if image_input != "none":
        with pytest.raises(SettingError, match="Give each image's with --objects"):
            invoke("caption", run, *inputs)
        with pytest.raises(DataError, match="same length"):
            capcritic.load_captioner(run).caption(inputs, objects=[np.ones((2, 7))])

    other = save_objects(scenes, tmp_path / "other", size=8)
    with pytest.raises(DataError, match="trained on --objects of size 7, and cannot go on with --objects of size 8"):
        sc_rank(tmp_path / "next", f"--from={run}", f"--objects={other}", *options)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["hinge.encoder={tmp}"], r"hinge\.encoder = .* as a sentence encoder"),
        (["hinge.layers=6"], "it has 3 layers, and 6 were asked for"),
        (["hinge.encoder=infersent1.pkl"], "InferSent needs .* word_vectors"),
        (["hinge.bank=1"], r"Raise hinge\.bank"),
        (["objects.model={tmp}"], r"objects\.model = .* as an object detector"),
        (["--objects={tmp}/objects"], "same number of values, but scene-.* has 7, scene-0003 has 9"),
        (["--features={tmp}/objects"], "Give --objects too"),
        (["--objects={tmp}/objects", "model.streams=global"], "this model has none"),
        (["model.kind=att"], "needs kind = 'conv'"),
        (["rl.xe_weight=0", "rl.rl_weight=0"], "nothing to learn from"),
    ],
)
def test_what_cannot_work_fails_before_training(sc_rank, scenes, tmp_path, settings, message):
    np.save(save_objects(scenes, tmp_path / "objects") / "scene-0003", np.ones((2, 9)))
    with pytest.raises(capcritic.CapcriticError, match=message):
        sc_rank(tmp_path / "run", *(setting.format(tmp=tmp_path) for setting in settings))
    assert not (tmp_path / "run").exists()
