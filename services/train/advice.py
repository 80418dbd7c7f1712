"""Advises a user who is about to train a captioner from scratch on too few photos."""

import shlex
from pathlib import Path

from capcritic.services.recipes import Recipe
from capcritic.services.train.data import DataPaths, TrainingData

_FEW_PHOTOS = 2000
_SUGGESTED_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# These figures are from docs/results.md.
_EVIDENCE = "On 300 Flickr8k photos, a new captioner reaches a CIDEr of 33 and SmolVLM reaches 88 (scores times 100)."


def advice_for_few_photos(recipe: Recipe, data: TrainingData, paths: DataPaths, out: Path) -> str | None:
    """Returns a message with the command that would fine-tune a pretrained model, or None if that would not help."""
    if recipe.model.pretrained or len(data.photos["train"]) >= _FEW_PHOTOS:
        return None
    # The built-in sample is only a demonstration, and a pretrained model cannot read precomputed features.
    if not paths.captions or data.precomputed:
        return None

    command = ["capcritic", "train", str(paths.captions)]
    data_flags = {"--val": paths.val, "--test": paths.test, "--images": paths.images}
    for flag, path in data_flags.items():
        if path:
            command += [flag, str(path)]
    command += ["--model", _SUGGESTED_MODEL, "--out", f"{out}-smolvlm"]

    return (
        f"So few photos are better spent on a pretrained model. {_EVIDENCE} To fine-tune it:\n  {shlex.join(command)}"
    )
