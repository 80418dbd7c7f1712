"""Runs the rewards' models on the references and photos while XE trains, so that RL finds the outputs cached."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import Event

from capcritic.common.batching import batches_by_weight, run_in_daemon_thread
from capcritic.common.errors import RewardCodeError, RewardError
from capcritic.embedder.serving.models import Models, slice_cost
from capcritic.reward_server.rewards import calls
from capcritic.reward_server.rewards.base import Reward
from capcritic.reward_server.sets.caption_set import CaptionSet


@contextmanager
def prefetch_recurring_inputs(models: Models, rewards: Iterable[Reward], data: CaptionSet) -> Iterator[None]:
    """Encodes the rewards' recurring inputs in a background thread, until all are encoded or the block ends."""
    should_stop = Event()

    def read() -> None:
        for reward in rewards:
            for model, inputs in calls.recurring_inputs(reward, data):
                for batch in batches_by_weight(inputs, partial(slice_cost, model), model.characters_per_slice):
                    if should_stop.is_set():
                        return
                    models.encode(model, (), batch)

    reading = run_in_daemon_thread(read)
    try:
        yield
    finally:
        should_stop.set()
    try:
        reading.result()
    except RewardCodeError:
        raise
    except RewardError:
        # RL will ask the models again, and report a failure that lasts.
        pass
