"""capcritic's public Python interface. Names that are not exported here may change in any release."""

import warnings
from collections.abc import Iterable
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from capcritic.common.errors import CapcriticError, CapcriticWarning, needs_extra

if TYPE_CHECKING:
    from capcritic.learner.inference import PhotoCaptioner
    from capcritic.reward_server.evaluation.evaluator import Evaluation
    from capcritic.reward_server.evaluation.sources import Captions

__all__ = ["CapcriticError", "CapcriticWarning", "__version__", "evaluate", "load_captioner"]
__version__ = version("capcritic")


def evaluate(
    predictions: "Captions",
    references: "Captions",
    *,
    metrics: str | Iterable[str] | None = None,
    tokenizer: str = "ptb",
    split: str | None = None,
    idf: "Captions | None" = None,
    skip_unknown: bool = False,
) -> "Evaluation":
    """Score one raw caption per image as pycocoevalcap does. The result has `scores`, `per_image` and `signature`.

    `predictions`, `references` and `idf` are each a path, a dict from id to captions, or a list of records such as
    `{"image_id": 42, "caption": "a dog"}`. Or the first two are plain lists in the same order.

    `metrics` are any of bleu, rouge_l, cider (these three by default), chrf, meteor and spice. With `idf`, CIDEr takes
    its document frequencies from those references, which gives a few images, or one, a meaningful score.
    """
    from capcritic.reward_server.evaluation.evaluator import Evaluator
    from capcritic.reward_server.evaluation.sources import load_both

    evaluator = Evaluator(metrics, tokenizer, split, idf, skip_unknown)
    result = evaluator.evaluate(evaluator.pair(*load_both(predictions, references)))
    for message in result.warnings:
        warnings.warn(message, CapcriticWarning, stacklevel=2)
    return result


def load_captioner(path: str | PathLike[str], *, device: str = "auto") -> "PhotoCaptioner":
    """Load a model folder, or the best model of a run folder, to caption photos with."""
    with needs_extra("train"):
        from capcritic.learner.devices import choose_device
        from capcritic.learner.inference import PhotoCaptioner
        from capcritic.learner.saved_model import SavedModel, find_model

    return PhotoCaptioner(SavedModel.load(find_model(Path(path))), choose_device(device))
