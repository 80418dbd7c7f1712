"""The work of `capcritic compare` on two run folders."""

import json
from dataclasses import asdict
from pathlib import Path

from capcritic.common.console import print_result
from capcritic.common.errors import SettingError
from capcritic.services.options import EvaluateOptions
from capcritic.services.report.findings import RESAMPLES
from capcritic.services.report.history import RunHistory
from capcritic.services.report.run_comparison import compare_runs
from capcritic.services.report.tables import format_two_systems

_SPLIT_TITLES = {"val": "Validation", "test": "Test"}


def compare_run_folders(options: EvaluateOptions, folders: list[Path], resamples: int | None, seed: int) -> None:
    """Prints a paired test of two runs for each split in which they share photos."""
    has_other_options = bool(options.model_dump(exclude_defaults=True).keys() - {"as_json"})
    if len(folders) != 2 or has_other_options:
        raise SettingError(
            "With run folders, compare takes two of them, and only --json, --resamples and --seed. For more runs, use "
            "capcritic report. For other metrics, compare the files in the runs' predictions folders."
        )

    runs = [RunHistory(folder, name=str(folder)) for folder in folders]
    comparisons = compare_runs(runs[0], runs[1], resamples or RESAMPLES, seed)
    if options.as_json:
        print_result(json.dumps({split: asdict(comparison) for split, comparison in comparisons.items()}, indent=1))
        return

    titles = [f"{run.name}, its {run.best_model.upper()} model" for run in runs]
    tables = []
    for split, comparison in comparisons.items():
        table = format_two_systems(comparison, titles, names="AB", fault_keys=())
        tables.append(f"{_SPLIT_TITLES[split]} photos\n{table}")
    print_result("\n\n".join(tables))
