"""What a released capcritic stored opens with this one. The release's own code, from git, writes it."""

import io
import os
import subprocess
import sys
import tarfile

import pytest
from runs import ROOT, outcome, record, start, train, train_arguments, wait_for_step

import capcritic

FORMAT_1 = "feaa8f3"


def test_a_run_of_format_1_resumes_and_captions(scenes, finished_run, tmp_path):
    archive = subprocess.run(["git", "-C", ROOT, "archive", FORMAT_1], capture_output=True)
    if archive.returncode:
        pytest.skip("the release's commit is not in this clone")
    package = tmp_path / "site" / "capcritic"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(package, filter="data")
    for file in (package / "services" / "public").iterdir():
        file.rename(package / file.name)

    run = tmp_path / "run"
    command = [sys.executable, "-m", "capcritic", *train_arguments(scenes, run)]
    with start(command, env=os.environ | {"PYTHONPATH": str(package.parent)}) as process:
        wait_for_step(process, run, "rl", 5)
        process.terminate()
        process.communicate()
    assert (record(run)["format_version"], record(run)["results"]) == (1, None)
    photo = scenes.parent / "scene-0000.png"
    old, new = (capcritic.load_captioner(folder / "models" / "xe") for folder in (run, finished_run))
    assert old.caption(photo) == new.caption(photo)

    train(scenes, run)
    assert outcome(run) == outcome(finished_run)
