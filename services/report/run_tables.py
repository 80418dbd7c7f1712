"""The tables of scores at the top of a run's report: one for each split, with a column for each model."""

from collections.abc import Callable
from dataclasses import dataclass

from capcritic.services.report.findings import REPETITION_TITLE, RETRIEVAL_TITLE, Estimate, MetricResults, SplitFindings
from capcritic.services.report.history import RunHistory
from capcritic.services.report.scale import format_difference, format_score


@dataclass(frozen=True)
class TableCell:
    """A model's score, or a gain between two models, as text."""

    value: str
    interval: str = ""
    verdict: str = ""
    """What a gain amounts to, such as "better" or "within noise". It is empty for a score."""
    css_class: str = ""


@dataclass(frozen=True)
class TableRow:
    """The scores and gains of one metric."""

    title: str
    notes: list[str]
    """Remarks in small print after the title, such as "trained on"."""
    cells: list[TableCell]


@dataclass(frozen=True)
class SplitTable:
    """The scores of a run's models on one split."""

    split: str
    image_count: int
    models: list[str]
    gain_headings: list[str]
    rows: list[TableRow]
    flaws: list[str]
    """What is wrong with the last model's captions, whatever their scores."""
    fell_while_trained_rose: list[str]
    """The measures that RL did not train on and made worse, if it raised a reward that it did train on."""


def build_split_tables(run: RunHistory) -> list[SplitTable]:
    """Returns a table for each split that the run was scored on, or no tables if the run has no findings yet."""
    if not (run.findings and run.record.results):
        return []

    tables = []
    for split, findings in run.findings.splits.items():
        rows = [_row_of_means(run, split, reward) for reward in run.rewards_without_findings(split)]
        for title, scores in [*findings.metrics.items(), *findings.shares.items()]:
            rows.append(_row_with_intervals(run, findings, title, scores))

        table = SplitTable(
            split=split,
            image_count=findings.images,
            models=list(run.record.results),
            gain_headings=_gain_headings(len(run.record.results), findings),
            rows=rows,
            flaws=findings.flaws,
            fell_while_trained_rose=_find_signs_of_reward_hacking(run, findings),
        )
        tables.append(table)
    return tables


def _find_signs_of_reward_hacking(run: RunHistory, findings: SplitFindings) -> list[str]:
    gains = {title: results.gain for title, results in (findings.metrics | findings.shares).items() if results.gain}
    gains.pop(REPETITION_TITLE, None)  # Lower is better there, and a rise is reported as a flaw.
    if not any(gain.low > 0 for title, gain in gains.items() if run.trained_on(title)):
        return []
    return [title for title, gain in gains.items() if gain.high < 0 and not run.trained_on(title)]


def _gain_headings(model_count: int, findings: SplitFindings) -> list[str]:
    if model_count > 2:
        return ["RL over XE", "RL over Start"]
    if model_count == 2 and (findings.metrics or findings.shares):
        return ["Gain"]
    return []


def _row_of_means(run: RunHistory, split: str, reward: str) -> TableRow:
    """Returns a row without intervals. Earlier releases stored only the means of some trained rewards."""
    assert run.record.results
    cells = []
    for scores_by_split in run.record.results.values():
        mean = scores_by_split[split].get(reward)
        cells.append(TableCell("" if mean is None else format_score(mean)))
    return TableRow(reward, ["trained on"], cells)


def _row_with_intervals(run: RunHistory, findings: SplitFindings, title: str, scores: MetricResults) -> TableRow:
    notes = []
    if title == RETRIEVAL_TITLE:
        notes.append(f"among {findings.among}")
    if run.trained_on(title):
        notes.append("trained on")
    elif run.shares_a_model_with(title):
        notes.append("not independent")

    format_value: Callable[[float], str] = format_score
    format_gain: Callable[[float], str] = format_difference
    if title in findings.shares:
        format_value = "{:.1%}".format
        format_gain = "{:+.1%}".format

    cells = []
    for estimate in scores.by_model.values():
        cells.append(TableCell(format_value(estimate.value), _format_interval(estimate, format_value)))
    for gain in (scores.gain, scores.overall):
        if gain:
            verdict, css_class = _judge_gain(gain, title, findings)
            cells.append(TableCell(format_gain(gain.value), _format_interval(gain, format_gain), verdict, css_class))
    return TableRow(title, notes, cells)


def _format_interval(estimate: Estimate, format_value: Callable[[float], str]) -> str:
    return f"{format_value(estimate.low)} to {format_value(estimate.high)}"


def _judge_gain(gain: Estimate, title: str, findings: SplitFindings) -> tuple[str, str]:
    """Returns the verdict on a gain, and the CSS class that colours it."""
    rose = gain.low > 0
    fell = gain.high < 0
    if not (rose or fell):
        return "within noise", ""

    if title == REPETITION_TITLE:
        # Lower is better here, and the only flaw that spoils a fall in repetition is being cut off.
        if rose:
            return "worse", "worse"
        if findings.is_cut_off:
            return "lower, but flawed", "flawed"
        return "better", "better"

    if fell:
        return "worse", "worse"
    if findings.flaws:
        return "higher, but flawed", "flawed"
    return "better", "better"
