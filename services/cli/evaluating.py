"""`capcritic evaluate` and `capcritic compare`: files in; a table, JSON or a file of scores per image out."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from capcritic.common.console import say, show
from capcritic.common.errors import DataError, SettingError, listed, suggest
from capcritic.common.files import require_replaceable, write_atomically
from capcritic.common.readers import Captions
from capcritic.common.readers.folders import caption_files_in
from capcritic.common.settings import overridden
from capcritic.reward_server.evaluation.bootstrap import CONFIDENCE, Comparison
from capcritic.reward_server.evaluation.evaluator import Evaluator
from capcritic.reward_server.evaluation.pairing import Pair
from capcritic.reward_server.evaluation.standings import MOST_SYSTEMS, Standings, standings_of
from capcritic.reward_server.rewards.registry import BUILT_IN
from capcritic.reward_server.rewards.traits import title_of
from capcritic.services.options import EvaluateOptions
from capcritic.services.report.tables import FORMATS, spreadsheet


def evaluate_files(
    options: EvaluateOptions, more_metrics: list[str], predictions: Path, references: list[Path], per_image: Path | None
) -> None:
    if per_image:
        require_writable(per_image, (predictions, *references, options.idf))
    evaluator, systems = _read(options, more_metrics, [predictions], references)
    ((name, pairs),) = systems.items()
    standings = standings_of(evaluator, systems, None, 0) if options.table_format or options.html else None
    result = evaluator.evaluate(pairs, standings.measured[name] if standings else None)
    _warn(result.warnings)
    if standings and options.table_format:
        show(FORMATS[options.table_format.lower()](standings, evaluator))
    elif options.as_json:
        summary = {"scores": result.scores, "signature": result.signature, "images": len(pairs)}
        show(
            json.dumps(
                summary | {"read": result.read, "example": result.example, "warnings": result.warnings}, indent=1
            )
        )
    else:
        for key, score in result.scores.items():
            show(f"{key:{_width(result.scores)}}{score:7.4f}")
        show(result.signature)
    if per_image:
        rows = [
            {"image_id": pair.image_id, "caption": pair.candidate, **result.per_image[pair.image_id]} for pair in pairs
        ]
        write_per_image(per_image, rows)
    if standings:
        _write_page(options, standings, evaluator)


def compare_files(
    options: EvaluateOptions,
    more: list[str],
    paths: list[Path],
    references: list[Path],
    resamples: int | None,
    seed: int,
    system_column: str | None,
) -> None:
    if not (1 if system_column else 2) <= len(paths) <= MOST_SYSTEMS:
        raise SettingError(f"compare takes the predictions of 2 to {MOST_SYSTEMS} systems, and then the references.")
    evaluator, systems = _read(options, more, paths, references, system_column)
    is_a_table = options.table_format or len(systems) > 2
    named = systems if is_a_table or options.html else dict(zip("AB", systems.values(), strict=True))
    standings = standings_of(evaluator, named, resamples, seed)
    _warn(evaluator.notes)
    if is_a_table:
        show(
            FORMATS[(options.table_format or ("json" if options.as_json else "markdown")).lower()](standings, evaluator)
        )
    else:
        names = list(systems) if system_column or options.names else None
        _show_two(options, names, names or _titles_of(paths, options), standings.of_two(evaluator))
    _write_page(options, standings, evaluator)


def _titles_of(paths: list[Path], options: EvaluateOptions) -> list[str]:
    if not options.prediction_column:
        return [*map(str, paths)]
    return [f"{path} ({column})" for path, column in zip(paths, options.prediction_column * 2, strict=False)]


def _show_two(options: EvaluateOptions, names: list[str] | None, titles: list[str], result: Comparison) -> None:
    """`names` are those that the user gave the systems, and `titles` say what A and B are in any case."""
    if options.as_json:
        named = {"names": dict(zip("ab", names, strict=True))} if names else {}
        show(json.dumps({"confidence": CONFIDENCE, **named, **asdict(result)}, indent=1))
        return
    a, b = titles
    first, second = names or ("A", "B")
    width = _width(result.scores)
    show(f"A: {a}\nB: {b}\n\n{'':{width}}{'A':>8}{'B':>8}{'B - A':>9}  {f'{CONFIDENCE:.0%} interval':^18}{'p':>7}")
    for key, each in result.scores.items():
        low, high = each.interval
        if low > 0:
            verdict = f"{second} is better"
        elif high < 0:
            verdict = f"{first} is better"
        else:
            verdict = "within noise"
        numbers = f"{each.a:8.4f}{each.b:8.4f}{each.difference:+9.4f}  {low:+.4f} to {high:+.4f}{each.p_value:7.3f}"
        show(f"{key:{width}}{numbers}  {verdict}")
    show(result.signature)


def _read(
    options: EvaluateOptions,
    more_metrics: list[str],
    paths: list[Path],
    references: list[Path],
    system_column: str | None = None,
) -> tuple[Evaluator, dict[str, list[Pair]]]:
    """Every option is checked before a file is read."""
    if options.table_format and options.table_format.lower() not in FORMATS:
        raise SettingError(f"There is no --format '{options.table_format}'. {suggest(options.table_format, FORMATS)}")
    if options.as_json and (options.table_format or "json").lower() != "json":
        raise SettingError("--json and --format each choose what is printed. Give one of them.")
    if options.html:
        from capcritic.services.report.rendering import require_page_name

        require_page_name(options.html, "--html")
    columns = options.prediction_column or []
    names = options.names or _names_of(paths, columns)
    if system_column is None:
        _require_a_name_each(names, len(paths))
    evaluator = _evaluator(options, more_metrics)
    predictions: Sequence[Captions] = paths
    if system_column:
        tables = evaluator.systems_in(paths, system_column)
        if not 2 <= len(tables) <= MOST_SYSTEMS:
            raise DataError(f"compare takes 2 to {MOST_SYSTEMS} systems, and {paths[0]} has {listed([*tables])}.")
        predictions = list(tables.values())
        names = options.names or list(tables)
        _require_a_name_each(names, len(tables))
    systems = evaluator.pair(predictions, _one_or_several(references), columns)
    say(evaluator.read)
    say(evaluator.example)
    return evaluator, dict(zip(names, systems, strict=True))


def _require_a_name_each(names: list[str], system_count: int) -> None:
    if not system_count == len(names) == len(set(names)):
        raise SettingError(f"Give --name once for each of the {system_count} system(s), and another name each time.")


def _names_of(paths: list[Path], columns: list[str]) -> list[str]:
    """The shortest kind of name that tells them all apart."""
    whole = [path.absolute() for path in paths]
    kinds = [columns * (len(columns) > 1), *([getattr(each, part) for each in whole] for part in ("stem", "name"))]
    kinds += [[each.parent.name for each in whole], [*map(str, paths)]]
    numbered = [f"{path.stem} ({number})" for number, path in enumerate(whole, start=1)]
    return next((names for names in kinds if len(names) == len(set(names)) == len(paths)), numbered)


def _write_page(options: EvaluateOptions, standings: Standings, evaluator: Evaluator) -> None:
    if options.html:
        from capcritic.services.report.scores_page import write_scores_page

        write_scores_page(options.html, standings, evaluator)
        say(f"The page is {options.html}.")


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
    rb'"(?:%b|[\w.]+:\w+)"' % "|".join(title_of(reward, name) for name, reward in BUILT_IN.items()).encode()
)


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
        table = spreadsheet([rows[0], *(row.values() for row in rows)], "," if suffix == ".csv" else "\t")
        content = table.encode("utf-8-sig", "replace")  # Excel needs the mark to read it as UTF-8.
    write_atomically(path, content)
