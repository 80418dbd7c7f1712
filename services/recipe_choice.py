"""Which recipe a `train` command stands for."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from capcritic.common.console import say
from capcritic.common.dataset import Example
from capcritic.common.errors import SettingError, bulleted
from capcritic.common.tokenizer import tokenizer_for
from capcritic.services.recipe_fitting import FOR_A_NEW_MODEL, FOR_ANY_MODEL, TOKENIZER
from capcritic.services.recipes import (
    Layer,
    Override,
    Recipe,
    as_released,
    build_recipe,
    builtin_recipes,
    differences,
    keys_set,
    layered,
    read_recipe,
    with_values,
)
from capcritic.services.run_folder import CHANGED_SINCE_VERSION_4

_FIXED_BY_A_MODEL = ("encoder", "objects", "model", "xe")
# What built-in recipes held in earlier releases, so that the command that began a run still resumes it.
_RELEASED_BEFORE: dict[str, list[Layer]] = {"flickr8k": [{}]}


class Asked(NamedTuple):
    recipe: Recipe
    left_open: frozenset[str]
    """The settings that the command leaves to be chosen from the data."""


class _Base(NamedTuple):
    layer: Layer
    source: str
    """Its name in messages."""


def resolve_recipe(
    name: str | None, default: str, overrides: Sequence[Override], earlier: Layer | None, begun: Recipe | None
) -> Asked:
    """`earlier` is the recipe of the `--from` model, and `begun` that of the run in the command's folder."""
    given = read_recipe(name) if name else {}
    if earlier is None:
        recipe = build_recipe(*_named(name, default, overrides, None, begun), overrides)
    else:
        own = _Base(as_released(earlier), "the --from model's recipe")
        trained = build_recipe(*own)
        recipe = _going_on_from(trained, _named(name, default, overrides, trained, begun) if name else own, overrides)
        given = (given if name else trained.model_dump()) | _fixed_sections(trained)
    fittable = FOR_ANY_MODEL if recipe.model.pretrained else FOR_A_NEW_MODEL
    if (name or default).lower() in builtin_recipes() and (name or default == "sample"):
        fittable = frozenset([TOKENIZER])
    return Asked(recipe, _left_open(fittable, keys_set(given, overrides)))


def _left_open(fittable: frozenset[str], given: set[str]) -> frozenset[str]:
    """A stage whose length is given runs for that long, and is validated as its recipe says."""
    for length in given & {"xe.epochs", "rl.steps"}:
        given = given | {f"{length.partition('.')[0]}.{key}" for key in ("patience", "validate_every")}
    return fittable - given


def with_suited_tokenizer(recipe: Recipe, examples: Sequence[Example]) -> Recipe:
    usual = recipe.model.tokenizer
    suited = tokenizer_for((text for example in examples for text in example.captions), usual=usual)
    if suited != usual:
        say(f"The {usual} tokenizer cannot split these captions into words, so model.tokenizer is {suited}.")
    return with_values(recipe, {TOKENIZER: suited})


def _named(
    name: str | None, default: str, overrides: Sequence[Override], trained: Recipe | None, begun: Recipe | None
) -> _Base:
    chosen = name or default
    layer = read_recipe(chosen)
    if (trained or build_recipe(layer, f"recipe {chosen}", overrides)).model.pretrained:
        # The other defaults are for models that start from nothing. Their learning rates would ruin this one.
        chosen = name or "pretrained"
        layer = layered(read_recipe("pretrained"), read_recipe(chosen))
    source = f"recipe {chosen}"
    for former in _RELEASED_BEFORE.get(chosen.lower(), ()):
        with suppress(SettingError):
            if (
                begun
                and differences(build_recipe(former | _fixed_sections(trained), source, overrides), begun).keys()
                <= CHANGED_SINCE_VERSION_4
            ):
                return _Base(former, source)
    return _Base(layer, source)


def _going_on_from(trained: Recipe, base: _Base, overrides: Sequence[Override]) -> Recipe:
    if unused := _fixed_differences(trained, build_recipe(*base)):
        say(f"The --from model is trained already, so these settings of {base.source} do not apply:{bulleted(unused)}")
    recipe = build_recipe(base.layer | _fixed_sections(trained), base.source, overrides)
    if refused := _fixed_differences(trained, recipe):
        raise SettingError(f"The --from model is trained already, so --set cannot change these:{bulleted(refused)}")
    if recipe.rl.steps == 0:
        raise SettingError("--from starts RL, but rl.steps is 0. Add --set rl.steps=N.")
    return recipe


def _fixed_sections(trained: Recipe | None) -> Layer:
    return trained.model_dump(include={*_FIXED_BY_A_MODEL}) if trained else {}


def _fixed_differences(trained: Recipe, asked: Recipe) -> list[str]:
    return [line for key, line in differences(trained, asked).items() if key.partition(".")[0] in _FIXED_BY_A_MODEL]
