"""Decides the value of every setting of a run. `resolve` is the only way to one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from capcritic.common.settings import Layer
from capcritic.reward_server.rewards.registry import reward_name
from capcritic.services.recipes import caption_rules, fitting
from capcritic.services.recipes.connections import require_named_urls
from capcritic.services.recipes.facts import CaptionFacts, DataFacts, Defaults, Flags, ModelFacts
from capcritic.services.recipes.files import RecipeFile, RecipeRules
from capcritic.services.recipes.layers import REWARDS, Layers, Source
from capcritic.services.recipes.migration import upgrade_stored_recipe
from capcritic.services.recipes.model_layer import (
    BUILT_IN_CAPTIONER_KEYS,
    earlier_run_layer,
    note_built_in_settings,
    note_ignored_settings,
    pretrained_layer,
    require_continuable,
    trained_sections,
    without_trained_sections,
)
from capcritic.services.recipes.schema import (
    Recipe,
    apply_overrides,
    build_recipe,
    error_label,
    flatten_layer,
    merge_layers,
    setting_keys,
    without_settings,
)

_EARLIER_RECIPE = "the --from model's recipe"
_STAGE_LENGTHS = {"xe": "xe.epochs", "rl": "rl.steps"}


@dataclass(frozen=True)
class Resolution:
    """The result of `resolve`."""

    recipe: Recipe
    sources: Mapping[str, Source]
    """Where each setting's value comes from, by dotted key."""
    notes: tuple[str, ...]
    """What to tell the user about values that were chosen or ignored."""
    open_keys: frozenset[str]
    """The settings that are left to be fitted to the data, whether or not the facts for that are known yet."""
    recipe_keys: frozenset[str]
    """The settings that the recipe file fixes."""
    flag_keys: frozenset[str]
    """The settings that the flags give."""
    named_rewards: frozenset[str]
    """The rewards that the recipe file or the flags name. Others may come from a stored file, which is not trusted."""
    fitted_rewards: frozenset[str]
    """The rewards that the data brought in, in place of the default."""


def resolve(
    defaults: Defaults, model: ModelFacts, data: DataFacts, recipe: RecipeFile | None, flags: Flags
) -> Resolution:
    """Returns every setting's value and source. It reads no file, prints nothing and changes none of its arguments.

    The precedence is always: defaults < the model < what is fitted to the data < the recipe < the flags.

    Some facts can be measured only once other settings are known. A caller therefore resolves with the facts that it
    has, measures more, and resolves again.
    """
    recipe = _applicable_recipe(recipe, model, data)
    earlier = None
    if model.earlier_recipe:
        earlier = build_recipe(upgrade_stored_recipe(model.earlier_recipe, resumed=False), _EARLIER_RECIPE)

    layers = Layers(
        defaults=recipe.defaults,
        model=_model_layer(defaults, model, earlier, data, recipe, flags),
        recipe=without_trained_sections(recipe.settings) if earlier else recipe.settings,
        flags=flags,
        label=recipe.label,
        is_photos_alone=data.is_photos_alone,
        captioner_settings=model.captioner_settings,
    )

    notes = []
    if earlier:
        notes += note_ignored_settings(earlier, layers.model, recipe)
        require_continuable(earlier, layers.build())
    else:
        notes += note_built_in_settings(layers.build(), _flag_keys(flags))

    rewards_before_fitting = layers.requested_rewards()
    open_keys = _open_keys(layers, recipe.rules, earlier, data)
    if data.captions:
        notes += _fit_to_captions(layers, recipe.rules, open_keys, data.captions, is_from_earlier=earlier is not None)
    if data.training and data.training.caption_count:
        notes += fitting.fit_to_training_split(layers, open_keys, model, data.training)
    if data.training and model.sampled_length_limit and fitting.LENGTH_LIMIT in open_keys:
        learner_count = data.training.learner_count
        notes += fitting.fit_to_sampled_length(layers, open_keys, model, learner_count)

    resolved = layers.build()
    if earlier and recipe.rules.inherit and data.captions:  # Until the captions are known, the rewards may change.
        require_named_urls(earlier, resolved, layers.fixed_keys | setting_keys(recipe.defaults), "The --from model")
    return Resolution(
        recipe=resolved,
        sources=layers.sources(),
        notes=tuple(notes),
        open_keys=open_keys,
        recipe_keys=frozenset(setting_keys(apply_overrides(recipe.settings))),
        flag_keys=_flag_keys(flags),
        named_rewards=_named_rewards(recipe, flags),
        fitted_rewards=frozenset(resolved.rl.rewards.keys() - rewards_before_fitting.keys()),
    )


def _applicable_recipe(recipe: RecipeFile | None, model: ModelFacts, data: DataFacts) -> RecipeFile:
    """Returns the recipe file as it applies to this data. No recipe is the same as an empty one that inherits."""
    if recipe is None:
        label = _EARLIER_RECIPE if model.earlier_recipe else "the default recipe"
        return RecipeFile(label, rules=RecipeRules(inherit=True))

    if not (data.is_photos_alone and recipe.rules.captions_optional):
        return recipe

    demoted = {}
    for key, value in flatten_layer(recipe.settings).items():
        if key in caption_rules.SETTINGS_THAT_MAY_NEED_CAPTIONS:
            demoted[key] = value
    return replace(
        recipe,
        settings=without_settings(recipe.settings, demoted),
        defaults=apply_overrides(recipe.defaults, list(demoted.items())),
    )


def _model_layer(
    defaults: Defaults, model: ModelFacts, earlier: Recipe | None, data: DataFacts, recipe: RecipeFile, flags: Flags
) -> Layer:
    """Returns the settings that follow from the model that the run trains."""
    if earlier:
        return earlier_run_layer(defaults, earlier, model, recipe)

    from_scratch = defaults.sample if data.is_sample and recipe.rules.inherit else {}
    below_flags = merge_layers(recipe.defaults, from_scratch, recipe.settings)
    # Only the `model` table is validated here, since the others may depend on the layer that is being chosen.
    model_table = apply_overrides(below_flags, flags.overrides).get("model", {})
    model_settings = build_recipe({"model": model_table}, error_label(recipe.label, flags.overrides)).model

    if model_settings.pretrained:
        return pretrained_layer(defaults, model_settings, model)
    return from_scratch


def _open_keys(layers: Layers, rules: RecipeRules, earlier: Recipe | None, data: DataFacts) -> frozenset[str]:
    """Returns the keys of the settings that are left to be fitted to the data."""
    # The sample's captioner was tuned on the sample already.
    is_tuned_for_data = data.is_sample and rules.inherit
    if rules.fit_to_data and not is_tuned_for_data:
        fittable = fitting.fittable_keys(layers.build().model)
    else:
        fittable = frozenset([fitting.TOKENIZER])

    if layers.build().model.is_user_captioner:
        fittable -= BUILT_IN_CAPTIONER_KEYS

    # What a `--from` model hands on was fitted when that model was trained, so it is not fitted again.
    settled = layers.fixed_keys
    if earlier:
        settled |= setting_keys(earlier.model_dump() if rules.inherit else trained_sections(earlier))

    # A stage whose length is given runs for that long, and is validated as its recipe says.
    for stage, length_key in _STAGE_LENGTHS.items():
        if length_key in settled:
            settled |= {f"{stage}.patience", f"{stage}.validate_every"}
    return fittable - settled


def _fit_to_captions(
    layers: Layers, rules: RecipeRules, open_keys: frozenset[str], captions: CaptionFacts, is_from_earlier: bool
) -> list[str]:
    """Applies the rules that depend on the kind of captions, and returns their notes."""
    notes = []
    caption_rules.fit_chat_settings(layers, captions, is_from_earlier)

    if not captions.has_captions:
        caption_rules.fit_to_photos_alone(layers, is_from_earlier)
        caption_rules.report_an_untrained_reward(layers)
    if captions.are_long and rules.fit_to_data:
        caption_rules.fit_rewards_to_long_captions(layers)
    if captions.is_english is False and rules.fit_to_language:
        notes += caption_rules.fit_to_other_language(layers)

    if captions.tokenizer and fitting.TOKENIZER in open_keys:
        notes += caption_rules.fit_tokenizer(layers, captions.tokenizer)
    return notes


def _flag_keys(flags: Flags) -> frozenset[str]:
    keys = setting_keys(apply_overrides({}, flags.overrides))
    if flags.added_rewards:
        keys.add(REWARDS)
    return frozenset(keys)


def _named_rewards(recipe: RecipeFile, flags: Flags) -> frozenset[str]:
    names = [name for name, _ in flags.added_rewards]
    for layer in (recipe.defaults, recipe.settings, apply_overrides({}, flags.overrides)):
        rewards = flatten_layer(layer).get(REWARDS)
        if isinstance(rewards, Mapping):
            names.extend(rewards)
    return frozenset(reward_name(name) for name in names)
