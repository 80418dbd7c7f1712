"""The line between `capcritic train` and its learners. No torch, so that its actor starts at once."""

import io
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


class LearnerRelay:
    """Carries the learners' messages and errors to the command, and its Ctrl-C to them."""

    def __init__(self) -> None:
        self._posted: list[str | BaseException] = []
        self._stop = False

    def post(self, message: str | BaseException) -> None:
        self._posted.append(message)

    def collect(self, stop: bool) -> list[str | BaseException]:
        self._stop, posted, self._posted = stop, self._posted, []
        return posted

    def should_stop(self) -> bool:
        return self._stop


class RelayedText(io.StringIO):
    def __init__(self, relay: Any) -> None:
        super().__init__()
        self._relay = relay

    def write(self, text: str) -> int:
        self._relay.post.remote(text)
        return len(text)


def start_relay() -> Any:
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ray.remote(LearnerRelay).options(name="learner-relay", num_cpus=0, scheduling_strategy=here).remote()
