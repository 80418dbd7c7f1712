"""`capcritic evaluate` and `capcritic compare`: files in; a table, JSON or a file of scores per image out."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from capcritic.common.console import say, show
from capcritic.common.errors import SettingError
from capcritic.common.files import require_replaceable, write_atomically
from capcritic.common.readers.folders import caption_files_in
from capcritic.common.settings import overridden
from capcritic.reward_server.evaluation.bootstrap import CONFIDENCE, compare
from capcritic.reward_server.evaluation.evaluator import Evaluator
from capcritic.reward_server.rewards.registry import BUILT_IN
from capcritic.services.options import EvaluateOptions


def evaluate_files(
    options: EvaluateOptions, more_metrics: list[str], predictions: Path, references: list[Path], per_image: Path | None
) -> None:
    if per_image:
        require_writable(per_image, (predictions, *references, options.idf))
    evaluator = _evaluator(options, more_metrics)
    (pairs,) = evaluator.pair([predictions], _one_or_several(references), options.prediction_column or ())
    say(evaluator.read)
    result = evaluator.evaluate(pairs)
    _warn(result.warnings)
    if options.as_json:
        summary = {"scores": result.scores, "signature": result.signature, "images": len(pairs)}
        show(json.dumps(summary | {"read": result.read, "warnings": result.warnings}, indent=1))
    else:
        for key, score in result.scores.items():
            show(f"{key:{_width(result.scores)}}{score:7.4f}")
        show(result.signature)
    if per_image:
        rows = [
            {"image_id": pair.image_id, "caption": pair.candidate, **result.per_image[pair.image_id]} for pair in pairs
        ]
        write_per_image(per_image, rows)


def compare_files(
    options: EvaluateOptions,
    more: list[str],
    systems: tuple[Path, Path],
    references: list[Path],
    resamples: int,
    seed: int,
) -> None:
    evaluator, columns = _evaluator(options, more), options.prediction_column or []
    first, second = evaluator.pair(systems, _one_or_several(references), columns)
    say(evaluator.read)
    result = compare(evaluator, first, second, resamples, seed)
    _warn(result.warnings)
    if options.as_json:
        show(json.dumps({"confidence": CONFIDENCE, **asdict(result)}, indent=1))
        return
    a, b = (f"{path} ({name})" for path, name in zip(systems, columns * 2, strict=False)) if columns else systems
    width = _width(result.scores)
    show(f"A: {a}\nB: {b}\n\n{'':{width}}{'A':>8}{'B':>8}{'B - A':>9}  {f'{CONFIDENCE:.0%} interval':^18}{'p':>7}")
    for key, each in result.scores.items():
        low, high = each.interval
        verdict = "B is better" if low > 0 else "A is better" if high < 0 else "within noise"
        numbers = f"{each.a:8.4f}{each.b:8.4f}{each.difference:+9.4f}  {low:+.4f} to {high:+.4f}{each.p_value:7.3f}"
        show(f"{key:{width}}{numbers}  {verdict}")
    show(result.signature)


def _evaluator(options: EvaluateOptions, more_metrics: list[str]) -> Evaluator:
    given = options.model_dump(include={"device", "tokenizer", "split", "idf", "skip_unknown", "images"})
    metrics, tables = [*(options.metrics or ()), *more_metrics] or None, overridden({}, options.overrides or ())
    return Evaluator.of(metrics, tables, reading=options.reading, **given)


def _width(keys: Iterable[str]) -> int:
    return max(7, *map(len, keys)) + 1


def _one_or_several(paths: list[Path]) -> Path | list[Path]:
    return paths[0] if len(paths) == 1 else paths


def _warn(notes: list[str]) -> None:
    for note in notes:
        say(f"Warning: {note}")


_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl")
# An id, a caption and then a metric, as a table's header or as JSON's first record.
_WRITTEN_HERE = (
    rb'(?s)\A(?:\xef\xbb\xbf"image_id"[,\t]"caption"[,\t]'
    rb'|(?:\[\n )?\{\s*"image_id": [^\n]*?,\s+"caption": "(?:[^"\\]|\\.)*+",\s+)'
    rb'"(?:%b|[\w.]+:\w+)"' % "|".join(reward.title or name for name, reward in BUILT_IN.items()).encode()
)
# What a spreadsheet would take for a formula, a number, a date or a truth value.
_is_not_read_as_text = re.compile(
    r"[\s\x00-\x1f]*[=+\-@\uff1d\uff0b\uff0d\uff20].*|[\t\r].*|[\W\d]+(?:e[-+]?\d+|[ap]m)?|true|false"
    r"|[\W\d]*(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*(?<![a-z]{10})[\W\d]*\d",
    re.IGNORECASE | re.DOTALL,
).fullmatch


def require_writable(path: Path, inputs: Iterable[Path | None]) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise SettingError(f"--per-image {path}: the name must end in {', '.join(_SUFFIXES)}.")
    for given in filter(None, inputs) if path.exists() else ():
        files = caption_files_in(given) if given.is_dir() else [given]
        if any(file.exists() and path.samefile(file) for file in files):
            raise SettingError(f"--per-image {path} would overwrite an input. Give another name.")
    require_replaceable(path, _WRITTEN_HERE)


def write_per_image(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    suffix = path.suffix.lower()
    if suffix == ".json":
        content = json.dumps(rows, indent=1).encode() + b"\n"
    elif suffix == ".jsonl":
        content = "".join(f"{json.dumps(row)}\n" for row in rows).encode()
    else:
        table = io.StringIO()
        writer = csv.writer(table, delimiter="," if suffix == ".csv" else "\t", quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows([list(rows[0]), *([*map(_as_cell, row.values())] for row in rows)])
        content = table.getvalue().encode("utf-8-sig", "replace")  # Excel needs the mark to read it as UTF-8.
    write_atomically(path, content)


def _as_cell(value: object) -> object:
    if isinstance(value, str) and re.fullmatch("0|[1-9][0-9]{0,10}", value):  # Shown as it is written.
        return value
    return f"'{value}" if value and isinstance(value, str) and _is_not_read_as_text(value) else value
