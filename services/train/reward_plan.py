"""Finds a run's rewards, and checks them before any long work starts."""

from collections.abc import Collection, Mapping
from pathlib import Path

from capcritic.common.console import say
from capcritic.common.errors import SettingError
from capcritic.embedder.serving.models import ServerPlan
from capcritic.embedder.serving.server import with_fingerprints
from capcritic.learner.settings import CIDER_ONLY_WEIGHTS
from capcritic.reward_server.backends.remote import is_service_url
from capcritic.reward_server.rewards import calls
from capcritic.reward_server.rewards.base import Reward, combine_fingerprints, needed_columns, needs_references
from capcritic.reward_server.rewards.registry import (
    Tables,
    canonical_name,
    find_rewards,
    get_built_in_reward,
    parse_reward_weights,
    reward_name,
)
from capcritic.reward_server.rewards.traits import shares_state
from capcritic.reward_server.rewards.user_rewards import is_user_reward
from capcritic.services.cluster.guarded_ray import Cluster
from capcritic.services.options import TrainOptions
from capcritic.services.recipes import Recipe
from capcritic.services.report.judge import JUDGE_REWARD
from capcritic.services.report.other_rewards import OtherRewards
from capcritic.services.train.backends import BackendPlan, require_service
from capcritic.services.train.data import TrainingData


def load_user_rewards(recipe: Recipe, options: TrainOptions, trusted_names: Collection[str]) -> dict[str, Reward]:
    """Imports the user's own rewards that the recipe lists, if their names are in `trusted_names`."""
    if not recipe.rl.steps:
        return {}
    # A reward that was passed as an object is used as it is, and not imported by its name.
    objects = [reward for reward in parse_reward_weights(options.rewards or ()) if not isinstance(reward, str)]
    object_names = [reward_name(reward) for reward in objects]
    names = [
        name
        for name in recipe.rl.rewards
        if is_user_reward(name) and name in trusted_names and name not in object_names
    ]

    tables = {name: table for name, table in recipe.reward_tables.items() if name in (*object_names, *names)}
    return find_rewards([*objects, *names], tables)


def columns_of_built_in_rewards(recipe: Recipe) -> list[str]:
    """Returns the columns of the data that the recipe's built-in rewards read, in training or in the report."""
    names = [*(recipe.rl.rewards if recipe.rl.steps else ()), *recipe.report.rewards]
    names = [canonical_name(name) for name in names if not is_user_reward(name)]
    return needed_columns(get_built_in_reward(name, table=recipe.reward_tables.get(name)) for name in names)


def find_training_rewards(recipe: Recipe, user_rewards: Mapping[str, Reward]) -> dict[str, Reward]:
    """Returns the rewards that RL trains on, by canonical name: both the user's own and the built-in rewards."""
    tables = recipe.reward_tables
    names = [canonical_name(name) for name in recipe.rl.rewards]
    _note_unused_tables(tables, names, recipe)
    if not recipe.rl.steps:
        return {}
    return {name: user_rewards.get(name) or get_built_in_reward(name, table=tables.get(name)) for name in names}


def _note_unused_tables(tables: Tables, trained_names: list[str], recipe: Recipe) -> None:
    used_names = {*trained_names, *map(canonical_name, recipe.report.rewards)}
    if recipe.report.judge:
        used_names.add(JUDGE_REWARD)
    for name in tables.keys() - used_names:
        say(f"rl.rewards has no {name}, so the recipe's {name} settings do not apply.")


def plan_rewards(
    options: TrainOptions,
    backend: str,
    rewards: Mapping[str, Reward],
    cluster: Cluster | None,
    device: str,
    cache: Path,
) -> BackendPlan:
    """Decides where the rewards and their models will run. Raises if a service does not offer them."""
    for reward in rewards.values():
        calls.require_installed(reward)
    if is_service_url(backend):
        service = require_service(backend, rewards)
        return BackendPlan(backend, rewards, ServerPlan(()), service=service, cluster=cluster)
    if cluster and backend == "ray":
        # The cluster's nodes may have GPUs that this machine lacks.
        device = "cpu" if options.device.lower() == "cpu" else "auto"

    with_models = {name: reward for name, reward in rewards.items() if reward.models}
    # A cluster's nodes do not have this folder, and a user's model may be changed between runs with no new fingerprint.
    can_cache_on_disk = not cluster and not any(is_user_reward(name) for name in with_models)
    server = ServerPlan(
        rewards=list(with_models.values()),
        device=device,
        cache_mib=options.embedding_cache_mib,
        replicas=options.embedding_replicas,
        shared=cache.absolute() if can_cache_on_disk else None,
    )
    return BackendPlan(backend, rewards, with_fingerprints(server), cluster=cluster)


def require_no_captions_needed(recipe: Recipe, plan: BackendPlan, folder: Path, with_xe: bool) -> None:
    """Raises if anything in the run needs captions, which the photos in `folder` do not have."""
    needing_captions = [f"the reward {name}" for name, reward in plan.rewards.items() if needs_references(reward)]
    if with_xe and recipe.xe.epochs:
        needing_captions.append("xe.epochs")
    if recipe.rl.xe_weight:
        needing_captions.append("rl.xe_weight")
    if recipe.rl.selection_weights == CIDER_ONLY_WEIGHTS and "cider" not in plan.rewards:
        needing_captions.append("rl.best_by=cider")
    if needing_captions:
        raise SettingError(f"{folder} has no captions, and these need some: {', '.join(needing_captions)}.")


def check_rewards(plan: BackendPlan, others: OtherRewards | None, recipe: Recipe, data: TrainingData) -> None:
    """Raises an error if the training rewards, or the report's rewards in `others`, could not score this data."""
    train_set = data.caption_set("train", recipe.model, plan.needs_whole_sets)
    val_set = data.caption_set("val", recipe.model, plan.needs_whole_sets)
    for name in needed_columns(plan.rewards.values()):
        if name not in train_set.columns:
            raise SettingError(f"A reward asks for the column {name!r}, and a folder of photos alone has no columns.")

    for reward in plan.rewards.values():
        calls.check_data(reward, train_set, train_set)
        calls.check_data(reward, val_set, train_set if shares_state(reward) else val_set)

    report_rewards = others.rewards if others else {}
    for name, reward in report_rewards.items():
        if "image_vectors" in reward.needs:
            raise SettingError(f"report.rewards cannot have {name} in a form that reads the captioner's features.")
        if data.is_captioned("val"):
            whole_set = data.caption_set("val", recipe.model, whole=True)
            calls.check_data(reward, whole_set, whole_set)


def reward_model_digests(plan: BackendPlan) -> dict[str, str]:
    """Returns a digest of each reward's models, under the title that run.json stores it with.

    A run resumes only with the same models.
    """
    digests: dict[str, str] = {}
    model_fingerprints = plan.server.fingerprints
    for name, reward in plan.rewards.items():
        if not reward.models:
            continue
        if is_user_reward(name):
            digests[f"models of {name}"] = combine_fingerprints(
                model_fingerprints[model.key] for model in reward.models
            )
            continue

        title = " and ".join(model.title for model in reward.models)
        fingerprint = plan.service.fingerprints[name] if plan.service else calls.fingerprint(reward, model_fingerprints)
        digests[title] = combine_fingerprints([digests.get(title, ""), fingerprint])
    return digests


def user_code_versions(plan: BackendPlan) -> dict[str, str]:
    """Returns a digest of the source code of each of the user's rewards, under the title that run.json gives it."""
    return {f"{origin.name} at version": origin.digest for origin in plan.user_code}
