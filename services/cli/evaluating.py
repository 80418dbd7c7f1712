"""The work of `capcritic evaluate` and `capcritic compare`: reads caption files, scores them and prints the result."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from capcritic.common.console import print_result, say
from capcritic.common.errors import DataError, SettingError, format_name_list, suggest
from capcritic.common.readers import CaptionData
from capcritic.common.settings import with_overrides_applied
from capcritic.reward_server.evaluation.bootstrap import CONFIDENCE
from capcritic.reward_server.evaluation.evaluator import Evaluator
from capcritic.reward_server.evaluation.pairing import Pair
from capcritic.reward_server.evaluation.standings import MAX_SYSTEMS, Standings, compute_standings
from capcritic.reward_server.rewards.base import needs_references
from capcritic.services.cli.per_image import check_per_image_path, write_per_image
from capcritic.services.options import EvaluateOptions
from capcritic.services.report.tables import TABLE_FORMATS, format_two_systems, metric_column_width


def evaluate_files(
    options: EvaluateOptions, more_metrics: list[str], predictions: Path, references: list[Path], per_image: Path | None
) -> None:
    """Scores one system's predictions, prints the scores, and writes any files that the options ask for.

    `more_metrics` are further names after `--metrics`, which the command line's parser took for files.
    """
    if per_image:
        inputs = [predictions, *references]
        if options.idf:
            inputs.append(options.idf)
        check_per_image_path(per_image, inputs)

    evaluator, systems = _read_systems(options, more_metrics, [predictions], references)
    name = next(iter(systems))
    pairs = systems[name]

    # Only a table or a page needs the bootstrap's intervals. Its measurements are then used for the result too.
    standings = None
    if options.table_format or options.html:
        standings = compute_standings(evaluator, systems, resamples=None, seed=0)
    result = evaluator.evaluate(pairs, standings.measured[name] if standings else None)
    _print_warnings(result.warnings)

    if standings and options.table_format:
        _print_table(options.table_format, standings, evaluator)
    elif options.as_json:
        summary = {
            "scores": result.scores,
            "signature": result.signature,
            "images": len(pairs),
            "read": result.read,
            "example": result.example,
            "warnings": result.warnings,
        }
        print_result(json.dumps(summary, indent=1))
    else:
        _print_plain_scores(result.scores, result.signature)

    if per_image:
        rows = []
        for pair in pairs:
            rows.append({"image_id": pair.image_id, "caption": pair.candidate, **result.per_image[pair.image_id]})
        write_per_image(per_image, rows)
    if standings and options.html:
        _write_html(options.html, standings, evaluator)


def compare_files(
    options: EvaluateOptions,
    more_metrics: list[str],
    paths: list[Path],
    references: list[Path],
    resamples: int | None,
    seed: int,
    system_column: str | None,
) -> None:
    """Scores several systems, tests each against the first, and prints the comparison.

    Each of `paths` holds one system's predictions, unless `system_column` names the systems within a file.
    """
    min_files = 1 if system_column else 2
    if not min_files <= len(paths) <= MAX_SYSTEMS:
        raise SettingError(f"compare takes the predictions of 2 to {MAX_SYSTEMS} systems, and then the references.")

    evaluator, systems = _read_systems(options, more_metrics, paths, references, system_column)
    if references and _may_be_another_system(evaluator, systems):
        say(f"Warning: {references[0]} was read as the references. If it is one more system, give --no-references.")
    names = list(systems)
    has_row_per_system = bool(options.table_format) or len(systems) > 2
    if not has_row_per_system and not options.html:
        # The table of two systems calls them A and B, so the warnings should too.
        systems = dict(zip("AB", systems.values(), strict=True))
    standings = compute_standings(evaluator, systems, resamples, seed)
    _print_warnings(evaluator.notes)

    if has_row_per_system:
        default_format = "json" if options.as_json else "markdown"
        _print_table(options.table_format or default_format, standings, evaluator)
    else:
        user_names = names if system_column or options.names else None
        _print_two_systems(standings, evaluator, options, paths, user_names)

    if options.html:
        _write_html(options.html, standings, evaluator)


def _may_be_another_system(evaluator: Evaluator, systems: dict[str, list[Pair]]) -> bool:
    """Returns whether no metric needs the references, and they have one caption for each image, as a system has."""
    if any(needs_references(reward) for reward in evaluator.rewards.values()):
        return False
    first_pairs = next(iter(systems.values()))
    return all(len(set(pair.references.captions)) == 1 for pair in first_pairs)


def _read_systems(
    options: EvaluateOptions,
    more_metrics: list[str],
    paths: list[Path],
    references: list[Path],
    system_column: str | None = None,
) -> tuple[Evaluator, dict[str, list[Pair]]]:
    """Returns the evaluator, and each system's predictions paired with their references, by the system's name.

    Every option is checked before any file is read.
    """
    _check_output_options(options)
    columns = options.prediction_column or []
    names = options.names or _default_system_names(paths, columns)
    if system_column is None:
        _check_system_names(names, system_count=len(paths))
    evaluator = _create_evaluator(options, more_metrics)

    predictions: Sequence[CaptionData] = paths
    if system_column:
        tables = evaluator.split_by_system(paths, system_column)
        if not 2 <= len(tables) <= MAX_SYSTEMS:
            raise DataError(
                f"compare takes 2 to {MAX_SYSTEMS} systems, and {paths[0]} has {format_name_list(list(tables))}."
            )
        predictions = list(tables.values())
        names = options.names or list(tables)
        _check_system_names(names, system_count=len(tables))

    reference_files = references[0] if len(references) == 1 else references or None
    pairs_by_system = evaluator.pair(predictions, reference_files, columns)
    say(evaluator.read)
    say(evaluator.example)
    return evaluator, dict(zip(names, pairs_by_system, strict=True))


def _check_output_options(options: EvaluateOptions) -> None:
    table_format = options.table_format
    if table_format and table_format.lower() not in TABLE_FORMATS:
        raise SettingError(f"There is no --format '{table_format}'. {suggest(table_format, TABLE_FORMATS)}")
    if table_format and options.as_json and table_format.lower() != "json":
        raise SettingError("--json and --format each choose what is printed. Give one of them.")

    if options.html:
        from capcritic.services.report.rendering import check_page_path

        check_page_path(options.html, "--html")


def _create_evaluator(options: EvaluateOptions, more_metrics: list[str]) -> Evaluator:
    metrics = [*(options.metrics or ()), *more_metrics]
    metric_settings = with_overrides_applied({}, options.overrides or ())
    arguments = options.model_dump(include={"device", "tokenizer", "split", "idf", "skip_unknown", "images"})
    return Evaluator.from_metrics(metrics or None, metric_settings, reading=options.reading, **arguments)


def _check_system_names(names: list[str], system_count: int) -> None:
    if not _are_distinct_names(names, system_count):
        raise SettingError(
            f"Give --name once for each of the {system_count} system(s), with a different name each time."
        )


def _are_distinct_names(names: list[str], system_count: int) -> bool:
    return len(names) == system_count and len(set(names)) == system_count


def _default_system_names(paths: list[Path], columns: list[str]) -> list[str]:
    """Returns a name for each system, of the shortest kind that tells all the systems apart."""
    if len(columns) > 1 and _are_distinct_names(columns, len(paths)):
        return list(columns)

    absolute_paths = [path.absolute() for path in paths]
    stems = [path.stem for path in absolute_paths]
    file_names = [path.name for path in absolute_paths]
    folder_names = [path.parent.name for path in absolute_paths]
    paths_as_typed = [str(path) for path in paths]
    for names in (stems, file_names, folder_names, paths_as_typed):
        if _are_distinct_names(names, len(paths)):
            return names
    return [f"{stem} ({number})" for number, stem in enumerate(stems, start=1)]


def _print_warnings(warnings: list[str]) -> None:
    for warning in warnings:
        say(f"Warning: {warning}")


def _print_plain_scores(scores: dict[str, float], signature: str) -> None:
    """Prints one system's scores on pycocoevalcap's scale, one metric a line."""
    width = metric_column_width(scores)
    for key, score in scores.items():
        print_result(f"{key:{width}}{score:7.4f}")
    print_result(signature)


def _print_table(table_format: str, standings: Standings, evaluator: Evaluator) -> None:
    format_table = TABLE_FORMATS[table_format.lower()]
    print_result(format_table(standings, evaluator))


def _print_two_systems(
    standings: Standings,
    evaluator: Evaluator,
    options: EvaluateOptions,
    paths: list[Path],
    user_names: list[str] | None,
) -> None:
    """Prints the comparison of two systems. `user_names` is None unless the user or the data named the systems."""
    comparison = standings.to_comparison(evaluator)
    if options.as_json:
        document: dict[str, Any] = {"confidence": CONFIDENCE}
        if user_names:
            document["names"] = {"a": user_names[0], "b": user_names[1]}
        document.update(asdict(comparison))
        print_result(json.dumps(document, indent=1))
    elif user_names:
        print_result(
            format_two_systems(comparison, titles=user_names, names=user_names, fault_keys=standings.fault_keys)
        )
    else:
        titles = _describe_sources(paths, options.prediction_column or [])
        print_result(format_two_systems(comparison, titles=titles, names=["A", "B"], fault_keys=standings.fault_keys))


def _describe_sources(paths: list[Path], columns: list[str]) -> list[str]:
    """Returns each system's file, followed by its `--prediction-column` if there is one."""
    if not columns:
        return [str(path) for path in paths]
    if len(columns) == 1:
        return [f"{path} ({columns[0]})" for path in paths]
    return [f"{path} ({column})" for path, column in zip(paths, columns, strict=True)]


def _write_html(path: Path, standings: Standings, evaluator: Evaluator) -> None:
    # Imported here, so that an evaluation without --html does not wait for Jinja to load.
    from capcritic.services.report.scores_page import write_scores_page

    write_scores_page(path, standings, evaluator)
    say(f"Wrote the page to {path}.")
