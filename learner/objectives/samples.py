"""Describes a few of an RL step's captions for the run's log, so that a person can see what the rewards pay for."""

import torch
from pydantic import BaseModel
from torch import Tensor

from capcritic.common.messages import AnswerItem
from capcritic.learner.policies.vocabulary import END
from capcritic.learner.rollouts.rollout import Rollout

_SAMPLES_FROM_EACH_END = 2
_ADVANTAGE_DECIMALS = 4


class TrainingSample(BaseModel):
    """One caption that was sampled in RL, with what it earned."""

    image_id: str
    caption: str
    reward: float
    """The weighted sum of the rewards."""
    rewards: dict[str, float]
    """The value of each reward before it is weighted, and of its parts."""
    advantage: float
    """The reward minus its baseline."""
    token_advantages: list[tuple[str, float]]
    """The text and the advantage of each token. The texts add up to the caption."""
    end_advantage: float | None
    """The advantage of the end token, or None if the caption was cut off at the length limit."""


def describe_samples(image_id: str, scores: AnswerItem, rollout: Rollout) -> list[TrainingSample]:
    """Returns the best and the worst captions of a scored rollout's first image, whose scores are `scores`."""
    assert scores.advantages is not None
    # A large model's rollout may have only some of the image's captions.
    rows = sorted(range(min(len(scores.rewards), len(rollout.texts))), key=lambda row: -scores.rewards[row])
    del rows[_SAMPLES_FROM_EACH_END:-_SAMPLES_FROM_EACH_END]
    advantages = _advantages_of_drawn_tokens(rollout)

    samples = []
    for row in rows:
        caption = rollout.texts[row]
        tokens = rollout.tokens[row][rollout.mask[row]].tolist()
        token_advantages = []
        end_advantage = None
        start = 0
        offsets = rollout.vocabulary.offsets(tokens)
        for token, (_, end), advantage in zip(tokens, offsets, advantages[row].tolist(), strict=False):
            rounded = round(advantage, _ADVANTAGE_DECIMALS)
            if token == END:
                end_advantage = rounded
            else:
                token_advantages.append((caption[start:end], rounded))
                start = end

        sample = TrainingSample(
            image_id=image_id,
            caption=caption,
            reward=scores.rewards[row],
            rewards={name: values[row] for name, values in scores.components.items()},
            advantage=scores.advantages[row],
            token_advantages=token_advantages,
            end_advantage=end_advantage,
        )
        samples.append(sample)
    return samples


@torch.no_grad()
def _advantages_of_drawn_tokens(rollout: Rollout) -> Tensor:
    """Returns how strongly each token that was drawn is pushed up or down.

    With credit by word, a token's own gain is in its candidate's advantage. It counts here by how far it is above the
    gain that was expected at its position.
    """
    assert rollout.advantages is not None, "The rollout has not been scored."
    if rollout.candidates is None:
        return rollout.advantages

    assert rollout.candidate_advantages is not None
    is_drawn = rollout.candidates.tokens == rollout.tokens[:, :, None]
    own_gains = (rollout.candidate_advantages * is_drawn).sum(2)
    expected_gains = (rollout.candidate_advantages * rollout.candidates.log_probs.exp()).sum(2)
    return rollout.advantages + own_gains - expected_gains
