"""`capcritic report`, and the report that training leaves."""

import os
from collections.abc import Sequence
from pathlib import Path

import jinja2

from capcritic.common.console import say
from capcritic.common.errors import SettingError, StorageError
from capcritic.common.files import require_replaceable, write_atomically, write_json
from capcritic.services.recipes import Recipe, differences
from capcritic.services.report import charts
from capcritic.services.report.findings import FINDINGS, FINDS, REPEATS, RESAMPLES, find, read_findings
from capcritic.services.report.history import History
from capcritic.services.report.judge import Judge
from capcritic.services.report.other_rewards import OtherRewards
from capcritic.services.train.data import TrainingData
from capcritic.services.train.run_folder import REPORT, RunFolder

MOST_RUNS = 100


def write_report(paths: Sequence[Path], out: Path | None) -> Path:
    folders = [*dict.fromkeys(path.resolve() for path in paths)]
    if len(folders) > MOST_RUNS:
        raise SettingError(f"A report takes up to {MOST_RUNS} runs, not {len(folders):,}.")
    out = out or (paths[0] / REPORT if len(folders) == 1 else Path(REPORT))
    if out.suffix.lower() not in (".html", ".htm"):
        raise SettingError(f"--out takes a file name that ends in .html, not {out}.")
    require_replaceable(out, rb'<p class="quiet">capcritic report</p>')
    # Only as much of each path as tells the runs apart, since the page may be passed on.
    common = os.path.commonpath([folder.parent for folder in folders])
    runs = [History(folder, os.path.relpath(folder, common)) for folder in folders]
    write_atomically(out, _page(runs).encode(errors="backslashreplace"))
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


def _page(runs: Sequence[History]) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    templates.filters["duration"] = _duration
    templates.globals |= {"FINDS": FINDS, "REPEATS": REPEATS}
    return templates.get_template("page.html").render(
        runs=runs,
        charts=[*charts.charts_of(runs)],
        layout=charts,
        changes=[[*differences(runs[0].recipe, run.recipe).values()] for run in runs],
        resamples=RESAMPLES,
    )


def _duration(seconds: float) -> str:
    unit, size = ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 120 else ("s", 1)
    return f"{seconds / size:.1f} {unit}"
