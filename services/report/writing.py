"""`capcritic report`, and the report that training leaves."""

import os
from collections.abc import Sequence
from pathlib import Path

from capcritic.common.console import say
from capcritic.common.errors import SettingError, StorageError
from capcritic.common.files import write_json
from capcritic.services.recipes import Recipe, differences
from capcritic.services.report import charts
from capcritic.services.report.findings import FINDINGS, FINDS, REPEATS, RESAMPLES, find, read_findings
from capcritic.services.report.history import History
from capcritic.services.report.judge import Judge
from capcritic.services.report.other_rewards import OtherRewards
from capcritic.services.report.rendering import require_page_name, write_page
from capcritic.services.train.data import TrainingData
from capcritic.services.train.run_folder import REPORT, RunFolder

MOST_RUNS = 100


def write_report(paths: Sequence[Path], out: Path | None) -> Path:
    folders = [*dict.fromkeys(path.resolve() for path in paths)]
    if len(folders) > MOST_RUNS:
        raise SettingError(f"A report takes up to {MOST_RUNS} runs, not {len(folders):,}.")
    out = out or (paths[0] / REPORT if len(folders) == 1 else Path(REPORT))
    require_page_name(out, "--out")
    # Only as much of each path as tells the runs apart, since the page may be passed on.
    common = os.path.commonpath([folder.parent for folder in folders])
    runs = [History(folder, os.path.relpath(folder, common)) for folder in folders]
    changes = [[*differences(runs[0].recipe, run.recipe).values()] for run in runs]
    shown = {"runs": runs, "charts": [*charts.charts_of(runs)], "changes": changes, "resamples": RESAMPLES}
    write_page(out, "page.html", {"FINDS": FINDS, "REPEATS": REPEATS}, **shown)
    return out


def lacks_findings(run: RunFolder) -> bool:
    return not (run.path / FINDINGS).exists()


def lacks_a_judgment(run: RunFolder, recipe: Recipe) -> bool:
    return recipe.report.judge and not ((found := read_findings(run)) and FINDS in found.splits["val"].shares)


def ensure_report(run: RunFolder, data: TrainingData, judge: Judge | None, others: OtherRewards | None) -> None:
    """For a finished run, whose results are worth showing even if this fails. With `others`, it is judged anew."""
    try:
        if others:
            write_json(run.path / FINDINGS, find(run, data, judge, others).model_dump())
        elif (run.path / REPORT).exists():
            return
        write_report([run.path], None)
    except StorageError as error:
        say(f"Warning: there is no report. {error}")
