"""Which recipe a `train` command stands for."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from capcritic.common.console import say
from capcritic.common.dataset import Example
from capcritic.common.errors import SettingError, bulleted
from capcritic.common.settings import Layer, Override
from capcritic.common.tokenizer import tokenizer_for
from capcritic.embedder.serving.models import MULTILINGUAL_ENCODER
from capcritic.reward_server.rewards.base import Reward, needs_references
from capcritic.reward_server.rewards.default import FOR_PHOTOS_ALONE, LONG, SHORT, default_reward, seem_english
from capcritic.reward_server.rewards.own import is_own
from capcritic.reward_server.rewards.registry import built_in, canonical, name_of, training_options, weights_of
from capcritic.services import recipes
from capcritic.services.options import TrainOptions
from capcritic.services.recipes import Recipe, build_recipe, differences, keys_of, read_recipe
from capcritic.services.recipes.fitting import TOKENIZER, fittable_for
from capcritic.services.recipes.for_model import LONG_PROMPT, PRETRAINED, SHORT_PROMPT, recipe_for

_Changes = Sequence[Override]
_FIXED_BY_A_MODEL = ("encoder", "objects", "model", "xe")
# These only change some defaults, so they go with any captioner and any data.
_CHANGES_TO_THE_DEFAULTS = ("distinctive",)


class Asked(NamedTuple):
    recipe: Recipe
    built_in: str
    """The built-in recipe that the command names, if any."""
    given: set[str]
    """The settings that the user gave, in a file or in the command."""
    left_open: frozenset[str]
    """The settings that the command leaves to be chosen from the data."""
    is_trained: bool = False
    """It goes on from an earlier run's model."""
    added: Mapping[str, float] | None = None
    """The rewards of `--reward`, if the user chose none in any other way."""


def resolve_recipe(
    name: str | None,
    has_data: bool,
    overrides: _Changes,
    earlier: Layer | None = None,
    added: Sequence[str] = (),
    is_chat: Callable[[str], bool] = lambda _: False,
) -> Asked:
    """`earlier` is the recipe of the `--from` model. The rewards `added`, as `--reward` has them, join its own."""
    built_in = name.lower() if name and name.lower() in recipes.builtin_recipes() else ""
    changes = read_recipe(built_in) if built_in in _CHANGES_TO_THE_DEFAULTS else {}
    whole = None if changes else name  # It takes the place of the sample's recipe, or of the earlier model's.
    written, source = read_recipe(whole) if whole else {}, f"recipe {name or ('flickr8k' if has_data else 'sample')}"
    of_the_sample = {} if has_data or whole else read_recipe("sample")
    trained = build_recipe(recipes.upgraded(earlier, resumed=False), "the --from model's recipe") if earlier else None

    # From the bottom up. The changes lie under what suits one kind of model, which knows its own number of steps.
    layers = [changes, of_the_sample, written]
    if trained and not whole:
        layers, source = [trained.model_dump(), changes], "the --from model's recipe"
    elif (model := (trained or build_recipe(reduce(recipes.layered, layers), source, overrides)).model).pretrained:
        # The learning rates for a model that starts from nothing would ruin it.
        suited = recipe_for(model.model_dump(exclude_unset=True), is_chat(model.pretrained))
        suited = {name: table for name, table in suited.items() if not (trained and name in _FIXED_BY_A_MODEL)}
        layers[1:] = suited, {} if built_in == PRETRAINED else written
    base = reduce(recipes.layered, layers)
    recipe = _going_on_from(trained, base, source, overrides) if trained else build_recipe(base, source, overrides)

    given = keys_of(recipes.with_overrides({} if built_in else written, overrides))
    only_added = None
    if added:
        spelt = {canonical(each): each for each in recipe.rl.rewards}
        weights = {spelt.get(canonical(each), each): weight for each, weight in map(_weighted, added)}
        rewards = recipe.rl.rewards | weights
        only_added = None if "rl.rewards" in given else weights
        recipe, given = build_recipe(recipe.model_dump(), "--reward", [("rl.rewards", rewards)]), given | {"rl.rewards"}
    is_as_it_is = of_the_sample or (built_in and whole)
    fittable = frozenset([TOKENIZER]) if is_as_it_is else fittable_for(recipe.model)
    inherited = (_fixed_sections(trained) if whole else base) if trained else {}
    left_open = _left_open(fittable, given | keys_of(written) | keys_of(inherited))
    return Asked(recipe, built_in or ("sample" if of_the_sample else ""), given, left_open, bool(trained), only_added)


def overrides_of(options: TrainOptions) -> list[Override]:
    """The settings that it gives, and the options that stand for some."""
    if options.start and options.model is not None:
        raise SettingError("--model and --from each name the model to start from. Give one of them.")
    weights, settings = weights_of(options.rewards or ()), options.settings
    tables = [(name_of(each), each.settings.model_dump(mode="json")) for each in weights if isinstance(each, Reward)]
    given: list[Override] = [(f"{name}.{key}", value) for name, table in tables for key, value in table.items()]
    for key, value in settings.items() if isinstance(settings, Mapping) else ():  # By dotted key, or in tables.
        is_a_table = isinstance(value, Mapping) and "." not in key.rpartition(":")[2]
        given += [(f"{key}.{inner}", each) for inner, each in value.items()] if is_a_table else [(key, value)]
    given += [] if isinstance(settings, Mapping) else [settings] if isinstance(settings, str) else settings
    named = None if options.rewards is None else {name_of(each): weight for each, weight in weights.items()}
    flags: dict[str, object] = {"rl.micro_batches": options.accumulate, "rl.rewards": named}
    if not options.start:  # A run that starts from another has no XE, and so no encoder to train.
        flags |= {"model.pretrained": options.model, "xe.micro_batches": options.accumulate}
        flags |= {"xe.epochs": 0} if options.skip_xe else {}
        flags |= {"xe.finetune_encoder": False} if options.freeze_encoder else {}
    return [*given, *(options.overrides or ()), *(pair for pair in flags.items() if pair[1] is not None)]


def _weighted(flag: str) -> tuple[str, float]:
    name, equals, weight = flag.partition("=")
    try:
        return name_of(name), float(weight) if equals else 1.0
    except ValueError:
        raise SettingError(f"--reward takes a name and any weight, as in mine:score=0.5, not '{flag}'.") from None


def _left_open(fittable: frozenset[str], given: set[str]) -> frozenset[str]:
    """A stage whose length is given runs for that long, and is validated as its recipe says."""
    for length in given & {"xe.epochs", "rl.steps"}:
        given = given | {f"{length.partition('.')[0]}.{key}" for key in ("patience", "validate_every")}
    return fittable - given


def with_suited_rewards(asked: Asked, examples: Sequence[Example]) -> Recipe:
    """Long references get the critic, and photos with no captions get what needs none, unless the user has chosen."""
    recipe = asked.recipe
    if examples[0].is_bare:
        usual: Layer = {"rl.rewards": {FOR_PHOTOS_ALONE: 1.0}, "rl.xe_weight": 0, "rl.best_by": "reward"}
        usual |= {} if asked.is_trained else {"xe.epochs": 0}
        values = {key: value for key, value in usual.items() if key not in asked.given}
        if "rl.rewards" in asked.given:
            values["rl.rewards"] = _rewards_for_photos_alone(recipe.rl.rewards, asked.added)
        return recipes.with_values(recipe, values)
    references = _training_references(examples)
    if asked.built_in in _CHANGES_TO_THE_DEFAULTS and references and not seem_english(references):
        return _for_another_language(recipe, asked.given)
    added = asked.added or {}
    defaults = {name: weight for name, weight in recipe.rl.rewards.items() if name not in added}
    is_usual = asked.built_in in _CHANGES_TO_THE_DEFAULTS or (not asked.built_in and defaults == {SHORT: 1.0})
    # `--reward` adds to the default, unless it names either of the two rewards that can be the default.
    is_chosen = bool({SHORT, LONG} & {*map(canonical, added)}) if added else "rl.rewards" in asked.given
    if not is_usual or is_chosen or not references or default_reward(references) != LONG:
        return recipe
    rewards = {LONG if name == SHORT else name: weight for name, weight in recipe.rl.rewards.items()}
    return recipes.with_values(recipe, {"rl.rewards": rewards})


def _rewards_for_photos_alone(rewards: Mapping[str, float], added: Mapping[str, float] | None) -> dict[str, float]:
    """The default for photos takes the place of a default that needs references, and `--reward` adds to that."""

    with_references = {name for name in rewards if not is_own(name) and needs_references(built_in(name))}
    kept = dict(rewards)
    if added is not None:
        defaults = [name for name in rewards if name not in added and name in with_references]
        kept = {name: weight for name, weight in rewards.items() if name not in defaults}
        if defaults and FOR_PHOTOS_ALONE not in map(canonical, kept):
            kept = {FOR_PHOTOS_ALONE: 1.0} | kept
    # A weight of 0 only logs a reward, and there is nothing to log without references.
    kept = {name: weight for name, weight in kept.items() if weight or name not in with_references}
    return kept or {FOR_PHOTOS_ALONE: 1.0}


def with_suited_chat(asked: Asked, examples: Sequence[Example]) -> Asked:
    """A chat model is asked for captions as long as the references, and the critic judges only English ones."""
    recipe, values, references = asked.recipe, dict[str, object](), _training_references(examples)
    if (
        recipe.model.prompt == SHORT_PROMPT
        and not asked.is_trained
        and references
        and default_reward(references) == LONG
    ):
        values["model.prompt"] = LONG_PROMPT
    if LONG in recipe.report.rewards and not (references and seem_english(references)):
        values["report.rewards"] = [name for name in recipe.report.rewards if name != LONG]
    chosen = {key: each for key, each in values.items() if key not in asked.given}
    return asked._replace(recipe=recipes.with_values(recipe, chosen))


def _training_references(examples: Sequence[Example]) -> list[tuple[str, ...]]:
    return [example.captions for example in examples if example.captions and example.split in (None, "train")]


def _for_another_language(recipe: Recipe, given: set[str]) -> Recipe:
    """Balanced, an English encoder's noise would have as much say as CIDEr-D. SigLIP reads English too."""
    values: Layer = {} if "image_match.model" in given else {"report.judge": False}
    values |= {"hinge.encoder": MULTILINGUAL_ENCODER} if "hinge" in recipe.rl.rewards else {}
    if values := {key: each for key, each in values.items() if key not in given}:
        say(f"The captions do not seem to be English, so {', '.join(f'{key}={each}' for key, each in values.items())}.")
    return recipes.with_values(recipe, values)


def with_training_options(recipe: Recipe) -> Recipe:
    """The options that its rewards ask of training, unless the user has chosen."""
    asked = training_options(recipe.rl.rewards)
    return recipes.with_values(recipe, {f"rl.{key}": asked[key] for key in asked.keys() - recipe.rl.reward_options})


def with_suited_tokenizer(recipe: Recipe, examples: Sequence[Example]) -> Recipe:
    usual = recipe.model.tokenizer
    suited = tokenizer_for((text for example in examples for text in example.captions), usual=usual)
    if suited != usual:
        say(f"The {usual} tokenizer cannot split these captions into words, so model.tokenizer is {suited}.")
    return recipes.with_values(recipe, {TOKENIZER: suited})


def _going_on_from(trained: Recipe, base: Layer, source: str, overrides: _Changes) -> Recipe:
    # A recipe that names a kind of captioner describes another model. Any other only changes settings of this one.
    described = base if "model.kind" in keys_of(base) else recipes.layered(_fixed_sections(trained), base)
    if unused := _fixed_differences(trained, build_recipe(described, source)):
        say(f"The --from model is trained already, so these settings of {source} do not apply:{bulleted(unused)}")
    recipe = build_recipe(base | _fixed_sections(trained), source, overrides)
    if refused := _fixed_differences(trained, recipe):
        raise SettingError(f"The --from model is trained already, so --set cannot change these:{bulleted(refused)}")
    if recipe.rl.steps == 0:
        raise SettingError("--from starts RL, but rl.steps is 0. Add --set rl.steps=N.")
    return recipe


def _fixed_sections(trained: Recipe) -> Layer:
    return trained.model_dump(include={*_FIXED_BY_A_MODEL})


def _fixed_differences(trained: Recipe, asked: Recipe) -> list[str]:
    return [line for key, line in differences(trained, asked).items() if key.partition(".")[0] in _FIXED_BY_A_MODEL]
