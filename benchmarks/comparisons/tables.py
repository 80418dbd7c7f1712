"""Markdown tables, and their places in a page."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.comparisons.scores import METRICS, Estimate, HeldOutScores
from benchmarks.comparisons.study import Model


@dataclass(frozen=True)
class Row:
    seeds: Sequence[Model]
    paper: float | None = None
    """Its CIDEr on COCO."""


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, cells))} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def results_and_claims(rows: Mapping[str, Row], claims: Sequence[tuple[str, str]], scores: HeldOutScores) -> str:
    """A claim is that its first row has a higher CIDEr than its second."""
    measured = {name: scores.of(row.seeds) for name, row in rows.items()}

    def result(name: str) -> list[object]:
        seeds = measured[name]["CIDEr"].by_seed
        each = ", ".join(f"{value:.1f}" for value in seeds) if len(seeds) > 1 else ""
        return [name, *(shown(measured[name][key]) for key in METRICS), each, rows[name].paper or ""]

    def claim(better: str, worse: str) -> list[object]:
        gap, high, low = measured[better]["CIDEr"] - measured[worse]["CIDEr"], rows[better].paper, rows[worse].paper
        return [f"{better} over {worse}", f"{high - low:+.1f}" if high and low else "", shown(gap, "+"), verdict(gap)]

    results = table(["test", *METRICS.values(), "CIDEr by seed", "the paper's CIDEr, on COCO"], map(result, rows))
    verdicts = table(["gain in CIDEr", "the paper's, on COCO", "here", ""], (claim(*pair) for pair in claims))
    return f"{results}\n\n{verdicts}"


def verdict(gap: Estimate) -> str:
    low, high = gap.interval
    return "**holds**" if low > 0 else "**does not hold**" if high < 0 else f"smaller than {high:.1f}"


def fill_in(page: Path, name: str, tables: str) -> None:
    """Replace what stands between `<!-- NAME -->` and `<!-- end -->`."""
    place = re.compile(rf"(?s)(<!-- {name} -->\n).*?(<!-- end -->)")
    text, count = place.subn(lambda found: f"{found[1]}\n{tables}\n\n{found[2]}", page.read_text())
    if count != 1:
        raise SystemExit(f"{page} needs one <!-- {name} -->, with an <!-- end --> after it.")
    page.write_text(text)


def shown(estimate: Estimate, sign: str = "") -> str:
    low, high = estimate.interval
    return f"{estimate.value:{sign}.1f} ({low:{sign}.1f}, {high:{sign}.1f})"
