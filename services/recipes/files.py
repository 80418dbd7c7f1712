"""Reads recipe files. A built-in recipe is read in exactly the same way as a user's file."""

import tomllib
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

from pydantic import Field

from capcritic.common.errors import SettingError, suggest
from capcritic.common.settings import Layer, Settings, validate_settings, with_overrides_applied
from capcritic.services.recipes.schema import merge_layers

_PACKAGE = "capcritic.services.recipes"
_MAX_RECIPE_BYTES = 100_000


class RecipeRules(Settings):
    """A file's `[recipe]` table, which says how its settings combine with the model and the data."""

    fit_to_data: bool = True
    """Whether batch sizes, stage lengths and the like are fitted to the data, where the file does not give them."""
    fit_to_language: bool = False
    """Whether models that read only English are replaced or turned off when the captions are in another language."""
    inherit: bool = False
    """Whether the file adds to the recipe of a `--from` model or of the built-in sample, and does not replace it."""
    captions_optional: bool = False
    """Whether the file's settings that need captions count only as defaults when the photos have no captions."""
    unset: list[str] = Field(default_factory=list)
    """The dotted keys of settings that the file sets to none, for which TOML has no value."""


class _SpecialTables(Settings):
    """The two tables of a recipe file that are not sections of `Recipe`."""

    recipe: RecipeRules = RecipeRules()
    defaults: Layer = Field(default_factory=dict)


@dataclass(frozen=True)
class RecipeFile:
    """The content of a recipe file."""

    label: str
    """What error messages call the file. No setting's value depends on it."""
    settings: Layer = field(default_factory=dict)
    """The settings that the file fixes. Only flags override them."""
    defaults: Layer = field(default_factory=dict)
    """The file's `[defaults]` table, which replaces capcritic's defaults. The model and the data override it."""
    rules: RecipeRules = field(default_factory=RecipeRules)

    @property
    def all_values(self) -> Layer:
        """Returns the file's defaults and settings as one layer."""
        return merge_layers(self.defaults, self.settings)


def builtin_recipes() -> list[str]:
    """Returns the names of the built-in recipes."""
    file_names = [file.name for file in files(_PACKAGE).iterdir()]
    return sorted(name.removesuffix(".toml") for name in file_names if name.endswith(".toml"))


def read_recipe_file(name_or_path: str) -> RecipeFile:
    """Reads a built-in recipe by its name, or a user's by its path."""
    label = f"recipe {name_or_path}"
    settings = _read_toml(name_or_path)

    special_tables = {}
    for name in _SpecialTables.model_fields:
        if name in settings:
            special_tables[name] = settings.pop(name)
    special = validate_settings(_SpecialTables, special_tables, label)

    settings = with_overrides_applied(settings, [(key, None) for key in special.recipe.unset])
    return RecipeFile(label, settings, special.defaults, special.recipe)


def read_recipe(name_or_path: str) -> Layer:
    """Returns all the values in a recipe file, without regard to any model or data."""
    return read_recipe_file(name_or_path).all_values


def _read_toml(name_or_path: str) -> Layer:
    if name_or_path.lower() in builtin_recipes():
        file = files(_PACKAGE) / f"{name_or_path.lower()}.toml"
        return tomllib.loads(file.read_text("utf-8"))

    path = Path(name_or_path)
    if not path.is_file():
        hint = "" if path.suffix else f" {suggest(name_or_path, builtin_recipes())}"
        raise SettingError(f"--recipe {name_or_path} is neither a file nor a built-in recipe.{hint}")
    if path.stat().st_size > _MAX_RECIPE_BYTES:
        raise SettingError(f"{path} is larger than a recipe's limit of {_MAX_RECIPE_BYTES:,} bytes.")

    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise SettingError(f"{path} cannot be read as TOML in UTF-8: {error}") from error
