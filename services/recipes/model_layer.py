"""The settings that follow from the model: a pretrained one, that of an earlier run, or the sample's captioner."""

from capcritic.common.errors import SettingError, format_indented_list
from capcritic.common.settings import Layer
from capcritic.embedder.image_budget import DEFAULT_IMAGE_TOKENS
from capcritic.embedder.prompts import SHORT_PROMPT
from capcritic.learner.settings import ModelSettings
from capcritic.services.recipes.connections import CONNECTION_SETTINGS
from capcritic.services.recipes.facts import Defaults, ModelFacts
from capcritic.services.recipes.files import RecipeFile
from capcritic.services.recipes.schema import (
    Recipe,
    build_recipe,
    merge_layers,
    recipe_differences,
    setting_keys,
    without_settings,
)

LONG_PROMPTS = {
    SHORT_PROMPT: "Describe this photo in detail.",
    "caption en": "describe en",
    "<CAPTION>": "<MORE_DETAILED_CAPTION>",
}
"""The prompt that replaces each default prompt if the references are long."""
TRAINED_SECTIONS = ("encoder", "objects", "model", "xe")
"""The sections that describe how a `--from` model was built and trained, which a new run therefore cannot change."""
BUILT_IN_CAPTIONER_KEYS = frozenset({"model.hidden_size", "model.embedding_size", "model.dropout"})
"""The settings that only the built-in captioners read. A user's own captioner declares its own."""

_CHAT_MODEL: Layer = {
    "model": {"prompt": SHORT_PROMPT, "lora_rank": 16, "image_tokens": DEFAULT_IMAGE_TOKENS, "generation_prompt": True},
    "report": {"rewards": ["critic"]},
}
_OTHER_PRETRAINED_MODEL: Layer = {"xe": {"finetune_encoder": True}}
# These families were taught their tasks by fixed prompts.
_BY_MODEL_TYPE: dict[str, Layer] = {
    "paligemma": {"model": {"prompt": "caption en"}},
    # Its vision tower reads 768 by 768 pixels, which is too costly to train at every step.
    "florence2": {"model": {"prompt": "<CAPTION>"}, "xe": {"finetune_encoder": False}},
}
# An adapter's learning rates would ruin the model's own weights. These are usual values, and are not tuned.
_FULL_FINE_TUNING: Layer = {
    "xe": {"batch_size": 32, "lr": 5e-5},
    "rl": {"lr": 1e-5, "temperature": 1.0},
    "checkpoint": {"every_seconds": 600},  # A checkpoint is four times the size of the model.
}


def pretrained_layer(defaults: Defaults, model: ModelSettings, facts: ModelFacts) -> Layer:
    """Returns the settings for fine-tuning a pretrained model. Those for training from scratch would ruin it."""
    kind_layer = _CHAT_MODEL if facts.is_chat else _OTHER_PRETRAINED_MODEL
    layer = merge_layers(defaults.pretrained, kind_layer, _BY_MODEL_TYPE.get(facts.model_type, {}))

    uses_lora = facts.is_chat
    if "lora_rank" in model.model_fields_set:
        uses_lora = model.lora_rank > 0

    if uses_lora:
        return layer
    return merge_layers(layer, _FULL_FINE_TUNING)


def earlier_run_layer(defaults: Defaults, earlier: Recipe, facts: ModelFacts, recipe: RecipeFile) -> Layer:
    """Returns the settings that a run takes from its `--from` model."""
    if recipe.rules.inherit:
        # A recipe is named to change something, so the earlier run does not hand on what it has a new default for.
        layer = without_settings(earlier.model_dump(), setting_keys(recipe.defaults) | CONNECTION_SETTINGS)
    elif earlier.model.pretrained:
        layer = pretrained_layer(defaults, earlier.model, facts)
    else:
        layer = {}
    return layer | trained_sections(earlier)


def trained_sections(earlier: Recipe) -> Layer:
    """Returns the sections of a `--from` model's recipe that a new run cannot change."""
    return earlier.model_dump(include=set(TRAINED_SECTIONS))


def without_trained_sections(layer: Layer) -> Layer:
    """Returns the sections of a layer that still apply to a `--from` model."""
    return {name: table for name, table in layer.items() if name not in TRAINED_SECTIONS}


def note_ignored_settings(earlier: Recipe, model_layer: Layer, recipe: RecipeFile) -> list[str]:
    """Returns a note that lists the recipe's settings which do not apply to the `--from` model, if there are any."""
    # A recipe that names a kind of captioner describes another model. Any other only changes settings of this one.
    if "model.kind" in setting_keys(recipe.settings):
        model_layer = without_trained_sections(model_layer)
    described = build_recipe(merge_layers(recipe.defaults, model_layer, recipe.settings), recipe.label)

    ignored = _trained_differences(earlier, described)
    if not ignored:
        return []
    return [
        f"The --from model is trained already, so these settings of {recipe.label} do not apply:"
        f"{format_indented_list(ignored)}"
    ]


def note_built_in_settings(recipe: Recipe, flag_keys: frozenset[str]) -> list[str]:
    """Returns a note if the flags give settings of the built-in captioners to a captioner of the user's own."""
    ignored = sorted(flag_keys & BUILT_IN_CAPTIONER_KEYS)
    if not recipe.model.is_user_captioner or not ignored:
        return []
    return [
        f"Only the built-in captioners read {', '.join(ignored)}. "
        f"The settings of {recipe.model.kind} are model.settings.NAME."
    ]


def require_continuable(earlier: Recipe, recipe: Recipe) -> None:
    """Raises `SettingError` if RL cannot go on from the `--from` model with this recipe."""
    changed = _trained_differences(earlier, recipe)
    if changed:
        raise SettingError(
            f"The --from model is trained already, so --set cannot change these:{format_indented_list(changed)}"
        )
    if recipe.rl.steps == 0:
        raise SettingError("--from starts RL, but rl.steps is 0. Add --set rl.steps=N.")


def _trained_differences(earlier: Recipe, recipe: Recipe) -> list[str]:
    return [
        line for key, line in recipe_differences(earlier, recipe).items() if key.partition(".")[0] in TRAINED_SECTIONS
    ]
