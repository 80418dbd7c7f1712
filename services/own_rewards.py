"""Finding a run's own reward functions, and trying them before any long work."""

from collections.abc import Sequence

from capcritic.common.console import say
from capcritic.common.dataset import Split
from capcritic.common.errors import SettingError
from capcritic.reward_server.own_rewards import Facts, OwnFunction, is_own
from capcritic.services.recipes import Recipe
from capcritic.services.training_data import TrainingData


def own_functions(recipe: Recipe, from_service: bool) -> tuple[OwnFunction, ...]:
    names = [*filter(is_own, recipe.rl.rewards)] if recipe.rl.steps else []
    if names and from_service:
        raise SettingError(
            f"A reward service runs no code of its clients, so {names[0]} needs --rewards ray or inline."
        )
    return tuple(map(OwnFunction.find, names))


def facts_of(data: TrainingData, split: Split) -> list[Facts]:
    """Sorted by id, as a reference set's images are."""
    examples = (photo.example for photo in data.photos[split])
    return sorted((str(each.image_id), str(each.path.absolute()), each.captions) for each in examples)


def try_out(functions: Sequence[OwnFunction], data: TrainingData) -> None:
    for function in functions:
        say(f"Trying the reward {function.name}, from {function.path}.")
        fact = facts_of(data, "train")[0]
        function([fact[2][0], ""], [fact, fact])  # A sample can be empty.
