"""The back end that computes rewards in the caller's own process."""

from collections.abc import Callable
from concurrent.futures import Future

from capcritic.common.errors import RewardError
from capcritic.common.messages import ScoreAnswer, ScoreRequest
from capcritic.embedder.serving.models import Models
from capcritic.reward_server.backends.shared import find_requested_set
from capcritic.reward_server.scoring.answers import score
from capcritic.reward_server.scoring.prepared_set import PreparedSet


class InlineRewards:
    """Scores each request in the thread that submits it."""

    is_in_this_process = True

    def __init__(self, models: Models) -> None:
        self.models = models
        self._sets: dict[str, PreparedSet] = {}

    def scorer_for(self, prepared: PreparedSet) -> Callable[[ScoreRequest], ScoreAnswer]:
        """Returns a function that scores any request against this reference set."""
        return lambda request: score(request, prepared, self.models)

    def check(self) -> None:
        """Does nothing, because this back end has no other process whose health could be checked."""

    def add(self, prepared: PreparedSet) -> str:
        """Makes a reference set available to `submit`, and returns the name that requests must use for it."""
        self._sets[prepared.name] = prepared
        return prepared.name

    def submit(self, request: ScoreRequest) -> Future[ScoreAnswer]:
        """Scores the request at once, and returns a future that already holds the answer or the `RewardError`."""
        future: Future[ScoreAnswer] = Future()
        try:
            prepared = find_requested_set(self._sets, request)
            future.set_result(score(request, prepared, self.models))
        except RewardError as error:
            future.set_exception(error)
        return future
