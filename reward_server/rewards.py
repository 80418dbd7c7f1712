"""The rewards by name. A new one is a class with a `score` method and a line in `REWARDS`."""

from capcritic.common.errors import RequestError, suggest
from capcritic.reward_server.hinge.reward import HingeReward
from capcritic.reward_server.hinge.settings import HINGE
from capcritic.reward_server.ngram_rewards import NGRAM_REWARDS, Reward
from capcritic.reward_server.penalties import EndingPenalty, RepetitionPenalty

REWARDS: dict[str, Reward] = {
    **NGRAM_REWARDS,
    HINGE: HingeReward(),
    "ending_penalty": EndingPenalty(),
    "repetition_penalty": RepetitionPenalty(),
}
_OTHER_NAMES = {"bleu": "bleu_4", "rouge": "rouge_l"}


def find_reward(name: str) -> Reward:
    known = _OTHER_NAMES.get(name, name)
    if known not in REWARDS:
        raise RequestError(f"There is no reward '{name}'. {suggest(name, REWARDS)}")
    return REWARDS[known]
