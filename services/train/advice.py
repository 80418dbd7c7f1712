"""What to tell someone who is about to train from nothing on too few photos."""

import shlex
from pathlib import Path

from capcritic.services.recipes import Recipe
from capcritic.services.train.data import DataPaths, TrainingData

_FEW_PHOTOS = 2000
_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# From docs/results.md.
_REACHED = "With 300 of Flickr8k's photos, a captioner from nothing reaches a CIDEr of 0.3, and SmolVLM 0.88."


def advice_for_few_photos(recipe: Recipe, data: TrainingData, paths: DataPaths, out: Path) -> str | None:
    if recipe.model.pretrained or not paths.captions or data.precomputed or len(data.photos["train"]) >= _FEW_PHOTOS:
        return None
    files = {"--val": paths.val, "--test": paths.test, "--images": paths.images}
    given = [part for flag, path in files.items() if path for part in (flag, str(path))]
    command = ["capcritic", "train", str(paths.captions), *given, "--model", _MODEL, "--out", f"{out}-smolvlm"]
    return f"So few photos are better spent on a pretrained model. {_REACHED} To fine-tune it:\n  {shlex.join(command)}"
