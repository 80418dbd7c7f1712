"""What a released capcritic stored opens with this one. The release's own code, from git, writes it."""

import io
import os
import subprocess
import sys
import tarfile

import pytest
from runs import QUICK, ROOT, metrics, outcome, record, start, train, train_arguments, wait_for_step

import capcritic

SMALL = ("encoder.model=scratch", "model.hidden_size=16", "model.min_word_count=1", "xe.epochs=4", "rl.batch_size=6")
DEFAULT_RECIPE = (*SMALL, "rl.steps=60", "rl.log_every=1", "rl.validate_every=30")


@pytest.mark.parametrize(
    ("commit", "version", "recipe", "settings"), [("feaa8f3", 1, QUICK, ()), ("2dbf4af", 2, None, DEFAULT_RECIPE)]
)
def test_a_released_run_resumes_and_captions(scenes, tmp_path, capsys, commit, version, recipe, settings):
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    if archive.returncode:
        pytest.skip("the release's commit is not in this clone")
    package = tmp_path / "site" / "capcritic"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(package, filter="data")
    for file in (package / "services" / "public").iterdir():
        file.rename(package / file.name)

    run, unbroken = tmp_path / "run", tmp_path / "unbroken"
    command = [sys.executable, "-m", "capcritic", *train_arguments(scenes, run, *settings, recipe=recipe)]
    with start(command, env=os.environ | {"PYTHONPATH": str(package.parent)}) as process:
        wait_for_step(process, run, "rl", 5)
        process.terminate()
        process.communicate()
    assert (record(run)["format_version"], record(run)["results"]) == (version, None)

    train(scenes, run, *settings, recipe=recipe)
    assert "Resuming RL from step" in capsys.readouterr().err and "Drawn at random" in (run / "report.html").read_text()
    (tmp_path / "empty.toml").touch()  # Those releases' default recipe.
    train(scenes, unbroken, *settings, recipe=recipe or tmp_path / "empty.toml")
    # Releases add their gradients in different orders, so the weights agree only up to rounding.
    rewards = [[each["reward"] for each in metrics(folder) if "reward" in each] for folder in (run, unbroken)]
    assert rewards[0] == rewards[1] and outcome(run)["predictions"] == outcome(unbroken)["predictions"]
    old, new = (capcritic.load_captioner(folder / "models" / "xe") for folder in (run, unbroken))
    assert old.caption(scenes.parent / "scene-0000.png") == new.caption(scenes.parent / "scene-0000.png")
