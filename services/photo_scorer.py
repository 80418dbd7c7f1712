"""Builds the scorer of the commands that have a photo for each caption, and no references."""

from collections.abc import Sequence

from capcritic.common.errors import SettingError
from capcritic.common.settings import with_overrides_applied
from capcritic.reward_server.rewards.default import DEFAULT_WITHOUT_REFERENCES
from capcritic.reward_server.rewards.registry import find_rewards, parse_added_reward
from capcritic.reward_server.scorer import Scorer


def photo_scorer(rewards: Sequence[str] | None, overrides: Sequence[str] | None, device: str) -> Scorer:
    """Returns a scorer for the flags `--reward NAME[=WEIGHT]` and `--set`. It scores each text just as it is."""
    weights = dict(map(parse_added_reward, rewards or [DEFAULT_WITHOUT_REFERENCES]))
    tables = with_overrides_applied({}, overrides or ())
    for name, reward in find_rewards(weights, tables).items():
        if set(reward.needs) - {"photo"}:
            raise SettingError(
                f"{name} needs more than the photo ({', '.join(reward.needs)}). "
                "Use fact_check, image_match, rubric or a reward of your own."
            )
    return Scorer(rewards=weights, device=device, extract=False, **tables)
