"""Finds a run's rewards, and checks them before any long work starts."""

from collections.abc import Mapping
from pathlib import Path

from capcritic.common.console import say
from capcritic.common.errors import SettingError
from capcritic.embedder.serving.models import ServerPlan
from capcritic.embedder.serving.server import with_fingerprints
from capcritic.learner.settings import BY_CIDER
from capcritic.reward_server.backends.remote import is_a_url
from capcritic.reward_server.rewards import calls
from capcritic.reward_server.rewards.base import Reward, combined, needed_columns, needs_references
from capcritic.reward_server.rewards.own import is_own
from capcritic.reward_server.rewards.registry import canonical, find_rewards, name_of, weights_of
from capcritic.reward_server.rewards.traits import shares_state
from capcritic.services.cluster.guarded_ray import Cluster
from capcritic.services.options import TrainOptions
from capcritic.services.recipes import Recipe
from capcritic.services.report.judge import JUDGE
from capcritic.services.report.other_rewards import OtherRewards
from capcritic.services.train.backends import BackendPlan, require_service
from capcritic.services.train.data import TrainingData


def rewards_of(recipe: Recipe, options: TrainOptions) -> dict[str, Reward]:
    tables, names = recipe.reward_tables, [*map(canonical, recipe.rl.rewards)]
    for name in tables.keys() - {*names, *map(canonical, recipe.report.rewards), *[JUDGE] * recipe.report.judge}:
        say(f"rl.rewards has no {name}, so the recipe's {name} settings do not apply.")
    objects = [each for each in weights_of(options.rewards or ()) if not isinstance(each, str)]
    given = [*objects, *(name for name in names if name not in map(name_of, objects))]
    return find_rewards(given, {name: tables[name] for name in tables.keys() & names}) if recipe.rl.steps else {}


def plan_rewards(
    options: TrainOptions,
    backend: str,
    rewards: Mapping[str, Reward],
    cluster: Cluster | None,
    device: str,
    cache: Path,
) -> BackendPlan:
    if is_a_url(backend):
        return BackendPlan(backend, rewards, ServerPlan(()), require_service(backend, rewards), cluster)
    if cluster and backend == "ray":
        device = "cpu" if options.device.lower() == "cpu" else "auto"
    with_models = [reward for reward in rewards.values() if reward.models]
    # A cluster's nodes do not have this folder, and a user's model may be changed between runs with no new fingerprint.
    is_kept = not cluster and not any(is_own(name) for name, reward in rewards.items() if reward.models)
    shared = cache.absolute() if is_kept else None
    server = ServerPlan(with_models, device, options.embedding_cache_mib, options.embedding_replicas, shared)
    return BackendPlan(backend, rewards, with_fingerprints(server), None, cluster)


def require_no_captions_needed(recipe: Recipe, plan: BackendPlan, folder: Path, with_xe: bool) -> None:
    needing = [f"the reward {name}" for name, reward in plan.rewards.items() if needs_references(reward)]
    needing += ["xe.epochs"] * bool(with_xe and recipe.xe.epochs)
    needing += ["rl.xe_weight"] * bool(recipe.rl.xe_weight)
    if recipe.rl.judged_by == BY_CIDER and "cider" not in plan.rewards:
        needing.append("rl.best_by=cider")
    if needing:
        raise SettingError(f"{folder} has no captions, and these need some: {', '.join(needing)}.")


def check_rewards(plan: BackendPlan, others: OtherRewards | None, recipe: Recipe, data: TrainingData) -> None:
    corpus, val = (data.caption_set(split, recipe.model, plan.needs_whole_sets) for split in ("train", "val"))
    for name in needed_columns(plan.rewards.values()):
        if name not in corpus.columns:
            raise SettingError(f"A reward asks for the column {name!r}, and a folder of photos alone has no columns.")
    for reward in plan.rewards.values():
        calls.require_installed(reward)
        calls.check_data(reward, corpus, corpus)
        calls.check_data(reward, val, corpus if shares_state(reward) else val)
    for name, reward in others.rewards.items() if others else ():
        if "image_vectors" in reward.needs:
            raise SettingError(f"report.rewards cannot have {name} in a form that reads the captioner's features.")
        if data.is_captioned("val"):
            calls.check_data(reward, val, val)


def reward_model_digests(plan: BackendPlan) -> dict[str, str]:
    inputs: dict[str, str] = {}
    by_model = plan.server.fingerprints
    for name, reward in plan.rewards.items():
        if is_own(name) and reward.models:
            inputs[f"models of {name}"] = combined(by_model[model.key] for model in reward.models)
    for name, each in plan.rewards.items():
        if not is_own(name) and (title := " and ".join(model.title for model in each.models)):
            found = plan.service.fingerprints[name] if plan.service else calls.fingerprint(each, by_model)
            inputs[title] = combined([inputs.get(title, ""), found])
    return inputs


def user_code_versions(plan: BackendPlan) -> dict[str, str]:
    return {f"{origin.name} at version": origin.digest for origin in plan.user_code}
