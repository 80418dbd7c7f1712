"""Tests the statistics behind the tables of docs/results.md, and the command that writes those tables."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from runs import ROOT, contents
from tiny import save_detector

from benchmarks.comparisons.scores import Estimate, score_with_resamples
from benchmarks.comparisons.tables import replace_tables, verdict
from capcritic.reward_server.evaluation.metrics import mean_measurement

IMAGE_SCORES = np.random.default_rng(0).normal(60, 50, 1000)


def estimate_with_gains(*gains_by_seed):
    """Returns the estimate of a system in which each seed adds its gain to the score of every image."""
    scores_by_seed = [score_with_resamples(mean_measurement(IMAGE_SCORES + gain)) for gain in gains_by_seed]
    return Estimate.over_seeds(scores_by_seed, np.random.default_rng(0))


def test_the_bootstrap_interval_matches_the_normal_interval_of_a_mean():
    mean = IMAGE_SCORES.mean()
    margin = 1.96 * IMAGE_SCORES.std() / 1000**0.5

    estimate = estimate_with_gains(0)

    assert estimate.value == pytest.approx(mean)
    assert estimate.interval == pytest.approx([mean - margin, mean + margin], abs=0.1 * margin)


@pytest.mark.parametrize(
    ("gains", "expected"),
    [((0.1, 0.2, 0.1), "**holds**"), ((-0.1,), "**does not hold**"), ((3, -1, 1), "smaller than 3.0")],
)
def test_a_verdict_is_paired_over_images_and_allows_for_the_spread_of_seeds(gains, expected):
    gain = estimate_with_gains(*gains) - estimate_with_gains(0)
    assert verdict(gain) == expected


def test_only_the_named_part_of_a_page_is_replaced(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("<!-- a -->\nold\n<!-- end -->\ntext\n<!-- b -->\nkept\n<!-- end -->\n")

    replace_tables(page, "a", r"new \1")

    assert page.read_text() == "<!-- a -->\n\nnew \\1\n\n<!-- end -->\ntext\n<!-- b -->\nkept\n<!-- end -->\n"


def run_successfully(command):
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process


@pytest.mark.slow
def test_the_command_fills_the_page_and_repeats_no_run(scenes, text_encoder, tmp_path):
    page = shutil.copy(ROOT / "docs" / "results.md", tmp_path)
    settings = [
        "encoder.model=scratch",
        f"objects.model={save_detector(tmp_path / 'detr')}",
        "objects.image_size=32",
        f"hinge.encoder={text_encoder}",
        "model.hidden_size=16",
        "xe.epochs=4",
        "xe.batch_size=32",
        "rl.steps=2",
    ]
    command = [sys.executable, "-m", "benchmarks.comparisons", scenes, tmp_path / "runs", f"--page={page}"]
    command += [f"--set={setting}" for setting in settings]

    run_successfully(command)
    first_pages = contents(tmp_path, "*.md")
    first_logs = contents(tmp_path, "metrics.jsonl")
    second_run = run_successfully(command)

    assert contents(tmp_path, "*.md") == first_pages
    assert contents(tmp_path, "metrics.jsonl") == first_logs
    # The command announces every run that it trains with "==".
    assert "==" not in second_run.stderr

    page_text = first_pages["results.md"].decode()
    assert all(line in page_text for line in second_run.stdout.splitlines())
    # Every claim reads "A over B".
    assert second_run.stdout.count(" over ") == 16
