"""`capcritic evaluate` and `capcritic compare`: files in, a table or JSON out."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from capcritic.common.console import say, show
from capcritic.reward_server.evaluation.bootstrap import CONFIDENCE, compare
from capcritic.reward_server.evaluation.evaluator import Evaluator
from capcritic.services.cli.per_image import write_per_image


def evaluate_files(
    evaluator: Evaluator, predictions: Path, references: list[Path], as_json: bool, per_image: Path | None
) -> None:
    (pairs,) = evaluator.pair([predictions], _one_or_several(references))
    say(evaluator.read)
    result = evaluator.evaluate(pairs)
    _warn(result.warnings)
    if as_json:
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
    evaluator: Evaluator,
    systems: tuple[Path, Path],
    references: list[Path],
    columns: list[str],
    as_json: bool,
    resamples: int,
    seed: int,
) -> None:
    """`columns` are those of the predictions: none, one for both systems, or one for each."""
    first, second = evaluator.pair(systems, _one_or_several(references), columns)
    say(evaluator.read)
    result = compare(evaluator, first, second, resamples, seed)
    _warn(result.warnings)
    if as_json:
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


def _width(keys: Iterable[str]) -> int:
    return max(7, *map(len, keys)) + 1


def _one_or_several(paths: list[Path]) -> Path | list[Path]:
    return paths[0] if len(paths) == 1 else paths


def _warn(notes: list[str]) -> None:
    for note in notes:
        say(f"Warning: {note}")
