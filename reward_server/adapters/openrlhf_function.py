"""A `reward_func` for the Python file that OpenRLHF takes in place of a URL."""

from collections.abc import Sequence
from typing import Any

from capcritic.common.readers import Captions
from capcritic.reward_server.adapters.completions import Labels, require_labels
from capcritic.reward_server.adapters.openrlhf import completions_of, reply_of
from capcritic.reward_server.adapters.reward import CompletionReward


class OpenRlhfReward:
    """`source` is a service's URL, or references as `capcritic.evaluate` takes them. See docs/trainers.md."""

    def __init__(self, source: Captions, *, labels: Labels = "ids", **options: Any) -> None:
        self._labels, self._reward = require_labels(labels), CompletionReward(source, options)

    def __call__(self, queries: Sequence[str], prompts: Sequence[str], labels: Sequence[Any]) -> dict[str, Any]:
        completions = completions_of(queries, prompts, labels, self._labels, self._reward.reading)
        return reply_of(self._reward.score(completions), self._reward.signal)
