"""Divides a reward's settings between a server and each of its stored reference sets."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from capcritic.common.settings import validate_settings
from capcritic.embedder.questions.models import CONNECTION_KEYS, ConnectionSettings
from capcritic.reward_server.rewards.base import Reward, get_user_code
from capcritic.reward_server.rewards.calls import attribute_errors_to
from capcritic.reward_server.rewards.protocols import HasSetSettings


def with_settings(reward: Reward, table: Mapping[str, Any], name: str) -> Reward:
    """Returns a copy of the reward with the settings in `table`. Error messages call the reward `name`."""
    if not table:
        return reward
    settings = validate_settings(reward.Settings, {**dict(reward.settings), **table}, name)
    with attribute_errors_to(name):
        changed = type(reward)(**dict(settings))
    user_code = get_user_code(reward)
    if user_code:
        changed._user_code = replace(user_code, table={**user_code.table, **table})
    return changed


def set_setting_names(reward: Reward) -> set[str]:
    """Returns the names of the settings that each stored set chooses for itself."""
    return set(reward.SetSettings.model_fields) if isinstance(reward, HasSetSettings) else set()


def server_settings(reward: Reward) -> dict[str, Any]:
    """Returns the settings that no set can change. How the server reaches a judge is not its clients' business."""
    hidden_names = set_setting_names(reward)
    if isinstance(reward.settings, ConnectionSettings):
        hidden_names |= CONNECTION_KEYS
    return reward.settings.model_dump(mode="json", exclude=hidden_names)
