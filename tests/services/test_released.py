"""What a released capcritic stored opens with this one. The release's own code, from git, writes it."""

import io
import json
import os
import shutil
import subprocess
import tarfile

import pytest
from runs import CAPCRITIC, QUICK, ROOT, invoke, metrics, outcome, record, start, train, train_arguments, wait_for_step
from tiny_pretrained import save_captioner

import capcritic

SMALL = ("encoder.model=scratch", "model.hidden_size=16", "model.min_word_count=1", "xe.epochs=4", "rl.batch_size=6")
DEFAULT_RECIPE = (*SMALL, "rl.steps=60", "rl.log_every=1", "rl.validate_every=30")
UNFITTED = ("xe.batch_size=128", "xe.lr=1.5e-3", "model.dropout=0.2")


def released(commit, folder):
    """The environment in which `python -m capcritic` is that release."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    if archive.returncode:
        pytest.skip("the release's commit is not in this clone")
    package = folder / "site" / "capcritic"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(package, filter="data")
    for file in (package / "services" / "public").iterdir():
        file.rename(package / file.name)
    return os.environ | {"PYTHONPATH": str(package.parent)}


@pytest.mark.parametrize(
    ("commit", "version", "recipe", "settings"),
    [("feaa8f3", 1, QUICK, ()), ("2dbf4af", 2, None, DEFAULT_RECIPE), ("8e2dabc", 4, QUICK, ())],
)
def test_a_released_run_resumes_and_captions(scenes, tmp_path, capsys, commit, version, recipe, settings):
    run, unbroken = tmp_path / "run", tmp_path / "unbroken"
    command = [*CAPCRITIC, *train_arguments(scenes, run, *settings, recipe=recipe)]
    with start(command, env=released(commit, tmp_path), cwd=tmp_path) as process:
        wait_for_step(process, run, "rl", 5)
        process.terminate()
        process.communicate()
    assert (record(run)["format_version"], record(run)["results"]) == (version, None)

    train(scenes, run, *settings, recipe=recipe)
    assert "Resuming RL from step" in capsys.readouterr().err and "Drawn at random" in (run / "report.html").read_text()
    (tmp_path / "empty.toml").touch()  # Those releases' default recipe, which was not fitted to the data.
    unfitted = (
        "decoding.no_repeat=0",
        "decoding.never_last=[]",
        "decoding.unseen_cost=0",
        *([] if recipe else UNFITTED),
    )
    train(scenes, unbroken, *settings, *unfitted, recipe=recipe or tmp_path / "empty.toml")
    # Releases add their gradients in different orders, so the weights agree only up to rounding.
    rewards = [[each["reward"] for each in metrics(folder) if "reward" in each] for folder in (run, unbroken)]
    assert rewards[0] == rewards[1] and outcome(run)["predictions"] == outcome(unbroken)["predictions"]
    old, new = (capcritic.load_captioner(folder / "models" / "xe") for folder in (run, unbroken))
    assert old.caption(scenes.parent / "scene-0000.png") == new.caption(scenes.parent / "scene-0000.png")


def test_a_released_run_of_a_pretrained_model_is_whole(scenes, tmp_path, capsys):
    run, model = tmp_path / "run", save_captioner(tmp_path / "model", "vit-gpt2")
    settings = (f"--model={model}", "--reward=chrf", "xe.epochs=1", "decoding.max_length=8", "rl.steps=2")
    command = [*CAPCRITIC, *train_arguments(scenes, run, *settings, recipe=None)]
    subprocess.run(command, env=released("e033629", tmp_path), cwd=tmp_path, check=True)
    finished = record(run)
    assert finished["format_version"] == 3

    invoke("report", run, "--out", tmp_path / "again.html")
    row = json.loads((run / "predictions" / "val-rl.json").read_text())[0]
    assert "Drawn at random" in (tmp_path / "again.html").read_text()
    photo = scenes.parent / f"{row['image_id'].removesuffix('.png')}.png"
    assert capcritic.load_captioner(run / "models" / "rl").caption(photo) == row["caption"]

    # As if it had been killed after its last checkpoint. The command must still stand for the same recipe.
    unfinished = finished | {"results": None, "stages": {"xe": finished["stages"]["xe"]}}
    (run / "run.json").write_text(json.dumps(unfinished))
    train(scenes, run, *settings, recipe=None)
    assert "Resuming RL from step 2" in capsys.readouterr().err and record(run)["results"] == finished["results"]


def test_a_released_default_run_keeps_its_splits_and_its_choice_by_cider(scenes, tmp_path, capsys):
    rows = [json.loads(line) for line in scenes.read_text().splitlines()]
    copies = [row | {"image": f"{copy}-{row['image']}", "of": row["image"]} for row in rows[:20] for copy in "ab"]
    for row in copies:
        shutil.copy(scenes.parent / row["of"], tmp_path / row["image"])
    (data := tmp_path / "data.json").write_text(json.dumps(copies))
    run, settings = tmp_path / "run", (*SMALL, "rl.steps=2", "--reward=chrf")
    command = [*CAPCRITIC, *train_arguments(data, run, *settings, recipe=None)]
    subprocess.run(command, env=released("8e2dabc", tmp_path), cwd=tmp_path, check=True)
    finished = record(run)
    invoke("report", run)
    assert "Repeated pairs of words" in (run / "report.html").read_text()

    (run / "run.json").write_text(json.dumps(finished | {"results": None, "stages": {"xe": finished["stages"]["xe"]}}))
    train(data, run, *settings, recipe=None)
    assert "data.separate_copies off" in capsys.readouterr().err and record(run)["results"] == finished["results"]
