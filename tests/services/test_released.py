"""What a released capcritic stored opens with this one. It comes from an archive, or from the release's code in git."""

import json
import shutil
import subprocess
import tarfile
from pathlib import Path

import httpx
import pytest
from captions import REFERENCES
from runs import (
    CAPCRITIC,
    QUICK,
    ROOT,
    invoke,
    metrics,
    outcome,
    record,
    released,
    start,
    train,
    train_arguments,
    wait_for_step,
)
from servers import Service
from tiny_pretrained import save_captioner
from tiny_text import served

import capcritic
from capcritic.client import RewardClient
from capcritic.common.tokenizer import spaced_tokens
from capcritic.embedder.images.feature_cache import FeatureCache

SMALL = ("encoder.model=scratch", "model.hidden_size=16", "model.min_word_count=1", "xe.epochs=4", "rl.batch_size=6")
DEFAULT_RECIPE = (*SMALL, "rl.steps=60", "rl.log_every=1", "rl.validate_every=30")
UNFITTED = ("model.kind=guided", "xe.batch_size=128", "xe.lr=1.5e-3", "model.dropout=0.2", "rl.lr=3e-4")


def without_later_measures(scores):
    """No release so far has logged these."""
    later = ("cut_off", "val_cut_off", "too_long")
    return {
        name: without_later_measures(value) if isinstance(value, dict) else value
        for name, value in scores.items()
        if name not in later
    }


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Enters a folder of what 8e2dabc stored, which tests/released/make.py wrote. Gives the commands that it ran."""
    with tarfile.open(ROOT / "tests" / "released" / "8e2dabc.tar.xz") as files:
        files.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads((tmp_path / "commands.json").read_text())


def test_an_archived_run_goes_on_from_its_cache_to_the_same_numbers(stored, tmp_path, monkeypatch, capsys):
    ours, theirs = tmp_path / "unfinished", tmp_path / "finished"
    assert (record(ours)["format_version"], record(ours)["results"]) == (4, None)
    with monkeypatch.context() as patch:
        patch.delattr(FeatureCache, "put")  # So no features can be extracted again.
        invoke(*stored["train"], "--out", ours)
    assert "Resuming RL from step" in capsys.readouterr().err
    for new, old in zip(outcome(ours)["metrics"], outcome(theirs)["metrics"], strict=True):
        assert without_later_measures(new) == pytest.approx(old, abs=1e-3)
    assert outcome(ours)["predictions"] == outcome(theirs)["predictions"]

    rows = json.loads((theirs / "predictions" / "test-rl.json").read_text())
    photos = [f"scenes/{row['image_id']}" for row in rows]
    assert capcritic.load_captioner(theirs / "models" / "rl").caption(photos) == [row["caption"] for row in rows]
    invoke("report", ours, theirs)


def test_archived_sets_and_vectors_give_the_same_numbers(stored, tmp_path):
    server = served("bert", layers=1, shared=tmp_path / "store", cache_mib=1)
    server.embed(["a dog"], [spaced_tokens(text) for text in REFERENCES["0"]])
    assert server.passes == [1], "the references' vectors were found"
    with Service(tmp_path / "store", *stored["serve"]) as service, RewardClient(service.url) as client:
        assert len(client.list_sets()) == len(stored["scores"]) == 3
        for request, old in stored["scores"]:
            new = httpx.post(f"{service.url}/v1/score", json=request | {"encoder": old["encoder"]}, timeout=99).json()
            for ours, theirs in zip(new["items"], old["items"], strict=True):
                assert ours["advantages"] == pytest.approx(theirs["advantages"], abs=1e-4)
                assert ours["components"] == {
                    name: pytest.approx(values, abs=1e-5 if name == "hinge" else 1e-12)
                    for name, values in theirs["components"].items()
                }
        hinge = {"margin": 0.5, "bank": 9, "unpaired": "mean"}
        again = client.create_set(dict(list(REFERENCES.items())[:20]), hinge=hinge)
        assert again.reference_set == stored["scores"][0][1]["reference_set"]


@pytest.mark.system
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
        "rl.credit=caption",
        "rl.temperature=1",
        *([] if recipe else UNFITTED),
    )
    train(scenes, unbroken, *settings, *unfitted, recipe=recipe or tmp_path / "empty.toml")
    # Releases add their gradients in different orders, so the weights agree only up to rounding.
    rewards = [[each["reward"] for each in metrics(folder) if "reward" in each] for folder in (run, unbroken)]
    assert rewards[0] == rewards[1] and outcome(run)["predictions"] == outcome(unbroken)["predictions"]
    old, new = (capcritic.load_captioner(folder / "models" / "xe") for folder in (run, unbroken))
    assert old.caption(scenes.parent / "scene-0000.png") == new.caption(scenes.parent / "scene-0000.png")


@pytest.mark.system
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
    assert "Resuming RL from step 2" in capsys.readouterr().err
    assert without_later_measures(record(run)["results"]) == finished["results"]


@pytest.mark.system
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
    assert "data.separate_copies off" in capsys.readouterr().err
    assert without_later_measures(record(run)["results"]) == finished["results"]


@pytest.mark.system
def test_a_released_run_goes_on_with_the_reading_that_it_began_on(scenes, tmp_path, capsys):
    """Its captions are the lines of each .txt with their labels, which a new run would read as one caption."""
    data, run = tmp_path / "data", tmp_path / "run"
    data.mkdir()
    for row in map(json.loads, scenes.read_text().splitlines()):
        photo = Path(shutil.copy(scenes.parent / row["image"], data))
        photo.with_suffix(".txt").write_text(f"Caption: {row['captions'][0]}.\n\nIts edges are sharp.")
        photo.with_suffix(".json").write_text(json.dumps({"caption": row["captions"][1]}))
    command = [*CAPCRITIC, *train_arguments(data, run, "xe.epochs=1", "rl.steps=2")]
    subprocess.run(command, env=released("4f47a85", tmp_path), cwd=tmp_path, check=True)
    finished = record(run)
    (run / "run.json").write_text(json.dumps(finished | {"results": None, "stages": {"xe": finished["stages"]["xe"]}}))

    train(data, run, "xe.epochs=1", "rl.steps=2")
    printed = capsys.readouterr().err
    assert "2 references each" in printed and "Resuming RL from step 2" in printed
    assert without_later_measures(record(run)["results"]) == finished["results"]

    train(data, tmp_path / "new", "xe.epochs=1", "rl.steps=2", "--reference-column=txt")
    assert "1 reference each" in capsys.readouterr().err
    train(data, tmp_path / "new", "xe.epochs=1", "rl.steps=2", "--reference-column=txt")
    assert "is finished, and is left as it is" in capsys.readouterr().err


@pytest.mark.system
def test_a_released_run_on_long_references_keeps_cider_beside_its_added_reward(scenes, tmp_path, capsys):
    rows = [json.loads(line) for line in scenes.read_text().splitlines()]
    long = [
        {"image": str(scenes.parent / row["image"]), "caption": f"{row['captions'][0]} on the wall and " * 6}
        for row in rows
    ]
    data, run = tmp_path / "data.json", tmp_path / "run"
    data.write_text(json.dumps(long))
    settings = (*SMALL, "rl.steps=2", "--reward=chrf")
    command = [*CAPCRITIC, *train_arguments(data, run, *settings, recipe=None)]
    subprocess.run(command, env=released("4f47a85", tmp_path), cwd=tmp_path, check=True)
    finished = record(run)
    (run / "run.json").write_text(json.dumps(finished | {"results": None, "stages": {"xe": finished["stages"]["xe"]}}))

    train(data, run, *settings, recipe=None)
    assert "Resuming RL from step 2" in capsys.readouterr().err
    assert record(run)["recipe"]["rl"]["rewards"] == {"cider": 1, "chrf": 1}
