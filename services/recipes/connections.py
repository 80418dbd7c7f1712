"""Keeps a judge's address out of what a run takes from stored files, which may have come from anyone.

A run stores its judge's URL as a record. But only a URL that the command itself names is ever contacted, or is sent an
API key. That also lets a run resume after its judge has moved.
"""

from collections.abc import Collection

from capcritic.common.errors import SettingError
from capcritic.embedder.questions.models import CONNECTION_KEYS, ConnectionSettings
from capcritic.reward_server.rewards.registry import BUILT_IN, canonical_name
from capcritic.services.recipes.schema import Recipe

_JUDGED_REWARDS = [name for name, reward in BUILT_IN.items() if isinstance(reward.settings, ConnectionSettings)]
CONNECTION_SETTINGS = frozenset(f"{name}.{key}" for name in _JUDGED_REWARDS for key in CONNECTION_KEYS)
"""The dotted keys of the settings that say how to reach a judge."""


def with_connections_of(named: Recipe, stored: Recipe) -> Recipe:
    """Returns the stored recipe, with the connection settings of the recipe that the command names."""
    tables = {}
    for name in _JUDGED_REWARDS:
        connection = getattr(named, name).model_dump(include=CONNECTION_KEYS)
        tables[name] = getattr(stored, name).model_copy(update=connection)
    return stored.model_copy(update=tables)


def require_named_urls(stored: Recipe, recipe: Recipe, given_keys: Collection[str], owner: str) -> None:
    """Raises `SettingError` if a reward's judge was on a server, and the command does not say where it is now.

    `given_keys` are the settings that the user gave, and `owner` is what the message calls the stored recipe's run.
    """
    used_names = {canonical_name(name) for name in [*recipe.rl.rewards, *recipe.report.rewards]}
    for name in _JUDGED_REWARDS:
        stored_url = getattr(stored, name).url
        if name in used_names and stored_url and f"{name}.url" not in given_keys:
            raise SettingError(
                f"{owner} was trained with a judge at {stored_url}, which this command does not name, so it was not "
                f"contacted. Add --set {name}.url=URL, or --set {name}.url=none for a local judge."
            )
