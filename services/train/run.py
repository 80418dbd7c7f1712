"""A finished run, as `capcritic.train` returns it and the command prints it."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from statistics import fmean

import torch

from capcritic.common.console import escape_control_characters
from capcritic.learner.data.photos import CaptionedPhoto
from capcritic.learner.inference import PhotoCaptioner
from capcritic.learner.saved_model import MODELS_FOLDER, SavedModel, find_model
from capcritic.learner.user_captioner import UserCaptioner
from capcritic.services.report.scale import SCALE_NOTE, format_score
from capcritic.services.train.image_rewards import ImageRewards
from capcritic.services.train.pipeline import predictions_path
from capcritic.services.train.run_folder import REPORT_FILE, RunFolder, Scores

_PHOTOS_SHOWN = 4
_SPLIT_TITLES = {"val": "validation", "test": "test"}
_MIN_REWARD_COLUMN_WIDTH = 8


class Run:
    """A finished run. Printed, it shows some of its captions and a table of its scores."""

    def __init__(
        self,
        folder: RunFolder,
        beam: int,
        validation: Sequence[CaptionedPhoto],
        device: torch.device,
        user_captioner: UserCaptioner | None,
    ) -> None:
        self.path: Path = folder.path.absolute()
        self.report: Path = self.path / REPORT_FILE
        self.scores: dict[str, dict[str, Scores]] = folder.record.results or {}
        """The scores by model (any of `start`, `xe` and `rl`), then by split (`val` or `test`), then by reward."""
        self._device = device
        self._user_captioner = user_captioner

        lines = _example_lines(folder, validation) + _score_table(folder, beam) + _closing_lines(folder, user_captioner)
        self._summary = escape_control_characters("\n".join(lines))

    @cached_property
    def captioner(self) -> PhotoCaptioner:
        """Returns the run's best model, ready to caption photos."""
        model = SavedModel.load(find_model(self.path), self._user_captioner)
        return PhotoCaptioner(model, self._device)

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

    header = f"{'split and model':18} {'CIDEr':>6} {'words':>6} {'bad endings':>12} {'cut off':>8}"
    for name in reward_names:
        header += f" {name:>{_MIN_REWARD_COLUMN_WIDTH}}"

    lines = ["", f"{SCALE_NOTE}, with a beam width of {beam}. The report has confidence intervals.", header]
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
    cider = format_score(scores["cider"]) if "cider" in scores else "-"
    cut_off = f"{scores['cut_off']:.1%}" if "cut_off" in scores else "-"
    row = f"{label:18} {cider:>6} {scores['length']:6.1f} {scores['bad_endings']:12.1%} {cut_off:>8}"

    for name in reward_names:
        if name in scores:
            width = max(_MIN_REWARD_COLUMN_WIDTH, len(name))
            row += f" {format_score(scores[name]):>{width}}"
    return row


def _closing_lines(run: RunFolder, user_captioner: UserCaptioner | None) -> list[str]:
    lines = [""]
    if (run.path / REPORT_FILE).exists():
        lines.append(f"The report is {run.path / REPORT_FILE}.")

    usage = f"capcritic caption {run.path} IMAGE..."
    if user_captioner and user_captioner.object_module:
        class_name = user_captioner.captioner_class.__name__
        usage = f"capcritic.load_captioner({str(run.path)!r}, model={class_name})"
    elif user_captioner:
        usage += f" --model {user_captioner.name}"
    lines.append(f"Models are in {run.path / MODELS_FOLDER}. To use the best: {usage}")
    return lines
