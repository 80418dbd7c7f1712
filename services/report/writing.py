"""Writes the report of one or more runs, for `capcritic report` and at the end of training."""

import os
from collections.abc import Sequence
from pathlib import Path

from capcritic.common.console import say
from capcritic.common.errors import SettingError, StorageError
from capcritic.common.files import write_json
from capcritic.services.recipes import Recipe, differences
from capcritic.services.report.charts import build_charts
from capcritic.services.report.findings import FINDINGS, FINDS, RESAMPLES, find, read_findings
from capcritic.services.report.history import History
from capcritic.services.report.judge import Judge
from capcritic.services.report.other_rewards import OtherRewards
from capcritic.services.report.rendering import check_page_path, write_page
from capcritic.services.report.run_tables import build_split_tables
from capcritic.services.train.data import TrainingData
from capcritic.services.train.run_folder import REPORT, RunFolder

MAX_RUNS = 100


def write_report(paths: Sequence[Path], out: Path | None) -> Path:
    """Writes one page about the runs at `paths`, and returns the page's path.

    Without `out`, the page of a single run goes in that run's folder, and that of several in the current folder.
    """
    folders = list(dict.fromkeys(path.resolve() for path in paths))
    if len(folders) > MAX_RUNS:
        raise SettingError(f"A report takes up to {MAX_RUNS} runs, not {len(folders):,}.")

    if out is None:
        out = paths[0] / REPORT if len(folders) == 1 else Path(REPORT)
    check_page_path(out, "--out")

    # Reports get shared, so a run's name has only as much of its path as tells the runs apart.
    common_parent = os.path.commonpath([folder.parent for folder in folders])
    runs = [History(folder, name=os.path.relpath(folder, common_parent)) for folder in folders]

    write_page(
        out,
        "page.html",
        runs=runs,
        tables_by_run=[build_split_tables(run) for run in runs],
        changes_by_run=[list(differences(runs[0].recipe, run.recipe).values()) for run in runs],
        charts=build_charts(runs),
        resamples=RESAMPLES,
    )
    return out


def lacks_findings(run: RunFolder) -> bool:
    """Returns whether the run has no findings.json yet."""
    return not (run.path / FINDINGS).exists()


def lacks_a_judgment(run: RunFolder, recipe: Recipe) -> bool:
    """Returns whether the recipe asks for the retrieval judge, and the run's findings do not have its result."""
    if not recipe.report.judge:
        return False
    findings = read_findings(run)
    return findings is None or FINDS not in findings.splits["val"].shares


def ensure_report(run: RunFolder, data: TrainingData, judge: Judge | None, others: OtherRewards | None) -> None:
    """Writes a finished run's report if it is missing. If `others` is given, computes the findings again first.

    A storage error is only a warning here, because the run's results are worth showing without a report.
    """
    try:
        if others:
            findings = find(run, data, judge, others)
            write_json(run.path / FINDINGS, findings.model_dump())
        elif (run.path / REPORT).exists():
            return
        write_report([run.path], out=None)
    except StorageError as error:
        say(f"Warning: there is no report. {error}")
