"""A finished run, as `capcritic.train` returns it and the command prints it."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from statistics import fmean

import capcritic
from capcritic.common.console import as_text
from capcritic.learner.data.photos import CaptionedPhoto
from capcritic.learner.inference import PhotoCaptioner
from capcritic.learner.saved_model import MODELS_FOLDER
from capcritic.services.train.image_rewards import ImageRewards
from capcritic.services.train.pipeline import predictions_path
from capcritic.services.train.run_folder import REPORT, RunFolder, Scores

_CAPTIONS_SHOWN = 4
_SPLIT_TITLES = {"val": "validation", "test": "test"}


class Run:
    def __init__(self, folder: RunFolder, beam: int, validation: Sequence[CaptionedPhoto], device: str) -> None:
        self.path: Path = folder.path.absolute()
        self.report: Path = self.path / REPORT
        self.scores: dict[str, dict[str, Scores]] = folder.record.results or {}
        """By model (`start`, `xe` and `rl`, where it has them), then by split (`val`, `test`), then by reward."""
        self._device, self._summary = device, as_text("\n".join(_summary(folder, beam, validation)))

    @cached_property
    def captioner(self) -> PhotoCaptioner:
        """With its best model."""
        return capcritic.load_captioner(self.path, device=self._device)

    def __repr__(self) -> str:
        return self._summary


def _summary(run: RunFolder, beam: int, validation: Sequence[CaptionedPhoto]) -> Iterator[str]:
    results = run.record.results or {}
    paths = {name: predictions_path(run.path, "val", name) for name in results}
    predictions = {name: json.loads(path.read_bytes()) for name, path in paths.items() if path.exists()}
    for row, photo in enumerate(validation[:_CAPTIONS_SHOWN]):
        yield f"\n{photo.example.path.name}"
        for given in photo.example.captions[:1]:
            yield f"  {'given':6} {' '.join(given.split())}"
        for name, rows in predictions.items():
            yield f"  {name.upper():6} {rows[row]['caption']}"

    rewards = [name for name in run.record.recipe["rl"]["rewards"] if name != "cider" and "rl" in results]
    by_image = ImageRewards.read(run.path).splits
    titles = "".join(f" {name:>8}" for name in rewards)
    yield f"\n{f'Beam {beam}':18} {'CIDEr':>6} {'words':>6} {'bad endings':>12} {'cut off':>8}{titles}"
    for split, title in _SPLIT_TITLES.items():
        for name, by_split in results.items():
            if scores := by_split.get(split):
                means = {reward: fmean(by_model[name]) for reward, by_model in by_image.get(split, {}).items()}
                scores = means | scores
                label = f"{title} {name.upper()}"
                cider = f"{scores['cider']:6.3f}" if "cider" in scores else f"{'-':>6}"
                cut_off = f"{scores['cut_off']:8.1%}" if "cut_off" in scores else f"{'-':>8}"
                usual = f"{cider} {scores['length']:6.1f} {scores['bad_endings']:12.1%} {cut_off}"
                others = (f" {scores[each]:{max(8, len(each))}.4f}" for each in rewards if each in scores)
                yield f"{label:18} {usual}{''.join(others)}"
    if not any("test" in by_split for by_split in results.values()):
        yield "The data has no test split."
    yield ""
    if (run.path / REPORT).exists():
        yield f"The report is {run.path / REPORT}."
    yield f"Models are in {run.path / MODELS_FOLDER}. To use the best: capcritic caption {run.path} IMAGE..."
