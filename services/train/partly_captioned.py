"""Scores a batch in which only some photos have references."""

from collections.abc import Collection, Mapping
from concurrent.futures import Future
from dataclasses import dataclass

from capcritic.common.batching import run_in_daemon_thread
from capcritic.common.messages import RewardBackend, ScoreAnswer, ScoreRequest
from capcritic.reward_server.rewards.base import Reward, needs_references
from capcritic.reward_server.rewards.registry import canonical_name, has_fixed_needs


def rewards_without_references(rewards: Mapping[str, Reward], weights: Mapping[str, float]) -> dict[str, Reward]:
    """Returns the rewards that an uncaptioned photo is trained on.

    The result is empty if the built-in penalties are all that is left of a mix of rewards, since penalties alone reward
    saying little.
    """
    trained_names = {canonical_name(name) for name, weight in weights.items() if weight}
    usable = {}
    for name, reward in rewards.items():
        if name in trained_names and not needs_references(reward) and "image_vectors" not in reward.needs:
            usable[name] = reward

    judges_content = any(not has_fixed_needs(name) or "photo" in reward.needs for name, reward in usable.items())
    if judges_content or usable.keys() == trained_names:
        return usable
    return {}


@dataclass(frozen=True)
class PartlyCaptionedRewards:
    """Sends the uncaptioned photos' items to their own set, with the rewards that need no references.

    An advantage compares the captions of one photo, so it does not matter that captioned and uncaptioned photos have
    different rewards.
    """

    backend: RewardBackend
    uncaptioned_ids: Collection[str]
    uncaptioned_set: str
    reward_names: Collection[str]

    def submit(self, request: ScoreRequest) -> Future[ScoreAnswer]:
        captioned = [item for item in request.items if item.image_id not in self.uncaptioned_ids]
        uncaptioned = [item for item in request.items if item.image_id in self.uncaptioned_ids]
        if not uncaptioned:
            return self.backend.submit(request)
        weights = {
            name: weight for name, weight in request.rewards.items() if canonical_name(name) in self.reward_names
        }
        changes = {"items": uncaptioned, "reference_set": self.uncaptioned_set, "rewards": weights}
        without_references = self.backend.submit(request.model_copy(update=changes))
        if not captioned:
            return without_references
        with_references = self.backend.submit(request.model_copy(update={"items": captioned}))

        def in_the_requests_order() -> ScoreAnswer:
            answer = with_references.result()
            captioned_answers = iter(answer.items)
            uncaptioned_answers = iter(without_references.result().items)
            items = []
            for item in request.items:
                is_uncaptioned = item.image_id in self.uncaptioned_ids
                items.append(next(uncaptioned_answers if is_uncaptioned else captioned_answers))
            return answer.model_copy(update={"items": items})

        return run_in_daemon_thread(in_the_requests_order)
