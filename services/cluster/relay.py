"""The channel between `capcritic train` and its learners. It imports no torch, so that its actor starts quickly."""

import io
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


class LearnerRelay:
    """An actor that carries the learners' messages and errors to the command, and Ctrl-C back to the learners."""

    def __init__(self) -> None:
        self._messages: list[str | BaseException] = []
        self._stop_requested = False

    def post(self, message: str | BaseException) -> None:
        """Queues a learner's message or error for the command."""
        self._messages.append(message)

    def collect(self, stop: bool) -> list[str | BaseException]:
        """Returns and clears the queued messages, and records whether the command wants the learners to stop."""
        self._stop_requested = stop
        messages = self._messages
        self._messages = []
        return messages

    def should_stop(self) -> bool:
        """Returns whether the command has asked the learners to stop."""
        return self._stop_requested


class RelayStream(io.StringIO):
    """A text stream that posts everything written to it to the relay."""

    def __init__(self, relay: Any) -> None:
        super().__init__()
        self._relay = relay

    def write(self, text: str) -> int:
        self._relay.post.remote(text)
        return len(text)


def start_relay() -> Any:
    """Starts a `LearnerRelay` actor on this process's node, and returns its handle."""
    node_id = ray.get_runtime_context().get_node_id()
    on_this_node = NodeAffinitySchedulingStrategy(node_id, soft=False)
    relay_class = ray.remote(LearnerRelay)
    return relay_class.options(name="learner-relay", num_cpus=0, scheduling_strategy=on_this_node).remote()
