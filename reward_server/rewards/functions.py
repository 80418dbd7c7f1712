"""Turns a user's function into a `Reward`."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from capcritic.common.errors import RewardCodeError, format_name_list
from capcritic.embedder.serving.models import open_model_input
from capcritic.embedder.serving.server import NO_MODELS
from capcritic.reward_server.rewards import calls, results
from capcritic.reward_server.rewards.base import Reward, Scores, needed_columns
from capcritic.reward_server.rewards.batch import Batch
from capcritic.reward_server.rewards.needs import COLUMN_PREFIX, PROMPT
from capcritic.reward_server.sets.caption_set import CaptionSet

# A function with `**kwargs` gets all of these arguments that the batch has.
_USUAL_ARGUMENTS = ("captions", "references", "image_ids", "images")
_NEED_BY_ARGUMENT = {"references": "references", "images": "photo"}
# In a dict of parts, these keys hold the reward itself. verl uses "score" and EasyR1 uses "overall", and the other two
# are obvious names.
_KEYS_FOR_THE_REWARD = ("score", "reward", "total", "overall")


class FunctionReward(Reward):
    """A reward that calls a function with the arguments that its signature names."""

    needs: Collection[str] = ()

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        parameters = inspect.signature(function).parameters
        if "captions" not in parameters:
            raise RewardCodeError(
                f"The reward {name} must take 'captions'. It may also take references, image_ids, images, prompts "
                "and any column of the data."
            )
        takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

        self._function = function
        self._name = name
        self._arguments = [argument for argument in _USUAL_ARGUMENTS if takes_any_keyword or argument in parameters]
        self._column_by_argument = _columns_in_signature(parameters)
        self.needs = [need for argument, need in _NEED_BY_ARGUMENT.items() if argument in parameters]
        self.needs += [COLUMN_PREFIX + column for column in self._column_by_argument.values()]

    def score(self, batch: Batch, state: None) -> Scores:
        arguments = {argument: list(batch.columns[column]) for argument, column in self._column_by_argument.items()}
        for argument in self._arguments:
            values = _usual_argument(argument, batch)
            if values:
                arguments[argument] = values

        result = calls.wait_if_async(self._function(**arguments))
        if isinstance(result, list | tuple) and result and all(isinstance(row, Mapping) for row in result):
            result = self._parts_from_rows(result)
        if isinstance(result, Mapping) and result:
            return self._scores_from_parts(result, batch)
        return Scores(result)

    def check(self, data: CaptionSet, corpus: CaptionSet) -> None:
        """Tries the function on the first image, so that a fault in it shows before any long work."""
        captions = data.trial_captions
        numbers = np.zeros(len(captions), np.int64)
        batch = Batch(
            captions=captions,
            completions=captions,
            image_ids=[data.ids[0]] * len(captions),
            data=data,
            numbers=numbers,
            ended=np.ones(len(captions), np.bool_),
            models=NO_MODELS,
            photos=[data.photos[0]] * len(captions) if data.photos else (),
            columns={name: data.column(name, numbers.tolist()) for name in needed_columns([self])},
        )
        calls.score(self, batch, None)

    def _parts_from_rows(self, rows: Collection[Mapping[str, Any]]) -> dict[str, list[Any]]:
        """Converts a list with a dict of parts for each caption into a dict with a list of values for each part."""
        parts: dict[str, list[Any]] = {part: [] for part in next(iter(rows))}
        for row in rows:
            if row.keys() != parts.keys():
                raise RewardCodeError(
                    f"The reward {self._name} must give the same parts for each caption, and gave "
                    f"{format_name_list(list(parts))} for one and {format_name_list(list(row))} for another."
                )
            for part, value in row.items():
                parts[part].append(value)
        return parts

    def _scores_from_parts(self, result: Mapping[str, Any], batch: Batch) -> Scores:
        """Returns the scores for a dict of parts.

        The reward is the part that is named "score", "reward", "total" or "overall", or else the sum of the parts.
        """
        parts = results.check_parts(self._name, result, batch.captions)
        reward_keys = [key for key in parts if key.lower() in _KEYS_FOR_THE_REWARD]
        if len(reward_keys) > 1:
            raise RewardCodeError(
                f"The reward {self._name} gave {format_name_list(reward_keys)}. Only one can be the reward."
            )
        if reward_keys:
            values = parts.pop(reward_keys[0])
            return Scores(values, parts)
        return Scores(np.sum(list(parts.values()), axis=0), parts)


def _columns_in_signature(parameters: Mapping[str, inspect.Parameter]) -> dict[str, str]:
    """Returns the column of the data that each of the function's parameters asks for.

    A parameter with a default value is the function's own setting, and asks for no column.
    """
    columns = {}
    for argument, parameter in parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if argument in _USUAL_ARGUMENTS or is_variadic or parameter.default is not parameter.empty:
            continue
        columns[argument] = PROMPT if argument == "prompts" else argument
    return columns


def _usual_argument(argument: str, batch: Batch) -> list[Any]:
    """Returns the batch's value for `captions`, `references`, `image_ids` or `images`.

    The value is a new list, which the user's function may change. The list is empty if the batch lacks that input.
    """
    if argument == "captions":
        # A function gets the uncut completions, since it may judge their tags.
        return list(batch.completions)
    if argument == "image_ids":
        return list(batch.image_ids)
    if argument == "references":
        return [list(texts) for texts in batch.references] if batch.data.references else []
    images = {photo: photo.current_path or open_model_input(photo) for photo in set(batch.photos)}
    return [images[photo] for photo in batch.photos]
