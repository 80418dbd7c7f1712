"""Loads a user's own rewards. Once loaded, they are ordinary `Reward` objects.

They travel with the sets that are prepared for them, so no request can make a server load one.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from capcritic.common.errors import RewardCodeError, SettingError, suggest
from capcritic.common.user_source import ModuleSource, digest_of_source, is_import_name
from capcritic.reward_server.rewards.base import Reward, UserCode
from capcritic.reward_server.rewards.calls import attribute_errors_to
from capcritic.reward_server.rewards.functions import FunctionReward
from capcritic.reward_server.rewards.needs import COLUMN_PREFIX, NEEDS
from capcritic.reward_server.rewards.traits import Traits, get_traits

RewardSpec = str | Reward | type[Reward] | Callable[..., Any]
"""A reward as a user gives it: by name, or as an instance, a class or a function."""


def is_user_reward(name: str) -> bool:
    """Returns whether the name has the form `module:name`, which only users' rewards have."""
    return is_import_name(name)


def name_of_object(reward: object) -> str:
    """Returns `module:name` for a reward that was given as an instance, a class or a function."""
    if not _can_be_a_reward(reward):
        raise SettingError(f"A reward is a name, a function or a `capcritic.Reward`, not {reward!r:.80}.")
    definition = _definition_of(reward)
    identifier = re.sub(r"[^0-9A-Za-z_]", "", definition.__name__) or "reward"
    return f"{definition.__module__}:{identifier}"


def load_user_reward(reward: RewardSpec, name: str, table: Mapping[str, Any]) -> Reward:
    """Returns the reward with the settings in `table`. A reward that is given by name is imported."""
    if not isinstance(reward, str):
        return _load(reward, name, table)
    with attribute_errors_to(name):
        source = ModuleSource.find(name)
    return _load(source, name, table)


def _load(origin: Any, name: str, table: Mapping[str, Any]) -> Reward:
    """Makes the reward from a module's source or from an object. Unpickling a user's reward calls this too."""
    with attribute_errors_to(name):
        if isinstance(origin, ModuleSource):
            definition = _find_in_module(origin, name)
            digest = digest_of_source(origin.text)
            module = None
        else:
            definition = origin
            digest = digest_of_source(_source_code_of(origin))
            module = _definition_of(origin).__module__
        reward = _instantiate(definition, name, table)
        _check_declarations(reward, name)

    reload = None if isinstance(origin, Reward) else partial(_load, origin, name)
    reward._user_code = UserCode(name, digest, module, dict(table), reload)
    return reward


def _find_in_module(source: ModuleSource, name: str) -> Any:
    attribute = name.partition(":")[2]
    definition = getattr(source.run_once(), attribute, None)
    if not _can_be_a_reward(definition):
        raise RewardCodeError(f"{source.path} has no function or class '{attribute}'.")
    return definition


def _instantiate(definition: Any, name: str, table: Mapping[str, Any]) -> Reward:
    if isinstance(definition, Reward):
        current = definition.settings.model_dump(mode="json")
        if {**current, **table} == current:
            return definition
        return type(definition)(**{**dict(definition.settings), **table})
    if isinstance(definition, type) and issubclass(definition, Reward):
        return definition(**table)
    if isinstance(definition, type) or table:
        raise SettingError(f"{name} is a class or is given settings, so it must be a subclass of capcritic.Reward.")
    return FunctionReward(definition, name)


def _check_declarations(reward: Reward, name: str) -> None:
    """Raises if something that the reward declares would otherwise be ignored, or fail much later."""
    if isinstance(reward.needs, str):
        # It is easy to forget the comma in `needs = ("photo",)`.
        vars(reward)["needs"] = (reward.needs,)
    for need in reward.needs:
        if need not in NEEDS and not str(need).startswith(COLUMN_PREFIX):
            raise SettingError(
                f"The reward {name} needs {need!r}, which is unknown. {suggest(str(need), NEEDS)} "
                f"A column of the data is named as '{COLUMN_PREFIX}NAME'."
            )
    if hasattr(reward, "statistics") != hasattr(reward, "from_statistics") and _has_a_corpus_method(reward):
        raise SettingError(f"To be a corpus metric, {name} must define both statistics and from_statistics.")
    if not isinstance(get_traits(reward), Traits):
        raise SettingError(f"The attribute `traits` of {name} must be a capcritic.Traits.")


def _has_a_corpus_method(reward: Reward) -> bool:
    return callable(getattr(reward, "statistics", None)) or callable(getattr(reward, "from_statistics", None))


def _can_be_a_reward(candidate: object) -> bool:
    return callable(candidate) or isinstance(candidate, Reward)


def _definition_of(reward: Any) -> Any:
    """Returns the function or class behind an instance or a `functools.partial`."""
    unwrapped = getattr(reward, "func", reward)
    return unwrapped if hasattr(unwrapped, "__name__") else type(unwrapped)


def _source_code_of(reward: object) -> bytes:
    try:
        source = inspect.getsource(_definition_of(reward))
    except (OSError, TypeError):
        # Python keeps no source of what was typed at its prompt.
        return b""
    partial_keywords = getattr(reward, "keywords", "")
    return (source + repr(partial_keywords)).encode()
