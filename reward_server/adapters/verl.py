"""The reward functions for verl and EasyR1.

These trainers call a plain function, and pass the user's options as keywords in every call. So the scorer for each
combination of options is built once and cached.
"""

import json
from collections.abc import Iterable, Mapping
from functools import lru_cache
from os import PathLike, fspath
from threading import Lock
from typing import Any

from capcritic.common.errors import RequestError, SettingError
from capcritic.reward_server.adapters.completion_scorer import CompletionScorer
from capcritic.reward_server.adapters.completions import Completion, parse_trainer_label
from capcritic.reward_server.labels import Label
from capcritic.reward_server.rewards.needs import PROMPT

# verl adds these keywords to the user's options when it also runs a reward model.
_IGNORED_VERL_KEYWORDS = ("reward_router_address", "reward_model_tokenizer")
_MAX_CACHED_SCORERS = 16
# verl calls from many threads at once, and without a lock each of them would build its own scorer.
_scorer_cache_lock = Lock()


def compute_score(
    data_source: Any, solution_str: str | None = None, ground_truth: Any = None, extra_info: Any = None, **options: Any
) -> Any:
    """Scores one response for verl, or one or more records for EasyR1.

    Args:
        data_source: verl passes the name of the row's data set. EasyR1 passes only this argument, as a dict with
            `response` and `ground_truth`, or as a list of such dicts.
        solution_str: The model's response.
        ground_truth: The image's id, or its references, or a dict with `image_id` or `references`.
        extra_info: A dict of the row's other columns, for a reward of your own that asks for them. The prompt is its
            entry `prompt`, or else `question`.
        **options: `source` is the URL of a reward service, or the path of a file of references. It may be left out
            if you give `rewards`, and every `ground_truth` holds references. docs/trainers.md lists the other options.

    Returns:
        A dict of the reward and the metrics to log. The reward's key is `score` for verl, and `overall` for EasyR1. A
        list of EasyR1's records gets a list of such dicts.
    """
    if solution_str is not None:
        results = compute_score_batch([data_source], [solution_str], [ground_truth], [extra_info], **options)
        return results[0]
    if isinstance(data_source, list | tuple):
        return _score_easyr1_records(data_source, options)
    return _score_easyr1_records([data_source], options)[0]


def compute_score_batch(
    data_sources: Any,
    solution_strs: Iterable[str],
    ground_truths: Iterable[Any],
    extra_infos: Any = None,
    **options: Any,
) -> list[dict[str, float]]:
    """Scores a batch of responses for verl, in one request.

    Each list has an entry for each response: its data set's name, its text, its ground truth or its extra columns.
    `compute_score` describes those entries and the options.

    Returns:
        A dict for each response, with the reward under `score` and the metrics to log under other keys.
    """
    scorer = _get_scorer(options)

    completions = []
    for response, ground_truth in zip(solution_strs, ground_truths, strict=True):
        is_blank = ground_truth is None or (isinstance(ground_truth, str) and not ground_truth)
        if is_blank and not scorer.needs_an_image:
            label = Label()
        else:
            label = parse_trainer_label(ground_truth, scorer.label_kind, scorer.reading)
        completions.append(Completion.from_text(response, label, scorer.reading))
    if scorer.needed_columns:
        _add_columns(completions, scorer.needed_columns, data_sources, extra_infos)

    results = scorer.score_completions(completions)
    return [{"score": result.score, **result.logs, "tied_groups": scorer.monitor.tied_fraction} for result in results]


def _score_easyr1_records(records: list[Any] | tuple[Any, ...], options: Mapping[str, Any]) -> list[dict[str, float]]:
    for record in records:
        if not isinstance(record, Mapping) or "response" not in record or "ground_truth" not in record:
            raise RequestError(
                "compute_score takes verl's arguments, or EasyR1's records with 'response' and 'ground_truth'."
            )

    responses = [record["response"] for record in records]
    ground_truths = [record["ground_truth"] for record in records]

    results = []
    for metrics in compute_score_batch(None, responses, ground_truths, records, **options):
        reward = metrics.pop("score")
        results.append({"overall": reward, **metrics})
    return results


def _add_columns(completions: list[Completion], names: list[str], data_sources: Any, extra_infos: Any) -> None:
    """Gives each completion the named columns from its `extra_info`, since verl passes on no other part of a row."""
    for row, completion in enumerate(completions):
        row_values: dict[str, Any] = {}
        if extra_infos is not None:
            row_values.update(extra_infos[row] or {})
        if data_sources is not None:
            row_values.setdefault("data_source", data_sources[row])
        # verl's own scripts for preparing data store the prompt under this key.
        if "question" in row_values:
            row_values.setdefault(PROMPT, row_values["question"])
        completion.add_columns(names, row_values)


def _get_scorer(options: Mapping[str, Any]) -> CompletionScorer:
    """Returns the scorer for the options that the trainer passed, and builds it on first use."""
    has_source_or_rewards = "source" in options or "rewards" in options
    if not has_source_or_rewards or not isinstance(options.get("source"), str | PathLike | None):
        raise SettingError(
            "Give the service's URL, or a caption file, as `source` in the trainer's keywords for the reward."
        )

    user_options = {name: value for name, value in options.items() if name not in _IGNORED_VERL_KEYWORDS}
    # The options may hold dicts and lists, which cannot be hashed, so their JSON is the cache key.
    options_json = json.dumps(user_options, default=_to_json_type)
    with _scorer_cache_lock:
        return _build_cached_scorer(options_json)


@lru_cache(_MAX_CACHED_SCORERS)
def _build_cached_scorer(options_json: str) -> CompletionScorer:
    options = json.loads(options_json)
    source = options.pop("source", None)
    return CompletionScorer(source, **options)


def _to_json_type(value: Any) -> Any:
    """Converts a path, or one of the OmegaConf containers that hold verl's options, to a type that JSON has."""
    if isinstance(value, PathLike):
        return fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    return list(value)
