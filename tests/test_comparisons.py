"""The statistics behind the tables of docs/results.md, and the command that writes them."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from runs import ROOT, contents
from tiny import save_detector

from benchmarks.comparisons.scores import Estimate, with_resamples
from benchmarks.comparisons.tables import fill_in, verdict
from benchmarks.sc_rank import mean_of

IMAGES = np.random.default_rng(0).normal(60, 50, 1000)


def system(*gains_by_seed):
    columns = [with_resamples(mean_of(IMAGES + gain)) for gain in gains_by_seed]
    return Estimate.over_seeds(columns, np.random.default_rng(0))


def test_an_interval_is_that_of_a_mean():
    error = 1.96 * IMAGES.std() / 1000**0.5
    assert system(0).value == pytest.approx(IMAGES.mean())
    assert system(0).interval == pytest.approx([IMAGES.mean() - error, IMAGES.mean() + error], abs=0.1 * error)


@pytest.mark.parametrize(
    ("gains", "expected"),
    [((0.1, 0.2, 0.1), "**holds**"), ((-0.1,), "**does not hold**"), ((3, -1, 1), "smaller than 3.0")],
)
def test_a_claim_is_paired_over_images_and_must_outlast_the_seeds(gains, expected):
    assert verdict(system(*gains) - system(0)) == expected


def test_only_its_own_part_of_a_page_is_replaced(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("<!-- a -->\nold\n<!-- end -->\ntext\n<!-- b -->\nkept\n<!-- end -->\n")
    fill_in(page, "a", r"new \1")
    assert page.read_text() == "<!-- a -->\n\nnew \\1\n\n<!-- end -->\ntext\n<!-- b -->\nkept\n<!-- end -->\n"


@pytest.mark.slow
def test_the_command_fills_the_page_and_repeats_no_run(scenes, text_encoder, tmp_path):
    page = shutil.copy(ROOT / "docs" / "results.md", tmp_path)
    settings = f"encoder.model=scratch objects.model={save_detector(tmp_path / 'detr')} objects.image_size=32"
    settings += f" hinge.encoder={text_encoder} model.hidden_size=16 xe.epochs=4 xe.batch_size=32 rl.steps=2"
    command = [sys.executable, "-m", "benchmarks.comparisons", scenes, tmp_path / "runs", f"--page={page}"]
    command += [f"--set={each}" for each in settings.split()]
    states = []
    for _ in range(2):
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        states.append((contents(tmp_path, "*.md"), contents(tmp_path, "metrics.jsonl")))
    assert states[0] == states[1] and "==" not in done.stderr
    assert all(line in states[0][0]["results.md"].decode() for line in done.stdout.splitlines())
    assert done.stdout.count(" over ") == 16
