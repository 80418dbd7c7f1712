"""Formats the scores of systems as a table: for the terminal, or in Markdown, LaTeX, CSV or JSON.

Tables for people show scores times 100, and say so. CSV and JSON are for programs, and keep pycocoevalcap's scale.
Each format escapes the names of systems, so that they are never read as markup.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict

from capcritic.reward_server.evaluation.bootstrap import CONFIDENCE, Comparison
from capcritic.reward_server.evaluation.evaluator import Evaluator
from capcritic.reward_server.evaluation.standings import Standings
from capcritic.services.report.scale import SCALE_NOTE, format_difference, format_score
from capcritic.services.report.spreadsheet import format_delimited

DAGGER = "†"
LATEX_DAGGER = r"$^\dagger$"
# The table of two systems has one more decimal than other tables, because the two systems' differences are often small.
DIFFERENCE_DECIMALS = 2

# The characters that Markdown reads as markup, and those by which it would turn a name into a link.
MARKDOWN_SPECIALS = re.compile(r"[\\`*_\[\]<>|&~$@]|:(?=/)|(?<=www)\.")
LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "#": r"\#",
    "$": r"\$",
    "%": r"\%",
    "&": r"\&",
    "_": r"\_",
    "{": r"\{",
    "}": r"\}",
    # At the start of a row, these would be read as options of the line break before it.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}


def metric_heading(key: str) -> str:
    """Returns a metric's name as papers write it, such as "BLEU-4" for "Bleu_4"."""
    return re.sub(r"^(Bleu|ROUGE)_", lambda match: f"{match[1].upper()}-", key)


def metric_column_width(keys: Iterable[str]) -> int:
    """Returns the width of the column of metric names in the terminal, with a space after the longest."""
    longest = max(len(key) for key in keys)
    return max(longest, 7) + 1


def table_legend(standings: Standings, dagger: str = DAGGER) -> str:
    """Returns the sentences under a table that give its scale, and explain bold type and the dagger."""
    scope = f"{SCALE_NOTE}, on {standings.images:,} images."
    if len(standings.rows) < 2:
        return scope

    test = f"p below {1 - CONFIDENCE:.2f} by a paired bootstrap"
    if len(standings.rows) > 2:
        test += ", with Holm's correction"
    return f"{scope} The best is in bold. {dagger} differs from the first row: {test}."


def format_two_systems(
    comparison: Comparison, titles: Sequence[str], names: Sequence[str], fault_keys: Sequence[str]
) -> str:
    """Returns the terminal's table of two systems, with a row for each metric.

    `titles` are printed above the table, to say what A and B stand for. `names` are what the verdicts call the two
    systems. On the metrics in `fault_keys`, the lower score is the better one.
    """
    width = metric_column_width(comparison.scores)
    interval_heading = f"{CONFIDENCE:.0%} interval"
    lines = [
        f"A: {titles[0]}",
        f"B: {titles[1]}",
        "",
        f"{'':{width}}{'A':>8}{'B':>8}{'B - A':>9}  {interval_heading:^18}{'p':>7}",
    ]

    for key, result in comparison.scores.items():
        low, high = result.interval
        verdict = "within noise"
        if low > 0 or high < 0:
            b_is_better = high < 0 if key in fault_keys else low > 0
            verdict = f"{names[1] if b_is_better else names[0]} is better"

        score_a = format_score(result.a, DIFFERENCE_DECIMALS)
        score_b = format_score(result.b, DIFFERENCE_DECIMALS)
        difference = format_difference(result.difference, DIFFERENCE_DECIMALS)
        low_text = format_difference(low, DIFFERENCE_DECIMALS)
        high_text = format_difference(high, DIFFERENCE_DECIMALS)
        scores = f" {score_a:>7} {score_b:>7} {difference:>8}"
        interval = f"{low_text:>7} to {high_text:>7}"
        lines.append(f"{key:{width}}{scores}  {interval}{result.p_value:7.3f}  {verdict}")

    lines.append("")
    lines.append(f"{SCALE_NOTE}, on {comparison.images:,} images.")
    lines.append(comparison.signature)
    return "\n".join(lines)


def format_markdown(standings: Standings) -> str:
    """Returns a Markdown table, with its legend and the evaluation's signature below it."""
    header, *rows = _text_rows(standings, escape=_escape_markdown, bold="**{}**", dagger=DAGGER)

    widths = []
    for column in zip(header, *rows, strict=True):
        longest = max(len(cell) for cell in column)
        widths.append(max(longest, 3))

    # Names are aligned left, and scores right.
    delimiter_row = ["-" * widths[0]]
    delimiter_row += [":".rjust(width, "-") for width in widths[1:]]

    lines = []
    for name, *scores in (header, delimiter_row, *rows):
        cells = [name.ljust(widths[0])]
        cells += [score.rjust(width) for score, width in zip(scores, widths[1:], strict=True)]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, "", table_legend(standings), "", f"    {_on_one_line(standings.signature)}"])


def format_latex(standings: Standings) -> str:
    """Returns a LaTeX table that compiles without any package."""
    text_rows = _text_rows(standings, escape=_escape_latex, bold=r"\textbf{{{}}}", dagger=rf"\rlap{{{LATEX_DAGGER}}}")
    header, *rows = [" & ".join(cells) + r" \\" for cells in text_rows]
    alignment = "l" + "r" * len(standings.keys)
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\hline",
        header,
        r"\hline",
        *rows,
        r"\hline",
        r"\end{tabular}",
        rf"\caption{{{table_legend(standings, LATEX_DAGGER)}}}",
        f"% {_on_one_line(standings.signature)}",
        r"\end{table}",
    ]
    return "\n".join(lines)


def format_csv(standings: Standings) -> str:
    """Returns CSV with each system's unscaled scores and, if there are several systems, the corrected p-values."""
    tested_keys = standings.keys if len(standings.rows) > 1 else []
    p_value_headings = [f"{key} p" for key in tested_keys]

    rows: list[list[object]] = [["system", *standings.keys, *p_value_headings]]
    for name, cells in standings.rows.items():
        scores = [cell.score for cell in cells.values()]
        p_values = [cells[key].corrected_p for key in tested_keys]
        rows.append([name, *scores, *p_values])
    return format_delimited(rows, delimiter=",", line_end="\n").rstrip("\n")


def format_json(standings: Standings, evaluator: Evaluator) -> str:
    """Returns JSON with each system's unscaled scores, intervals and tests, and the evaluator's warnings."""
    systems = {}
    for name, cells in standings.rows.items():
        systems[name] = {key: asdict(cell) for key, cell in cells.items()}

    document = {
        "systems": systems,
        "signature": standings.signature,
        "images": standings.images,
        "confidence": CONFIDENCE,
        "read": evaluator.read,
        "warnings": evaluator.notes,
    }
    return json.dumps(document, indent=1)


TABLE_FORMATS: dict[str, Callable[[Standings, Evaluator], str]] = {
    "markdown": lambda standings, _: format_markdown(standings),
    "latex": lambda standings, _: format_latex(standings),
    "csv": lambda standings, _: format_csv(standings),
    "json": format_json,
}
"""The function behind each value of `--format`."""


def _text_rows(standings: Standings, escape: Callable[[str], str], bold: str, dagger: str) -> list[list[str]]:
    """Returns the header row, and a row of text for each system.

    `bold` is a format string for the best score of a column, and `dagger` follows a significant score.
    """
    headings = [escape(metric_heading(key)) for key in standings.keys]
    rows = [["System", *headings]]
    for name, cells in standings.rows.items():
        row = [escape(name)]
        for cell in cells.values():
            text = format_score(cell.score)
            if cell.is_best:
                text = bold.format(text)
            if cell.is_significant:
                text += dagger
            row.append(text)
        rows.append(row)
    return rows


def _escape_markdown(text: str) -> str:
    return MARKDOWN_SPECIALS.sub(r"\\\g<0>", _on_one_line(text))


def _escape_latex(text: str) -> str:
    return _on_one_line(text).translate(str.maketrans(LATEX_ESCAPES))


def _on_one_line(text: str) -> str:
    return " ".join(text.split())
