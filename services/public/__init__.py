"""capcritic's public Python interface. Names that are not exported here may change in any release."""

import warnings
from collections.abc import Iterable
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from capcritic.common.errors import CapcriticError, CapcriticWarning, needs_extra

if TYPE_CHECKING:
    from capcritic.common.readers import Captions
    from capcritic.common.readers.options import ReadingKeywords
    from capcritic.learner.inference import PhotoCaptioner
    from capcritic.reward_server.evaluation.evaluator import Evaluation

__all__ = ["CapcriticError", "CapcriticWarning", "__version__", "evaluate", "load_captioner"]
__version__ = version("capcritic")


def evaluate(
    predictions: "Captions",
    references: "Captions",
    *,
    metrics: str | Iterable[str] | None = None,
    tokenizer: str = "auto",
    split: str | None = None,
    idf: "Captions | None" = None,
    skip_unknown: bool = False,
    **reading: "Unpack[ReadingKeywords]",
) -> "Evaluation":
    """Score one raw caption per image as pycocoevalcap does. The result has `scores`, `per_image` and `signature`.

    `predictions`, `references` and `idf` are each a path, a dict from id to captions, a list of records such as
    `{"image_id": 42, "caption": "a dog"}`, a DataFrame, a Series or a `datasets` object. Or the first two are plain
    lists in the same order. Where they could be read in two ways, the error names the keyword that settles it:
    `id_column`, `photo_column`, `prediction_column`, `reference_column`, `reference_separator` or `encoding`.
    Reasoning, tags and markers are cut from the captions, unless `extract` is False or a pattern.

    `metrics` are any of bleu, rouge_l, cider (these three by default), chrf, meteor and spice. With `idf`, CIDEr takes
    its document frequencies from those references, which gives a few images, or one, a meaningful score.
    """
    from capcritic.common.readers.options import Reading
    from capcritic.reward_server.evaluation.evaluator import Evaluator

    evaluator = Evaluator(metrics, tokenizer, split, idf, skip_unknown, Reading.of(**reading))
    result = evaluator.evaluate(*evaluator.pair([predictions], references))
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
