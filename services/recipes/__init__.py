"""Recipes, which hold all the settings of a training run. The built-in ones are the TOML files in this folder.

`resolution.resolve` decides every setting's value. It takes recipe files from `files`, and facts about the model and
the data from `facts`.
"""

from capcritic.services.recipes.files import builtin_recipes, read_recipe
from capcritic.services.recipes.migration import upgrade_stored_recipe
from capcritic.services.recipes.schema import Recipe, build_recipe, recipe_differences

__all__ = ["Recipe", "build_recipe", "builtin_recipes", "read_recipe", "recipe_differences", "upgrade_stored_recipe"]
