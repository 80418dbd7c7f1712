"""Resolves a recipe in a test, with no data on disk and no model."""

from capcritic.reward_server.rewards.registry import parse_added_reward
from capcritic.services.recipes.facts import DataFacts, Defaults, Flags, ModelFacts
from capcritic.services.recipes.files import read_recipe_file
from capcritic.services.recipes.resolution import resolve
from capcritic.services.train.recipe_inputs import measure_captions


def resolution_for(
    recipe=None, overrides=(), *, added=(), earlier=None, is_chat=False, is_sample=False, examples=None, training=None
):
    """`added` are the values of `--reward`, and `earlier` is the stored recipe of a `--from` model."""
    model = ModelFacts(earlier_recipe=earlier, is_chat=is_chat)
    captions = measure_captions(examples) if examples else None
    data = DataFacts(is_sample=is_sample, captions=captions, training=training)
    recipe_file = read_recipe_file(str(recipe)) if recipe else None
    flags = Flags(overrides, [parse_added_reward(text) for text in added])
    return resolve(Defaults.read(), model, data, recipe_file, flags)


def resolved(*arguments, **keywords):
    return resolution_for(*arguments, **keywords).recipe
