"""The reward function for OpenRLHF. The service's `/v1/openrlhf` route shares the functions in this file."""

from collections.abc import Mapping, Sequence
from typing import Any

from capcritic.common.errors import RequestError
from capcritic.common.readers import CaptionData
from capcritic.common.readers.options import ReadOptions
from capcritic.reward_server.adapters.completion_scorer import CompletionScorer
from capcritic.reward_server.adapters.completions import (
    Completion,
    CompletionResult,
    LabelKind,
    WeakSignalMonitor,
    parse_trainer_label,
)
from capcritic.reward_server.adapters.openrlhf_query import extract_response
from capcritic.reward_server.rewards.needs import PROMPT


class OpenRlhfReward:
    """A reward function for OpenRLHF. Assign it to `reward_func` in the Python file that you give to OpenRLHF:

        reward_func = OpenRlhfReward("http://HOST:8000", rewards={"cider": 1, "chrf": 0.5})

    Args:
        source: The URL of a reward service, or references in any form that `capcritic.evaluate` takes. Give None if
            every label holds its own references.
        labels: How to read a label that is a single string: `"ids"` for an image's id, or `"references"` for the
            image's one reference.
        **options: `rewards`, and the options of `capcritic.Scorer`. docs/trainers.md lists them with their defaults.
    """

    def __init__(self, source: CaptionData | None, *, labels: LabelKind = "ids", **options: Any) -> None:
        self._scorer = CompletionScorer(source, labels, **options)

    def __call__(self, queries: Sequence[str], prompts: Sequence[str], labels: Sequence[Any]) -> dict[str, Any]:
        """Scores the response in each query.

        Args:
            queries: Each sample's prompt and response, decoded together with their special tokens.
            prompts: Each sample's prompt.
            labels: Each sample's image id, or its references, or a dict with `image_id` or `references`. A dict may
                also hold the columns that a reward of your own asks for.

        Returns:
            A dict with the rewards under both `rewards` and `scores`, and a dict of metrics under `extra_logs`. Each
            value is a number if there is one query, and otherwise a list.
        """
        completions = parse_openrlhf_queries(
            queries,
            prompts,
            labels,
            label_kind=self._scorer.label_kind,
            reading=self._scorer.reading,
            columns=self._scorer.needed_columns,
        )
        results = self._scorer.score_completions(completions)
        return build_openrlhf_reply(results, self._scorer.monitor)


def parse_openrlhf_queries(
    queries: Sequence[str],
    prompts: Sequence[str],
    labels: Sequence[Any],
    label_kind: LabelKind,
    reading: ReadOptions,
    columns: Sequence[str] = (),
) -> list[Completion]:
    """Returns each query's response, ready to be scored.

    `columns` names the columns that the rewards ask for. They come from the prompt, and from labels that are dicts.
    """
    if not len(queries) == len(prompts) == len(labels):
        raise RequestError(f"There are {len(queries)} queries, {len(prompts)} prompts and {len(labels)} labels.")

    completions = []
    for query, prompt, raw_label in zip(queries, prompts, labels, strict=True):
        response, ended = extract_response(query, prompt)
        label = parse_trainer_label(raw_label, label_kind, reading)
        completion = Completion.from_text(response, label, reading, ended=ended, prompt=prompt)
        if columns:
            label_fields = raw_label if isinstance(raw_label, Mapping) else {}
            completion.add_columns(columns, {**label_fields, PROMPT: prompt})
        completions.append(completion)
    return completions


def build_openrlhf_reply(results: Sequence[CompletionResult], monitor: WeakSignalMonitor) -> dict[str, Any]:
    """Returns the results in the form that OpenRLHF expects from a reward function."""
    rewards = _unwrap_if_single([result.score for result in results])

    extra_logs = {}
    if results:
        for name in results[0].logs:
            extra_logs[name] = _unwrap_if_single([result.logs[name] for result in results])
        extra_logs["tied_groups"] = _unwrap_if_single([monitor.tied_fraction] * len(results))
    return {"rewards": rewards, "scores": rewards, "extra_logs": extra_logs}


def _unwrap_if_single(values: list[float]) -> float | list[float]:
    """Returns a single value as a bare number, which is what OpenRLHF expects when it sends one sample."""
    return values[0] if len(values) == 1 else values
