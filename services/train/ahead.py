"""Has the rewards' models read the references and photos while XE trains, so that RL finds them cached."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from threading import Event

from capcritic.common.batching import batches_by_weight, in_a_thread
from capcritic.common.errors import RewardError
from capcritic.embedder.serving.models import Models, weight_of
from capcritic.reward_server.rewards import calls
from capcritic.reward_server.rewards.base import Reward
from capcritic.reward_server.sets.caption_set import CaptionSet


@contextmanager
def reading_ahead(models: Models, rewards: Iterable[Reward], data: CaptionSet) -> Iterator[None]:
    """It gets as far as it can while the block runs."""
    is_over = Event()

    def read() -> None:
        for model, inputs in (each for reward in rewards for each in calls.recurring_inputs(reward, data)):
            for part in batches_by_weight(inputs, partial(weight_of, model), model.characters_per_slice):
                if is_over.is_set():
                    return
                models.encode(model, (), part)

    reading = in_a_thread(read)
    try:
        yield
    finally:
        is_over.set()
    with suppress(RewardError):  # RL asks again, and reports a failure that lasts.
        reading.result()
