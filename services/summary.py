"""What `capcritic train` prints at its end."""

import json
from collections.abc import Sequence

from capcritic.common.console import show
from capcritic.learner.photos import Photo
from capcritic.learner.saved_model import MODELS_FOLDER
from capcritic.services.pipeline import predictions_path
from capcritic.services.run_folder import REPORT, RunFolder

_CAPTIONS_SHOWN = 4
_SPLIT_TITLES = {"val": "validation", "test": "test"}


def print_summary(run: RunFolder, beam: int, validation: Sequence[Photo]) -> None:
    results = run.record.results or {}
    paths = {name: predictions_path(run.path, "val", name) for name in results}
    predictions = {name: json.loads(path.read_bytes()) for name, path in paths.items() if path.exists()}
    for row, photo in enumerate(validation[:_CAPTIONS_SHOWN]):
        show(f"\n{photo.example.path.name}\n  {'given':6} {' '.join(photo.example.captions[0].split())}")
        for name, rows in predictions.items():
            show(f"  {name.upper():6} {rows[row]['caption']}")

    rewards = [name for name in run.record.recipe["rl"]["rewards"] if name != "cider" and "rl" in results]
    titles = "".join(f" {name:>8}" for name in rewards)
    show(f"\n{f'Beam {beam}':18} {'CIDEr':>6} {'words':>6} {'bad endings':>12}{titles}")
    for split, title in _SPLIT_TITLES.items():
        for name, by_split in results.items():
            if scores := by_split.get(split):
                label = f"{title} {name.upper()}"
                usual = f"{scores['cider']:6.3f} {scores['length']:6.1f} {scores['bad_endings']:12.1%}"
                others = (f" {scores[each]:{max(8, len(each))}.4f}" for each in rewards if each in scores)
                show(f"{label:18} {usual}{''.join(others)}")
    if not any("test" in by_split for by_split in results.values()):
        show("The data has no test split.")
    show("")
    if (run.path / REPORT).exists():
        show(f"The report is {run.path / REPORT}.")
    show(f"Models are in {run.path / MODELS_FOLDER}. To use the best: capcritic caption {run.path} IMAGE...")
