"""Checking a run's hinge reward before any long work."""

from capcritic.common.console import say
from capcritic.common.dataset import Split
from capcritic.reward_server.hinge.ranking import Draw
from capcritic.reward_server.hinge.settings import HINGE, HingeSettings
from capcritic.services.recipes import Recipe
from capcritic.services.training_data import TrainingData

RANKED_SPLITS: tuple[Split, ...] = ("train", "val")


def hinge_in_use(recipe: Recipe) -> HingeSettings | None:
    if HINGE not in recipe.rl.rewards and recipe.hinge != HingeSettings():
        say("rl.rewards has no hinge, so the recipe's hinge settings do not apply.")
    return recipe.hinge if HINGE in recipe.rl.rewards and recipe.rl.steps else None


def require_rankable(recipe: Recipe, data: TrainingData) -> None:
    training, tokenizer = data.references("train"), recipe.model.tokenizer
    draw = Draw.of(training, tokenizer, recipe.hinge)
    for split in RANKED_SPLITS:
        draw.require_unpaired(training, data.references(split), tokenizer)
