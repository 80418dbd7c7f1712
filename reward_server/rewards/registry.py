"""The rewards and metrics by name. A new one is a subclass of `Reward`, and a line in `BUILT_IN`."""

import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, create_model

from capcritic.common.errors import SettingError, suggest
from capcritic.reward_server.rewards.base import Reward
from capcritic.reward_server.rewards.bertscore import BertScore
from capcritic.reward_server.rewards.bleu import Bleu
from capcritic.reward_server.rewards.chrf import Chrf
from capcritic.reward_server.rewards.cider import Cider
from capcritic.reward_server.rewards.clipscore import ClipScore, RefClipScore
from capcritic.reward_server.rewards.critic.rewards import Critic, Entailment, SoftMatch
from capcritic.reward_server.rewards.hinge.reward import Hinge
from capcritic.reward_server.rewards.image_match import ImageMatch
from capcritic.reward_server.rewards.meteor.reward import Meteor
from capcritic.reward_server.rewards.own import Given, OwnReward, is_own, name_of_object
from capcritic.reward_server.rewards.penalties import EndingPenalty, RepetitionPenalty
from capcritic.reward_server.rewards.rouge import RougeL
from capcritic.reward_server.rewards.spice import Spice

# In the order in which scores are printed.
BUILT_IN: dict[str, Reward] = {
    **{f"bleu_{order}": Bleu(order) for order in range(1, 5)},
    "meteor": Meteor(),
    "rouge_l": RougeL(),
    "cider": Cider(),
    "spice": Spice(),
    "chrf": Chrf(),
    "bertscore": BertScore(),
    "clipscore": ClipScore(),
    "refclipscore": RefClipScore(),
    "hinge": Hinge(),
    "soft_match": SoftMatch(),
    "entailment": Entailment(),
    "critic": Critic(),
    "image_match": ImageMatch(),
    "ending_penalty": EndingPenalty(),
    "repetition_penalty": RepetitionPenalty(),
}
_DEFAULT_METRICS = ("bleu", "rouge_l", "cider")
_OTHER_NAMES = {"bleu": "bleu_4", "rouge": "rouge_l", "ciderd": "cider"}
_SPELLINGS = {name.replace("_", ""): name for name in BUILT_IN} | _OTHER_NAMES
OPTIONS = {key: each.Options.model_fields[key] for each in BUILT_IN.values() for key in each.Options.model_fields}
Weights = Mapping[Any, float] | Given | Iterable[Given]
"""Rewards with their weights, or else each with a weight of 1."""
Tables = Mapping[str, Mapping[str, Any]]
"""Settings by reward."""

if TYPE_CHECKING:
    SetTables = BaseModel
else:  # For the bodies that describe a stored set.
    _kinds = {name: each.SetSettings for name, each in BUILT_IN.items() if each.SetSettings.model_fields}
    SetTables = create_model("SetTables", **{name: (kind | None, None) for name, kind in _kinds.items()})


def canonical(name: str) -> str:
    """A built-in reward's name as it is listed, whatever its letter case, hyphens and underscores. Others stay."""
    return name if name in BUILT_IN else _SPELLINGS.get(re.sub("[-_@]", "", name.lower()), name)


def name_of(given: Given) -> str:
    return given.strip().replace(".py:", ":") if isinstance(given, str) else name_of_object(given)


def names_in(given: Given | Iterable[Given]) -> list[Given]:
    """A text may hold several names."""
    several = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return [name for each in several for name in (re.findall(r"[^,;\s]+", each) if isinstance(each, str) else [each])]


def weights_of(given: Weights) -> dict[Given, float]:
    return dict(given) if isinstance(given, Mapping) else dict.fromkeys(names_in(given), 1.0)


def built_in(name: str, role: str = "reward", table: Mapping[str, Any] | None = None) -> Reward:
    if (reward := BUILT_IN.get(canonical(name))) is None:
        own = "One of your own is named as my_module:function or my_module:Class."
        raise SettingError(f"There is no {role} {name!r:.80}. {suggest(name, BUILT_IN)} {own}")
    if reward.is_only_a_metric and role != "metric":
        raise SettingError(f"{reward.title} runs Java, so it is a metric of `capcritic evaluate`, and no reward.")
    return reward.with_settings(table or {}, name)


def find_rewards(given: Iterable[Given], tables: Tables, role: str = "reward") -> dict[str, Reward]:
    """By canonical name. A user's are imported, so `given` must never come from a request."""
    found: dict[str, Reward] = {}
    by_name = {canonical(name_of(name)): table for name, table in tables.items()}
    for each in given:
        name = canonical(name_of(each))
        if not isinstance(table := by_name.get(name, {}), Mapping):
            raise SettingError(f"The settings of {name} are a table, as in {name}.KEY=VALUE, not {table!r:.80}.")
        if name in found and not isinstance(each, str):
            raise SettingError(f"Two rewards are named {name}. Give each function or class a name of its own.")
        found[name] = OwnReward.of(each, name, table) if is_own(name) else built_in(name, role, table)
    if unused := sorted(by_name.keys() - found.keys()):
        raise SettingError(f"There are settings for {unused[0]!r:.80}, which is not among the {role}s that are named.")
    return found


def tables_among(keywords: Mapping[str, Any]) -> Tables:
    """A keyword that is named as a reward has its settings."""
    return {name: table for name, table in keywords.items() if name in BUILT_IN or is_own(name)}


def metric_names(given: Given | Iterable[Given] | None) -> list[Given]:
    """In the usual order. As a metric, `bleu` stands for all four."""
    names = names_in(_DEFAULT_METRICS if given is None else given)
    if not names:
        raise SettingError(f"No metric is named. Choose from: {', '.join(BUILT_IN)}.")
    ours = {canonical(name) for name in names if isinstance(name, str)}
    ours |= {name for name in BUILT_IN if name.startswith("bleu") and "bleu" in map(str.lower, map(str, names))}
    return [*(name for name in BUILT_IN if name in ours), *(n for n in names if canonical(name_of(n)) not in BUILT_IN)]


def set_tables(rewards: Mapping[str, Reward]) -> dict[str, dict[str, Any]]:
    """What a set that is stored for these rewards records. It records the defaults of the others."""
    held = {name: rewards.get(name, each) for name, each in BUILT_IN.items() if name in SetTables.model_fields}
    return {name: each.settings.model_dump(include={*each.SetSettings.model_fields}) for name, each in held.items()}


def training_options(names: Iterable[str]) -> dict[str, Any]:
    """Returns the request options that these built-in rewards take in training, in place of their defaults."""
    options: dict[str, Any] = {}
    for name in names:
        if not is_own(name):
            options.update(built_in(name).options_in_training)
    return options
