"""A finished run, as `capcritic.train` returns it and the command prints it."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from statistics import fmean

import capcritic
from capcritic.common.console import escape_control_characters
from capcritic.learner.data.photos import CaptionedPhoto
from capcritic.learner.inference import PhotoCaptioner
from capcritic.learner.saved_model import MODELS_FOLDER
from capcritic.services.train.image_rewards import ImageRewards
from capcritic.services.train.pipeline import predictions_path
from capcritic.services.train.run_folder import REPORT_FILE, RunFolder, Scores

_PHOTOS_SHOWN = 4
_SPLIT_TITLES = {"val": "validation", "test": "test"}
_MIN_REWARD_COLUMN_WIDTH = 8


class Run:
    """A finished run. Printed, it shows some of its captions and a table of its scores."""

    def __init__(self, folder: RunFolder, beam: int, validation: Sequence[CaptionedPhoto], device: str) -> None:
        self.path: Path = folder.path.absolute()
        self.report: Path = self.path / REPORT_FILE
        self.scores: dict[str, dict[str, Scores]] = folder.record.results or {}
        """The scores by model (any of `start`, `xe` and `rl`), then by split (`val` or `test`), then by reward."""
        self._device = device

        lines = _example_lines(folder, validation) + _score_table(folder, beam) + _closing_lines(folder)
        self._summary = escape_control_characters("\n".join(lines))

    @cached_property
    def captioner(self) -> PhotoCaptioner:
        """Returns the run's best model, ready to caption photos."""
        return capcritic.load_captioner(self.path, device=self._device)

    def __repr__(self) -> str:
        return self._summary


def _example_lines(run: RunFolder, validation: Sequence[CaptionedPhoto]) -> list[str]:
    """Returns lines that show a reference and each model's caption for the first few validation photos."""
    predictions = {}
    for model in run.record.results or {}:
        path = predictions_path(run.path, "val", model)
        if path.exists():
            predictions[model] = json.loads(path.read_bytes())

    lines = []
    for index, photo in enumerate(validation[:_PHOTOS_SHOWN]):
        lines.append(f"\n{photo.example.path.name}")
        if photo.example.captions:
            reference = " ".join(photo.example.captions[0].split())
            lines.append(f"  {'given':6} {reference}")
        for model, rows in predictions.items():
            lines.append(f"  {model.upper():6} {rows[index]['caption']}")
    return lines


def _score_table(run: RunFolder, beam: int) -> list[str]:
    """Returns a table with a row for each split and model, and an extra column for each reward that RL trained on."""
    results = run.record.results or {}
    reward_names = []
    if "rl" in results:
        reward_names = [name for name in run.record.recipe["rl"]["rewards"] if name != "cider"]
    per_image_rewards = ImageRewards.read(run.path).splits

    corner = f"Beam {beam}"
    header = f"{corner:18} {'CIDEr':>6} {'words':>6} {'bad endings':>12} {'cut off':>8}"
    for name in reward_names:
        header += f" {name:>{_MIN_REWARD_COLUMN_WIDTH}}"

    lines = [f"\n{header}"]
    for split, split_title in _SPLIT_TITLES.items():
        for model, scores_by_split in results.items():
            if not scores_by_split.get(split):
                continue
            scores = {name: fmean(by_model[model]) for name, by_model in per_image_rewards.get(split, {}).items()}
            scores.update(scores_by_split[split])
            lines.append(_score_row(f"{split_title} {model.upper()}", scores, reward_names))

    if not any("test" in scores_by_split for scores_by_split in results.values()):
        lines.append("The data has no test split.")
    return lines


def _score_row(label: str, scores: Scores, reward_names: Sequence[str]) -> str:
    cider = f"{scores['cider']:.3f}" if "cider" in scores else "-"
    cut_off = f"{scores['cut_off']:.1%}" if "cut_off" in scores else "-"
    row = f"{label:18} {cider:>6} {scores['length']:6.1f} {scores['bad_endings']:12.1%} {cut_off:>8}"

    for name in reward_names:
        if name in scores:
            width = max(_MIN_REWARD_COLUMN_WIDTH, len(name))
            row += f" {scores[name]:{width}.4f}"
    return row


def _closing_lines(run: RunFolder) -> list[str]:
    lines = [""]
    if (run.path / REPORT_FILE).exists():
        lines.append(f"The report is {run.path / REPORT_FILE}.")
    lines.append(f"Models are in {run.path / MODELS_FOLDER}. To use the best: capcritic caption {run.path} IMAGE...")
    return lines
