"""verl's `compute_score`, for one sample and for a batch, and EasyR1's. Their keywords are the options."""

import json
from collections.abc import Iterable, Mapping
from functools import lru_cache
from os import PathLike, fspath
from threading import Lock
from typing import Any

from capcritic.common.errors import RequestError, SettingError
from capcritic.reward_server.adapters.completions import Completion, WatchedScorer
from capcritic.reward_server.rewards.needs import PROMPT

# verl adds these to the user's options when it runs a reward model too.
_VERLS_OWN = ("reward_router_address", "reward_model_tokenizer")
_starting = Lock()


def compute_score(
    data_source: Any, solution_str: str | None = None, ground_truth: Any = None, extra_info: Any = None, **options: Any
) -> Any:
    """`ground_truth` is an image's id, or a list of references. `source=` is a service's URL or a caption file.

    EasyR1 passes one argument: a record with `response` and `ground_truth`, or a list of them.
    """
    if solution_str is not None:
        return compute_score_batch([data_source], [solution_str], [ground_truth], [extra_info], **options)[0]
    records = data_source if isinstance(data_source, list | tuple) else [data_source]
    if not all(isinstance(record, Mapping) and {"response", "ground_truth"} <= record.keys() for record in records):
        raise RequestError(
            "compute_score takes verl's arguments, or EasyR1's records with 'response' and 'ground_truth'."
        )
    responses, truths = ([record[key] for record in records] for key in ("response", "ground_truth"))
    results = [
        {"overall": each.pop("score"), **each}
        for each in compute_score_batch(None, responses, truths, records, **options)
    ]
    return results if records is data_source else results[0]


def compute_score_batch(
    data_sources: Any,
    solution_strs: Iterable[str],
    ground_truths: Iterable[Any],
    extra_infos: Any = None,
    **options: Any,
) -> list[dict[str, float]]:
    """The same for a batch, in one request."""
    if not (options.keys() & {"source", "rewards"} and isinstance(options.get("source"), str | PathLike | None)):
        raise SettingError(
            "Give the service's URL, or a caption file, as `source` in the trainer's keywords for the reward."
        )
    own = {name: value for name, value in options.items() if name not in _VERLS_OWN}
    with _starting:  # verl calls from many threads at once.
        scorer = _scorer_for(json.dumps(own, default=_plain))
    pairs = zip(solution_strs, ground_truths, strict=True)
    completions = [Completion.labelled(*pair, scorer.labels, scorer.reading) for pair in pairs]
    if scorer.needed_columns:
        _add_columns(completions, scorer.needed_columns, data_sources, extra_infos)
    results = scorer.score_completions(completions)
    return [{"score": each.score, **each.logs, "tied_groups": scorer.signal.tied_share} for each in results]


def _add_columns(completions: list[Completion], names: list[str], data_sources: Any, extra_infos: Any) -> None:
    """Takes the columns from each sample's `extra_info`, which is all of a row that verl passes on."""
    for row, completion in enumerate(completions):
        fields = {} if extra_infos is None else dict(extra_infos[row] or {})
        if data_sources is not None:
            fields.setdefault("data_source", data_sources[row])
        # verl's own scripts for preparing data keep the prompt under this key.
        if "question" in fields:
            fields.setdefault(PROMPT, fields["question"])
        completion.add_columns(names, fields)


@lru_cache(16)
def _scorer_for(options_as_json: str) -> WatchedScorer:
    options = json.loads(options_as_json)
    return WatchedScorer(options.pop("source", None), **options)


def _plain(value: Any) -> Any:
    """verl's options come in OmegaConf's containers."""
    return fspath(value) if isinstance(value, PathLike) else dict(value) if isinstance(value, Mapping) else list(value)
