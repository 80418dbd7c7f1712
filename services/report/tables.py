"""Systems' scores as a table for a paper, a spreadsheet or a program. A system's name stays text in each."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict

from capcritic.reward_server.evaluation.bootstrap import CONFIDENCE
from capcritic.reward_server.evaluation.evaluator import Evaluator
from capcritic.reward_server.evaluation.standings import Cell, Standings

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}"} | {mark: "\\" + mark for mark in "#$%&_{}"}
_LATEX |= {mark: f"{{{mark}}}" for mark in "[]*"}  # After the end of a row, these would be read as its options.
# What a spreadsheet would take for a formula, a number, a date or a truth value.
_is_not_read_as_text = re.compile(
    r"[\s\x00-\x1f]*[=+\-@\uff1d\uff0b\uff0d\uff20].*|[\t\r].*|[\W\d]+(?:e[-+]?\d+|[ap]m)?|true|false"
    r"|[\W\d]*(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*(?<![a-z]{10})[\W\d]*\d",
    re.IGNORECASE | re.DOTALL,
).fullmatch


def title_of(key: str) -> str:
    """As papers head the column."""
    return re.sub(r"^(Bleu|ROUGE)_", lambda found: f"{found[1].upper()}-", key)


def legend(standings: Standings, mark: str) -> str:
    scope = f"Scores times 100, on {standings.images:,} images."
    if len(standings.rows) < 2:
        return scope
    test = f"p below {1 - CONFIDENCE:.2f} by a paired bootstrap" + ", with Holm's correction" * (
        len(standings.rows) > 2
    )
    return f"{scope} The best is in bold. {mark} differs from the first row: {test}."


def as_markdown(standings: Standings, _: Evaluator) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$@]|:(?=/)|(?<=www)\.", r"\\\g<0>", " ".join(text.split()))

    header, *rows = _cells(standings, escaped, "**{}**", "†")
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * widths[0], *(":".rjust(width, "-") for width in widths[1:])]
    padded = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in (header, rule, *rows))
    lines = [f"| {' | '.join(row)} |" for row in padded]
    return "\n".join([*lines, "", legend(standings, "†"), "", f"    {' '.join(standings.signature.split())}"])


def as_latex(standings: Standings, _: Evaluator) -> str:
    """It needs no package."""

    def escaped(text: str) -> str:
        return " ".join(text.split()).translate(str.maketrans(_LATEX))

    dagger = r"$^\dagger$"
    header, *rows = (
        f"{' & '.join(row)} \\\\" for row in _cells(standings, escaped, r"\textbf{{{}}}", rf"\rlap{{{dagger}}}")
    )
    columns = "l" + "r" * len(standings.keys)
    tabular = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"]
    notes = [rf"\caption{{{legend(standings, dagger)}}}", f"% {' '.join(standings.signature.split())}"]
    return "\n".join([r"\begin{table}", r"\centering", *tabular, *notes, r"\end{table}"])


def as_csv(standings: Standings, _: Evaluator) -> str:
    tested = standings.keys if len(standings.rows) > 1 else []
    rows = (
        [name, *(cell.score for cell in row.values()), *(row[key].corrected_p for key in tested)]
        for name, row in standings.rows.items()
    )
    return spreadsheet([["system", *standings.keys, *(f"{key} p" for key in tested)], *rows], ",", "\n").rstrip("\n")


def as_json(standings: Standings, evaluator: Evaluator) -> str:
    systems = {name: {key: asdict(cell) for key, cell in row.items()} for name, row in standings.rows.items()}
    about = {"signature": standings.signature, "images": standings.images, "confidence": CONFIDENCE}
    return json.dumps({"systems": systems, **about, "read": evaluator.read, "warnings": evaluator.notes}, indent=1)


FORMATS = {"markdown": as_markdown, "latex": as_latex, "csv": as_csv, "json": as_json}


def spreadsheet(rows: Iterable[Iterable[object]], delimiter: str, line_end: str = "\r\n") -> str:
    table = io.StringIO()
    writer = csv.writer(table, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC, lineterminator=line_end)
    writer.writerows([*map(_as_cell, row)] for row in rows)
    return table.getvalue()


def _as_cell(value: object) -> object:
    if isinstance(value, str) and re.fullmatch("0|[1-9][0-9]{0,10}", value):  # Shown as it is written.
        return value
    return f"'{value}" if value and isinstance(value, str) and _is_not_read_as_text(value) else value


def _cells(standings: Standings, escaped: Callable[[str], str], bold: str, mark: str) -> list[Sequence[str]]:
    def shown(cell: Cell) -> str:
        number = f"{100 * cell.score:.1f}"
        return (bold.format(number) if cell.is_best else number) + mark * cell.is_significant

    header = ["System", *(escaped(title_of(key)) for key in standings.keys)]
    return [header, *([escaped(name), *map(shown, row.values())] for name, row in standings.rows.items())]
