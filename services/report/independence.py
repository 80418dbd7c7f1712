"""Finds the measures that are not independent of a run, since they share a model with its captioner or its rewards."""

from capcritic.reward_server.rewards.registry import BUILT_IN, canonical_name, get_built_in_reward
from capcritic.services.recipes import Recipe


def shares_a_model(recipe: Recipe, measure: str) -> bool:
    """Returns whether the reward `measure` runs a model that the captioner or a trained reward runs too.

    Such a measure has that model's blind spots, so it can rise for a caption that a reader finds no better.
    """
    used_in_training = {_without_revision(recipe.model.pretrained or recipe.encoder.model)}
    if recipe.rl.steps:
        for name in recipe.rl.trained_rewards:
            used_in_training |= _model_names(recipe, name)
    return not used_in_training.isdisjoint(_model_names(recipe, measure))


def _model_names(recipe: Recipe, reward_name: str) -> set[str]:
    """Returns the names of a built-in reward's models. A report never imports a user's reward, so that has none."""
    name = canonical_name(reward_name)
    if name not in BUILT_IN:
        return set()
    reward = get_built_in_reward(name, role="metric", table=recipe.reward_tables.get(name))

    names = set()
    for model in reward.models:
        if hasattr(model, "name"):
            names.add(_without_revision(model.name))
        elif model.text_model_info:
            names.add(_without_revision(model.text_model_info.name))
    return names


def _without_revision(model_name: str) -> str:
    return model_name.partition("@")[0]
