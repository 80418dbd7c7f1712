"""capcritic's public Python interface. Names that are not exported here may change in any release."""

import warnings
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from importlib import import_module
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any, Literal, overload

from capcritic.common.errors import CapcriticError, CapcriticWarning, DataError, format_name_list, needs_extra

if TYPE_CHECKING:
    from capcritic.accumulator import Accumulator
    from capcritic.common.explanations import Excerpt, Explanation
    from capcritic.common.readers import CaptionData
    from capcritic.common.settings import Settings
    from capcritic.embedder.serving.models import Model
    from capcritic.learner.inference import PhotoCaptioner
    from capcritic.learner.policies.user_base import Captioner as Captioner
    from capcritic.learner.policies.vocabulary import Vocabulary as Vocabulary
    from capcritic.learner.user_captioner import CaptionerSpec
    from capcritic.reward_server.evaluation.bootstrap import Comparison
    from capcritic.reward_server.evaluation.evaluator import Evaluation, Evaluator
    from capcritic.reward_server.rewards.base import Reward, Scores
    from capcritic.reward_server.rewards.batch import Batch
    from capcritic.reward_server.rewards.registry import Weights
    from capcritic.reward_server.rewards.traits import Traits
    from capcritic.reward_server.rewards.user_rewards import RewardSpec
    from capcritic.reward_server.scorer import Scorer
    from capcritic.services.train.dry_run import DryRun
    from capcritic.services.train.run import Run

# `Captioner` and `Vocabulary` are public too. They are not listed, so that `import *` works without torch.
__all__ = [
    "Accumulator",
    "Batch",
    "CapcriticError",
    "CapcriticWarning",
    "Excerpt",
    "Explanation",
    "Model",
    "Reward",
    "Scorer",
    "Scores",
    "Settings",
    "Traits",
    "__version__",
    "compare",
    "evaluate",
    "load_captioner",
    "train",
]
__version__: str
# The module that defines each exported class. It is imported on first use, so that a command starts quickly.
_MODULES = {
    "Accumulator": "accumulator",
    "Batch": "reward_server.rewards.batch",
    "Captioner": "learner.policies.user_base",
    "Excerpt": "common.explanations",
    "Explanation": "common.explanations",
    "Model": "embedder.serving.models",
    "Reward": "reward_server.rewards.base",
    "Scorer": "reward_server.scorer",
    "Scores": "reward_server.rewards.base",
    "Settings": "common.settings",
    "Traits": "reward_server.rewards.traits",
    "Vocabulary": "learner.policies.vocabulary",
}
_NEED_TORCH = frozenset({"Captioner", "Vocabulary"})
_EVALUATOR_KEYWORDS = frozenset({"device", "tokenizer", "split", "idf", "skip_unknown", "images"})


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs_extra("train") if name in _NEED_TORCH else nullcontext():
        module = import_module(f"{__name__}.{_MODULES[name]}")
    return getattr(module, name)


def evaluate(
    predictions: "CaptionData",
    references: "CaptionData | None" = None,
    *,
    metrics: "RewardSpec | Iterable[RewardSpec] | None" = None,
    tokenizer: str = "auto",
    split: str | None = None,
    idf: "CaptionData | None" = None,
    skip_unknown: bool = False,
    **options: Any,
) -> "Evaluation":
    """Scores one raw caption per image, as pycocoevalcap does.

    The result has `scores`, `per_image` and `signature`. Its `example` shows one image as it was scored.

    `predictions`, `references` and `idf` may each be a path, a dict from image id to captions, a list of records such
    as `{"image_id": 42, "caption": "a dog"}`, a DataFrame, a Series or a `datasets` object. The first two may also be
    plain lists in the same order. If an input could be read in two ways, the error names the keyword that settles it:
    `id_column`, `photo_column`, `prediction_column`, `reference_column`, `reference_separator`, `where`, `line_ids` or
    `encoding`. A column may be a path into nested records. Prompts, reasoning, chatty wrappers and special tokens are
    removed from the captions, unless `extract` says otherwise.

    `metrics` are bleu, rouge_l and cider by default. They may also be meteor, spice, or any reward, including your own.
    With `idf`, CIDEr takes its document frequencies from those references, which makes the score of a few images, or
    of one, meaningful. `images` gives the photos, and `device` is where any models run. A keyword with the name of a
    reward gives that reward's settings, as in `hinge={"margin": 0.5}`. Leave `references` out if no metric needs them,
    as with `fact_check`.
    """
    evaluator = _make_evaluator(
        metrics, tokenizer=tokenizer, split=split, idf=idf, skip_unknown=skip_unknown, **options
    )
    return _evaluate_with(evaluator, predictions, references)


def compare(
    a: "CaptionData",
    b: "CaptionData",
    references: "CaptionData | None" = None,
    *,
    resamples: int = 1000,
    seed: int = 0,
    **options: Any,
) -> "Comparison":
    """Tests whether system B scores differently from system A, by a paired bootstrap over the images that they share.

    It takes the options of `evaluate`. `prediction_column` may be a pair of names, A's and then B's. If both systems
    are in one table, give that table as both `a` and `b`, and as `system_column` the column that names the system.
    """
    from capcritic.reward_server.evaluation.standings import compute_standings

    system_column = options.pop("system_column", None)
    prediction_columns = options.get("prediction_column")
    if not isinstance(prediction_columns, list | tuple):
        prediction_columns = ()
    evaluator = _make_evaluator(**options)

    if system_column:
        systems = evaluator.split_by_system([a, b], system_column)
        if len(systems) != 2:
            raise DataError(
                f"compare takes two systems, and there are {format_name_list([*systems])}. Choose two with where=."
            )
        a, b = systems.values()

    paired_a, paired_b = evaluator.pair([a, b], references, prediction_columns)
    standings = compute_standings(evaluator, {"A": paired_a, "B": paired_b}, resamples, seed)
    result = standings.to_comparison(evaluator)
    _warn(result.warnings)
    return result


@overload
def train(
    data: str | PathLike[str] | None = None,
    *,
    out: str | PathLike[str],
    dry_run: Literal[False] = False,
    rewards: "Weights | None" = None,
    settings: Mapping[str, Any] | Iterable[str] = (),
    **options: Any,
) -> "Run": ...


@overload
def train(
    data: str | PathLike[str] | None = None,
    *,
    out: str | PathLike[str] | None = None,
    dry_run: Literal[True],
    rewards: "Weights | None" = None,
    settings: Mapping[str, Any] | Iterable[str] = (),
    **options: Any,
) -> "DryRun": ...


def train(
    data: str | PathLike[str] | None = None,
    *,
    out: str | PathLike[str] | None = None,
    dry_run: bool = False,
    rewards: "Weights | None" = None,
    settings: Mapping[str, Any] | Iterable[str] = (),
    **options: Any,
) -> "Run | DryRun":
    """Trains a captioner with cross-entropy and then with REINFORCE. The same call resumes a run that was stopped.

    `out` is the run's folder. `rewards` maps each reward, given as a name, a function or a `Reward`, to its weight.
    `settings` changes the recipe, as in `{"rl.steps": 500}`. The other options are those of `capcritic train`, with
    `start` for `--from` and `backend` for `--rewards`. The run that is returned has `scores`, `report` and `captioner`.

    `model` is a transformers model to fine-tune, or a captioner of your own: a subclass of `Captioner`, its name as
    `"module:Class"`, or an instance, whose vocabulary and weights the run then starts from.

    `log_to` names a tracker: `"wandb"`, `"mlflow"` or `"trackio"`. `callback` is called with each entry of the run's
    log, which has `stage`, `step`, `metrics` and `samples`.

    With `dry_run=True`, nothing is trained and `out` is optional. The result then has the resolved `recipe` and the
    `sources` of its values, and it prints as a TOML file that can be given as `recipe`.
    """
    from capcritic.common.settings import validate_settings
    from capcritic.services.options import TrainOptions

    options.update(data=data, out=out, dry_run=dry_run, rewards=rewards, settings=settings)
    train_options = validate_settings(TrainOptions, options, "the call of train")
    with needs_extra("train"):
        from capcritic.services.train import launch

    if train_options.dry_run:
        return launch.dry_run(train_options)
    return launch.train(train_options)


def load_captioner(
    path: str | PathLike[str], *, device: str = "auto", model: "CaptionerSpec | None" = None, prompt: str | None = None
) -> "PhotoCaptioner":
    """Loads a model to caption photos with: a run's best model, a model folder, or a transformers model as it is.

    If a captioner of your own was trained, give its class or `"module:Class"` as `model`. The name that is stored in
    the folder is never imported, since a folder may come from anyone. `prompt` replaces a pretrained model's prompt.
    """
    with needs_extra("train"):
        from capcritic.embedder.devices import choose_device
        from capcritic.learner.inference import PhotoCaptioner
        from capcritic.services.captioning.loading import load_for_captioning

    chosen_device = choose_device(device)
    return PhotoCaptioner(load_for_captioning(fspath(path), model, prompt), chosen_device)


def _make_evaluator(metrics: Any = None, **options: Any) -> "Evaluator":
    """Builds an evaluator from keywords, each of which is for a reward, for the evaluator itself or for the readers."""
    from capcritic.common.readers.options import ReadOptions
    from capcritic.reward_server.evaluation.evaluator import Evaluator
    from capcritic.reward_server.rewards.registry import settings_tables_in_keywords

    reward_tables = settings_tables_in_keywords(options)
    evaluator_keywords = {}
    reading_keywords = {}
    for name, value in options.items():
        if name in _EVALUATOR_KEYWORDS:
            evaluator_keywords[name] = value
        elif name not in reward_tables:
            reading_keywords[name] = value

    return Evaluator.from_metrics(
        metrics, reward_tables, reading=ReadOptions.from_keywords(**reading_keywords), **evaluator_keywords
    )


def _evaluate_with(
    evaluator: "Evaluator", predictions: "CaptionData", references: "CaptionData | None"
) -> "Evaluation":
    paired = evaluator.pair([predictions], references)[0]
    result = evaluator.evaluate(paired)
    _warn(result.warnings, stacklevel=4)
    return result


def _warn(messages: Iterable[str], stacklevel: int = 3) -> None:
    for message in messages:
        warnings.warn(message, CapcriticWarning, stacklevel=stacklevel)
