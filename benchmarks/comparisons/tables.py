"""Formats scores as Markdown tables, and writes those tables into a page."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.comparisons.scores import METRICS, Estimate, HeldOutScorer
from benchmarks.comparisons.study import TrainedModel

_SCORES_HEADER = ["test scores, times 100", *METRICS.values(), "CIDEr by seed", "the paper's CIDEr, on COCO"]
_CLAIMS_HEADER = ["gain in CIDEr, times 100", "in the paper, on COCO", "measured here", "verdict"]


@dataclass(frozen=True)
class Row:
    """One method in a table of scores."""

    models: Sequence[TrainedModel]
    """The method's trained models, one for each seed."""
    paper_cider: float | None = None
    """The CIDEr that the paper reports for the method on COCO, times 100."""


def markdown_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """Returns a Markdown table, without a final newline."""
    lines = [_markdown_row(header), "|---" * len(header) + "|"]
    lines += [_markdown_row(cells) for cells in rows]
    return "\n".join(lines)


def _markdown_row(cells: Sequence[object]) -> str:
    return "| " + " | ".join(str(cell) for cell in cells) + " |"


def score_and_claim_tables(rows: Mapping[str, Row], claims: Sequence[tuple[str, str]], scorer: HeldOutScorer) -> str:
    """Returns a table of every row's test scores, followed by a table with a verdict on each claim.

    A claim is a pair of row names. It says that the first row has a higher CIDEr than the second.
    """
    estimates = {name: scorer.score(row.models) for name, row in rows.items()}
    score_rows = [_score_cells(name, row, estimates[name]) for name, row in rows.items()]

    claim_rows = []
    for better, worse in claims:
        gain = estimates[better]["CIDEr"] - estimates[worse]["CIDEr"]
        paper_gain = _format_paper_gain(rows[better], rows[worse])
        claim_rows.append([f"{better} over {worse}", paper_gain, format_estimate(gain, signed=True), verdict(gain)])

    return markdown_table(_SCORES_HEADER, score_rows) + "\n\n" + markdown_table(_CLAIMS_HEADER, claim_rows)


def _score_cells(name: str, row: Row, estimates: Mapping[str, Estimate]) -> list[object]:
    metric_cells = [format_estimate(estimates[metric]) for metric in METRICS]
    seeds_cell = format_seed_scores(estimates["CIDEr"]) if len(row.models) > 1 else ""
    return [name, *metric_cells, seeds_cell, row.paper_cider or ""]


def _format_paper_gain(better: Row, worse: Row) -> str:
    if better.paper_cider is None or worse.paper_cider is None:
        return ""
    return f"{better.paper_cider - worse.paper_cider:+.1f}"


def verdict(gain: Estimate) -> str:
    """Returns whether a claimed gain holds. If its interval includes 0, the verdict gives the interval's upper end."""
    low, high = gain.interval
    if low > 0:
        return "**holds**"
    if high < 0:
        return "**does not hold**"
    return f"smaller than {high:.1f}"


def format_estimate(estimate: Estimate, *, signed: bool = False) -> str:
    """Returns the value and its interval, as in "55.8 (52.3, 59.2)". If `signed`, positive numbers get a plus sign."""
    low, high = estimate.interval
    number_format = "+.1f" if signed else ".1f"
    return f"{estimate.value:{number_format}} ({low:{number_format}}, {high:{number_format}})"


def format_seed_scores(estimate: Estimate) -> str:
    """Returns the score of each seed, as in "56.5, 55.0, 55.8"."""
    return ", ".join(f"{score:.1f}" for score in estimate.by_seed)


def replace_tables(page: Path, name: str, tables: str) -> None:
    """Replaces the text between the comments `<!-- NAME -->` and `<!-- end -->` in a page."""
    section = re.compile(rf"(?s)(<!-- {name} -->\n).*?(<!-- end -->)")
    # The replacement is a function, so that a backslash in the tables is not read as an escape.
    text, count = section.subn(lambda match: f"{match[1]}\n{tables}\n\n{match[2]}", page.read_text())
    if count != 1:
        raise SystemExit(f"{page} needs one <!-- {name} -->, with an <!-- end --> after it.")
    page.write_text(text)
