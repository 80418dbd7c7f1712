"""The rewards and metrics by name. To add a reward, subclass `Reward` and add a line to `BUILT_IN`."""

import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, create_model

from capcritic.common.errors import SettingError, suggest
from capcritic.reward_server.rewards.base import Reward
from capcritic.reward_server.rewards.bertscore import BertScore
from capcritic.reward_server.rewards.bleu import Bleu
from capcritic.reward_server.rewards.caption_qa import CaptionQa
from capcritic.reward_server.rewards.chair.reward import Chair
from capcritic.reward_server.rewards.chrf import Chrf
from capcritic.reward_server.rewards.cider import Cider
from capcritic.reward_server.rewards.clipscore import ClipScore, RefClipScore
from capcritic.reward_server.rewards.critic.rewards import Critic, Entailment, SoftMatch
from capcritic.reward_server.rewards.fact_check.reward import FactCheck
from capcritic.reward_server.rewards.hinge.reward import Hinge
from capcritic.reward_server.rewards.image_match import ImageMatch
from capcritic.reward_server.rewards.meteor.reward import Meteor
from capcritic.reward_server.rewards.penalties import EndingPenalty, RepetitionPenalty
from capcritic.reward_server.rewards.protocols import HasSetSettings
from capcritic.reward_server.rewards.request_options import TRAINING_COVERAGE_WEIGHT, RequestOptions
from capcritic.reward_server.rewards.rouge import RougeL
from capcritic.reward_server.rewards.rubric import Rubric
from capcritic.reward_server.rewards.settings import set_setting_names, with_settings
from capcritic.reward_server.rewards.spice import Spice
from capcritic.reward_server.rewards.traits import get_traits, reward_title
from capcritic.reward_server.rewards.user_rewards import RewardSpec, is_user_reward, load_user_reward, name_of_object

# Scores are printed in this order.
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
    "fact_check": FactCheck(),
    "rubric": Rubric(),
    "caption_qa": CaptionQa(),
    "chair": Chair(),
    "ending_penalty": EndingPenalty(),
    "repetition_penalty": RepetitionPenalty(),
}
_DEFAULT_METRICS = ("bleu", "rouge_l", "cider")
_ALIASES = {"bleu": "bleu_4", "rouge": "rouge_l", "ciderd": "cider"}
_NAME_BY_SPELLING = {name.replace("_", ""): name for name in BUILT_IN} | _ALIASES
REQUEST_OPTION_FIELDS = RequestOptions.model_fields
Weights = Mapping[Any, float] | RewardSpec | Iterable[RewardSpec]
"""Rewards with their weights, or one or more rewards that each have a weight of 1."""
Tables = Mapping[str, Mapping[str, Any]]
"""A table of settings for each reward, by the reward's name."""

# `SetTables` has a field for each built-in reward with per-set settings. The bodies that describe a set inherit it.
if TYPE_CHECKING:
    SetTables = BaseModel
else:
    _set_fields = {
        name: (reward.SetSettings | None, None)
        for name, reward in BUILT_IN.items()
        if isinstance(reward, HasSetSettings)
    }
    SetTables = create_model("SetTables", **_set_fields)


def canonical_name(name: str) -> str:
    """Returns a built-in reward's listed name, whatever its case, hyphens and underscores. Other names are kept."""
    if name in BUILT_IN:
        return name
    spelling = re.sub("[-_@]", "", name.lower())
    return _NAME_BY_SPELLING.get(spelling, name)


def has_fixed_needs(name: str) -> bool:
    """Returns whether a reward's name tells which inputs it needs. For the others, the settings or the code decide."""
    return not is_user_reward(name) and canonical_name(name) not in ("rubric", "caption_qa", "chair")


def reward_name(reward: RewardSpec) -> str:
    """Returns the name of a reward that is given by name or as an object. `mine.py:score` is read as `mine:score`."""
    if isinstance(reward, str):
        return reward.strip().replace(".py:", ":")
    return name_of_object(reward)


def list_rewards(rewards: RewardSpec | Iterable[RewardSpec]) -> list[RewardSpec]:
    """Returns one or more rewards as a list. A string may hold several names, as in `cider,chrf`."""
    is_a_collection = isinstance(rewards, Iterable) and not isinstance(rewards, str)
    entries: Any = rewards if is_a_collection else [rewards]
    names: list[RewardSpec] = []
    for entry in entries:
        if isinstance(entry, str):
            names.extend(re.findall(r"[^,;\s]+", entry))
        else:
            names.append(entry)
    return names


def parse_reward_weights(rewards: Weights) -> dict[RewardSpec, float]:
    """Returns each reward's weight, which is 1 where none is given."""
    if isinstance(rewards, Mapping):
        return dict(rewards)
    return dict.fromkeys(list_rewards(rewards), 1.0)


def parse_added_reward(text: str) -> tuple[str, float]:
    """Returns the name and the weight in `--reward NAME[=WEIGHT]`."""
    name, equals, weight = text.partition("=")
    try:
        return reward_name(name), float(weight) if equals else 1.0
    except ValueError:
        raise SettingError(f"--reward takes a name and any weight, as in mine:score=0.5, not '{text}'.") from None


def get_built_in_reward(name: str, role: str = "reward", table: Mapping[str, Any] | None = None) -> Reward:
    """Returns a built-in reward with the settings in `table`. `role` is "reward" or "metric"."""
    reward = BUILT_IN.get(canonical_name(name))
    if reward is None:
        raise SettingError(
            f"There is no {role} {name!r:.80}. {suggest(name, BUILT_IN)} "
            "One of your own is named as my_module:function or my_module:Class."
        )
    _require_fit_for_role(reward, name, role)
    return with_settings(reward, table or {}, name)


def find_rewards(requested: Iterable[RewardSpec], tables: Tables, role: str = "reward") -> dict[str, Reward]:
    """Returns the rewards by canonical name, with their settings from `tables`.

    Users' rewards are imported, so `requested` must never come from an HTTP request.
    """
    table_by_name = {canonical_name(reward_name(name)): table for name, table in tables.items()}
    rewards: dict[str, Reward] = {}
    for entry in requested:
        name = canonical_name(reward_name(entry))
        table = table_by_name.get(name, {})
        if not isinstance(table, Mapping):
            raise SettingError(f"The settings of {name} are a table, as in {name}.KEY=VALUE, not {table!r:.80}.")
        if name in rewards and not isinstance(entry, str):
            raise SettingError(f"Two rewards are named {name}. Give each function or class a name of its own.")

        if is_user_reward(name):
            rewards[name] = load_user_reward(entry, name, table)
            _require_fit_for_role(rewards[name], name, role)
        else:
            rewards[name] = get_built_in_reward(name, role, table)

    unused = sorted(table_by_name.keys() - rewards.keys())
    if unused:
        raise SettingError(f"There are settings for {unused[0]!r:.80}, which is not among the {role}s that are named.")
    return rewards


def _require_fit_for_role(reward: Reward, name: str, role: str) -> None:
    if get_traits(reward).metric_only and role != "metric":
        raise SettingError(
            f"{reward_title(reward, name)} is too slow to be a reward. It is a metric of `capcritic evaluate`."
        )


def settings_tables_in_keywords(keywords: Mapping[str, Any]) -> Tables:
    """Returns the keyword arguments that are named after a reward. Each such argument holds that reward's settings."""
    return {name: table for name, table in keywords.items() if name in BUILT_IN or is_user_reward(name)}


def metric_names(metrics: RewardSpec | Iterable[RewardSpec] | None) -> list[RewardSpec]:
    """Returns the metrics in the order of printing, with users' own metrics last. `bleu` stands for all four orders."""
    requested = list_rewards(_DEFAULT_METRICS if metrics is None else metrics)
    if not requested:
        raise SettingError(f"No metric is named. Choose from: {', '.join(BUILT_IN)}.")

    names = [metric for metric in requested if isinstance(metric, str)]
    wanted = {canonical_name(name) for name in names}
    if any(name.lower() == "bleu" for name in names):
        wanted.update(name for name in BUILT_IN if name.startswith("bleu"))
    built_in_metrics = [name for name in BUILT_IN if name in wanted]
    other_metrics = [metric for metric in requested if canonical_name(reward_name(metric)) not in BUILT_IN]
    return [*built_in_metrics, *other_metrics]


def per_set_settings(rewards: Mapping[str, Reward]) -> dict[str, dict[str, Any]]:
    """Returns the per-set settings that a set records when it is stored for these rewards.

    A built-in reward that is not among these rewards is recorded with its defaults, since another server may offer it.
    """
    tables = {}
    for name, reward in {**BUILT_IN, **rewards}.items():
        setting_names = set_setting_names(reward)
        if setting_names:
            tables[name] = reward.settings.model_dump(mode="json", include=setting_names)
    return tables


def training_options(names: Iterable[str]) -> dict[str, Any]:
    """Returns the request options that training uses for these rewards, in place of the defaults."""
    has_coverage = any(isinstance(BUILT_IN.get(canonical_name(name)), SoftMatch) for name in names)
    return {"coverage_weight": TRAINING_COVERAGE_WEIGHT} if has_coverage else {}
