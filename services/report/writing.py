"""Writes the report of one or more runs, for `capcritic report` and at the end of training."""

import os
from collections.abc import Sequence
from pathlib import Path

from capcritic.common.console import say
from capcritic.common.errors import DataError, SettingError, StorageError
from capcritic.common.files import write_json
from capcritic.reward_server.evaluation.bootstrap import Comparison
from capcritic.services.recipes import Recipe, recipe_differences
from capcritic.services.report.charts import build_charts
from capcritic.services.report.findings import (
    FINDINGS_FILE,
    RESAMPLES,
    RETRIEVAL_TITLE,
    compute_findings,
    read_findings,
)
from capcritic.services.report.history import RunHistory
from capcritic.services.report.judge import RetrievalJudge
from capcritic.services.report.other_rewards import OtherRewards
from capcritic.services.report.rendering import check_page_path, write_page
from capcritic.services.report.run_comparison import compare_runs
from capcritic.services.report.run_tables import build_split_tables
from capcritic.services.train.data import TrainingData
from capcritic.services.train.run_folder import REPORT_FILE, RunFolder

MAX_RUNS = 100


def write_report(paths: Sequence[Path], out: Path | None) -> Path:
    """Writes one page about the runs at `paths`, and returns the page's path.

    Without `out`, the page of a single run goes in that run's folder, and the page of several runs goes in the current
    folder.
    """
    folders = list(dict.fromkeys(path.resolve() for path in paths))
    if len(folders) > MAX_RUNS:
        raise SettingError(f"A report takes up to {MAX_RUNS} runs, not {len(folders):,}.")

    if out is None:
        out = paths[0] / REPORT_FILE if len(folders) == 1 else Path(REPORT_FILE)
    check_page_path(out, "--out")

    # Reports get shared, so a run's name has only as much of its path as tells the runs apart.
    common_parent = os.path.commonpath([folder.parent for folder in folders])
    runs = [RunHistory(folder, name=os.path.relpath(folder, common_parent)) for folder in folders]

    write_page(
        out,
        "page.html",
        runs=runs,
        tables_by_run=[build_split_tables(run) for run in runs],
        changes_by_run=[list(recipe_differences(runs[0].recipe, run.recipe).values()) for run in runs],
        comparisons_with_first=[(run, _compare_or_explain(runs[0], run)) for run in runs[1:]],
        charts=build_charts(runs),
        resamples=RESAMPLES,
    )
    return out


def _compare_or_explain(first: RunHistory, other: RunHistory) -> dict[str, Comparison] | str:
    """Returns the test of two runs for each split, or a sentence that says why there is none."""
    try:
        return compare_runs(first, other, RESAMPLES, seed=0)
    except DataError as error:
        return str(error)
    except StorageError:  # Its message has a path, which a page that gets shared must not show.
        return "The predictions of one of these runs are missing or damaged."


def lacks_findings(run: RunFolder) -> bool:
    """Returns whether the run has no findings.json yet."""
    return not (run.path / FINDINGS_FILE).exists()


def needs_judging(run: RunFolder, recipe: Recipe) -> bool:
    """Returns whether the recipe asks for the retrieval judge, and the run's findings do not have its result."""
    if not recipe.report.judge:
        return False
    findings = read_findings(run)
    return findings is None or RETRIEVAL_TITLE not in findings.splits["val"].shares


def ensure_report(
    run: RunFolder, data: TrainingData, judge: RetrievalJudge | None, other_rewards: OtherRewards | None
) -> None:
    """Writes a finished run's report if it is missing. If `other_rewards` is given, computes the findings again first.

    A storage error is only a warning here, because the run's results are worth showing without a report.
    """
    try:
        if other_rewards:
            findings = compute_findings(run, data, judge, other_rewards)
            write_json(run.path / FINDINGS_FILE, findings.model_dump())
        elif (run.path / REPORT_FILE).exists():
            return
        write_report([run.path], out=None)
    except StorageError as error:
        say(f"Warning: there is no report. {error}")
