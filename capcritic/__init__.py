"""capcritic's public Python interface. Names that are not exported here may change in any release."""

import warnings
from collections.abc import Iterable, Mapping
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from capcritic.common.errors import CapcriticError, CapcriticWarning, DataError, listed, needs_extra

if TYPE_CHECKING:
    from capcritic.accumulator import Accumulator
    from capcritic.common.readers import Captions
    from capcritic.common.settings import Settings
    from capcritic.embedder.serving.models import Model
    from capcritic.learner.inference import PhotoCaptioner
    from capcritic.reward_server.evaluation.bootstrap import Comparison
    from capcritic.reward_server.evaluation.evaluator import Evaluation, Evaluator
    from capcritic.reward_server.rewards.base import Batch, Reward
    from capcritic.reward_server.rewards.own import Given
    from capcritic.reward_server.rewards.registry import Weights
    from capcritic.reward_server.scorer import Scorer
    from capcritic.services.train.run import Run

__all__ = [
    "Accumulator",
    "Batch",
    "CapcriticError",
    "CapcriticWarning",
    "Model",
    "Reward",
    "Scorer",
    "Settings",
    "__version__",
    "compare",
    "evaluate",
    "load_captioner",
    "train",
]
__version__: str
# Imported when first used, so that a command starts quickly.
_MODULES = {
    **dict.fromkeys(("Batch", "Reward"), "reward_server.rewards.base"),
    "Accumulator": "accumulator",
    "Model": "embedder.serving.models",
    "Scorer": "reward_server.scorer",
    "Settings": "common.settings",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def evaluate(
    predictions: "Captions",
    references: "Captions",
    *,
    metrics: "Given | Iterable[Given] | None" = None,
    tokenizer: str = "auto",
    split: str | None = None,
    idf: "Captions | None" = None,
    skip_unknown: bool = False,
    **options: Any,
) -> "Evaluation":
    """Score one raw caption per image as pycocoevalcap does. The result has `scores`, `per_image` and `signature`.

    `predictions`, `references` and `idf` are each a path, a dict from id to captions, a list of records such as
    `{"image_id": 42, "caption": "a dog"}`, a DataFrame, a Series or a `datasets` object. Or the first two are plain
    lists in the same order. Where they could be read in two ways, the error names the keyword that settles it:
    `id_column`, `photo_column`, `prediction_column`, `reference_column`, `reference_separator`, `where`, `line_ids` or
    `encoding`. A column may be a path into the records. Prompts, reasoning, wrappers and markers are cut from the
    captions, unless `extract` says otherwise. The result's `example` shows one image as it was scored.

    `metrics` are bleu, rouge_l and cider by default. They may be meteor, spice, or any reward, your own too. With
    `idf`, CIDEr takes its document frequencies from those references, which gives a few images, or one, a meaningful
    score. `images` has the photos, `device` runs any models, and a keyword that is named as a reward has its settings.
    """
    evaluator = _evaluator(metrics, tokenizer=tokenizer, split=split, idf=idf, skip_unknown=skip_unknown, **options)
    result = evaluator.evaluate(evaluator.pair([predictions], references)[0])
    _warn(result.warnings)
    return result


def compare(
    a: "Captions", b: "Captions", references: "Captions", *, resamples: int = 1000, seed: int = 0, **options: Any
) -> "Comparison":
    """Tell whether B's captions score differently from A's, by a paired bootstrap over the images that they share.

    The options are `evaluate`'s. `prediction_column` may be a pair of names, A's and B's. With
    `system_column`, `a` and `b` are the same table, and that column names the two systems in it.
    """
    from capcritic.reward_server.evaluation.standings import standings_of

    system_column = options.pop("system_column", None)
    columns = options.get("prediction_column")
    evaluator = _evaluator(**options)
    if system_column:
        systems = evaluator.systems_in([a, b], system_column)
        if len(systems) != 2:
            raise DataError(f"compare takes two systems, and there are {listed([*systems])}. Choose two with where=.")
        a, b = systems.values()
    first, second = evaluator.pair([a, b], references, columns if isinstance(columns, list | tuple) else ())
    result = standings_of(evaluator, {"A": first, "B": second}, resamples, seed).of_two(evaluator)
    _warn(result.warnings)
    return result


def train(
    data: str | PathLike[str] | None = None,
    *,
    out: str | PathLike[str],
    rewards: "Weights | None" = None,
    settings: Mapping[str, Any] | Iterable[str] = (),
    **options: Any,
) -> "Run":
    """Train a captioner with cross-entropy, then with REINFORCE. The same call resumes a run that was stopped.

    `rewards` are weights by name, function or `Reward`, and `settings` are the recipe's, as in `{"rl.steps": 500}`. The
    options are those of `capcritic train`, with `start` for `--from` and `backend` for `--rewards`. The run that it
    returns has `scores`, `report` and `captioner`.
    """
    from capcritic.common.settings import validated
    from capcritic.services.options import TrainOptions

    options |= {"data": data, "out": out, "rewards": rewards, "settings": settings}
    given = validated(TrainOptions, options, "the call of train")
    with needs_extra("train"):
        from capcritic.services.train import launch

    return launch.train(given)


def load_captioner(path: str | PathLike[str], *, device: str = "auto") -> "PhotoCaptioner":
    """Load a model folder, or the best model of a run folder, to caption photos with."""
    with needs_extra("train"):
        from capcritic.embedder.devices import choose_device
        from capcritic.learner.inference import PhotoCaptioner
        from capcritic.learner.saved_model import SavedModel, find_model

    return PhotoCaptioner(SavedModel.load(find_model(Path(path))), choose_device(device))


def _evaluator(metrics: Any = None, **options: Any) -> "Evaluator":
    from capcritic.common.readers.options import Reading
    from capcritic.reward_server.evaluation.evaluator import Evaluator
    from capcritic.reward_server.rewards.registry import tables_among

    names, tables = {"device", "tokenizer", "split", "idf", "skip_unknown", "images"}, tables_among(options)
    reading = Reading.of(**{name: options[name] for name in options.keys() - tables - names})
    return Evaluator.of(metrics, tables, reading=reading, **{name: options[name] for name in names & options.keys()})


def _warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, CapcriticWarning, stacklevel=3)
