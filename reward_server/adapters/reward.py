"""What all adapters share: completions in, scores out, with the signal watched."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from capcritic.common.errors import SettingError, suggest
from capcritic.common.readers import Captions
from capcritic.common.readers.joined_references import require_separate
from capcritic.reward_server.adapters.completions import Completion, Scored, scored
from capcritic.reward_server.adapters.signal import SignalMonitor
from capcritic.reward_server.adapters.sources import LocalSource, Options, RemoteSource
from capcritic.reward_server.rewards import find_reward
from capcritic.reward_server.service.messages import ScoreRequest
from capcritic.reward_server.service.parsing import checked

OPTIONS = frozenset(each.name for each in fields(Options))


class CompletionReward:
    """Can be pickled, for trainers that score in other processes."""

    def __init__(self, source: Captions, given: Mapping[str, Any]) -> None:
        if unknown := sorted(given.keys() - OPTIONS):
            raise SettingError(f"There is no option '{unknown[0]}'. {suggest(unknown[0], OPTIONS)}")
        options = Options(**given)
        if isinstance(options.rewards, str):
            options = replace(options, rewards={options.rewards: 1.0})
        request = checked(ScoreRequest, items=[], reference_set=options.reference_set, **options.of_request)
        for name in request.rewards:
            find_reward(name)
        self.weights, self.reading, self.signal = request.rewards, options.reading, SignalMonitor()
        self._has_scored = False
        self._source: RemoteSource | LocalSource
        if isinstance(source, str) and "://" in source:
            self._source = RemoteSource(source, options)
        else:
            self._source = LocalSource(source, options)

    def score(self, completions: Sequence[Completion]) -> list[Scored]:
        items = [completion.item for completion in completions]
        # Only at the start, so that one odd row does not stop a run that is under way.
        if not self._has_scored and self.reading.reference_separator is None:
            require_separate([*{tuple(item.references) for item in items if item.references}], "The data set")
        self._has_scored = True
        results = scored(completions, self._source.score(items), self.weights)
        self.signal.see(completions, results)
        return results
