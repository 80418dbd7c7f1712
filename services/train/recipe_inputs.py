"""Reads and measures what `resolve` needs to know: the recipe file, the flags, and facts about the model and data."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from capcritic.common.console import say
from capcritic.common.dataset import Example
from capcritic.common.errors import SettingError, suggest
from capcritic.common.settings import Override
from capcritic.common.tokenizer import choose_tokenizer, tokenize
from capcritic.common.user_source import is_import_name
from capcritic.embedder.precision import supports_int8
from capcritic.learner.policies import user_base
from capcritic.learner.policies.captioner import Captioner
from capcritic.learner.policies.pretrained.families import is_chat_model, read_model_type
from capcritic.learner.saved_model import SavedModel
from capcritic.learner.training.length_probe import fit_length_limit
from capcritic.learner.user_captioner import UserCaptioner
from capcritic.reward_server.rewards.base import Reward
from capcritic.reward_server.rewards.default import (
    DEFAULT_FOR_LONG_REFERENCES,
    announce_default_reward,
    default_reward,
    references_seem_english,
)
from capcritic.reward_server.rewards.registry import parse_added_reward, parse_reward_weights, reward_name
from capcritic.services.options import TrainOptions
from capcritic.services.recipes.facts import CaptionFacts, DataFacts, Defaults, Flags, ModelFacts, TrainingFacts
from capcritic.services.recipes.files import builtin_recipes, read_recipe_file
from capcritic.services.recipes.fitting import LENGTH_LIMIT, TOKENIZER
from capcritic.services.recipes.layers import CAPTIONER_KIND, CAPTIONER_SETTINGS
from capcritic.services.recipes.migration import added_rewards_follow_data
from capcritic.services.recipes.resolution import Resolution, resolve
from capcritic.services.recipes.schema import apply_overrides, flatten_layer
from capcritic.services.train.data import TrainingData
from capcritic.services.train.run_folder import RunFolder

_MAX_SAMPLED_CAPTIONS = 50_000


class RecipeResolver:
    """Collects facts as a command learns them, and resolves the recipe again after each. It prints each note once."""

    resolution: Resolution
    """The latest result, for the facts that are known so far."""

    def __init__(
        self, options: TrainOptions, flags: Flags, earlier: SavedModel | None, user_captioner: UserCaptioner | None
    ) -> None:
        name = _recipe_name(options)
        self._recipe_file = read_recipe_file(name) if name else None
        self._defaults = Defaults.read()
        self._flags = flags
        self._data = DataFacts(is_sample=not options.data)
        self._printed_notes: set[str] = set()

        self._model = ModelFacts()
        if earlier:
            # The model itself is asked whether it is a chat model, since its base may be gone or have moved.
            self._model = ModelFacts(earlier_recipe=earlier.card.recipe, is_chat=earlier.is_chat)
        self._resolve()

        pretrained = self.resolution.recipe.model.pretrained
        if pretrained and not earlier:
            self._model = ModelFacts(is_chat=is_chat_model(pretrained), model_type=read_model_type(pretrained))
            self._resolve()

        model_settings = self.resolution.recipe.model
        if user_captioner and model_settings.is_user_captioner and not earlier:
            self._model = ModelFacts(captioner_settings=user_captioner.complete_settings(model_settings.settings))
            self._resolve()

        self.built_in = self._built_in_name(name)
        """The built-in recipe that the command uses, or "". A run records it, to check the command that resumes it."""

    def add_resumed_captions(self, examples: Sequence[Example], reading_version: int) -> None:
        """Resolves the command as it would have been when an existing run began, to compare it with that run."""
        self._flags = replace(self._flags, added_rewards_follow_data=added_rewards_follow_data(reading_version))
        self._data = replace(self._data, captions=measure_captions(examples))
        self._resolve()

    def add_captions(self, examples: Sequence[Example]) -> None:
        """Fits a new run's rewards, prompt and tokenizer to its captions."""
        captions = measure_captions(examples)
        if TOKENIZER in self.resolution.open_keys:
            tokenizer = choose_tokenizer(_all_captions(examples), preferred=self.resolution.recipe.model.tokenizer)
            captions = replace(captions, tokenizer=tokenizer)

        self._data = replace(self._data, captions=captions)
        self._resolve()
        for name in self.resolution.fitted_rewards:
            announce_default_reward(name)

    def add_training_split(
        self, data: TrainingData, model: SavedModel | None, learner_count: int, device: torch.device
    ) -> None:
        """Fits a new run to its training split. `model` is the one that it starts from, unless it trains a new one."""
        captioner = model.captioner if model else None
        tokenizer = self.resolution.recipe.model.tokenizer
        self._data = replace(self._data, training=measure_training(data, tokenizer, captioner, learner_count, device))
        if captioner:
            self._model = replace(self._model, max_caption_tokens=captioner.max_caption_tokens)
        self._resolve()

        # After XE, a model writes captions as long as the references. Without XE, only sampling shows their length.
        skips_xe = not self._model.earlier_recipe and not self.resolution.recipe.xe.epochs
        if model and skips_xe and LENGTH_LIMIT in self.resolution.open_keys:
            self._add_sampled_length(model.to(device), data)

    def _add_sampled_length(self, model: SavedModel, data: TrainingData) -> None:
        say("Sampling some captions, to fit the length limit to them.")
        recipe = self.resolution.recipe
        examples = [photo.example for photo in data.photos["train"]]
        limit = fit_length_limit(model, examples, recipe.decoding.max_length, recipe.rl.temperature, recipe.seed)

        self._model = replace(self._model, sampled_length_limit=limit)
        self._resolve()

    def _resolve(self) -> None:
        self.resolution = resolve(self._defaults, self._model, self._data, self._recipe_file, self._flags)
        for note in self.resolution.notes:
            if note not in self._printed_notes:
                say(note)
                self._printed_notes.add(note)

    def _built_in_name(self, name: str | None) -> str:
        if name is None:
            return "sample" if self._data.is_sample else ""
        return name.lower() if name.lower() in builtin_recipes() else ""


def _recipe_name(options: TrainOptions) -> str | None:
    """Returns the recipe's name or path. A run that began without `--default-recipe` is resumed without it."""
    default = options.default_recipe
    if options.recipe or options.start or not default:
        return options.recipe or None
    if default.lower() not in builtin_recipes():
        raise SettingError(f"--default-recipe takes a built-in recipe. {suggest(default, builtin_recipes())}")

    if options.out is not None:
        run = RunFolder(options.out)
        if run.has_begun and run.record.built_in != default.lower():
            return None
    return default


def captioner_in_model_option(options: TrainOptions) -> UserCaptioner | None:
    """Returns the user's own captioner if `--model` gives one, or None if it is absent or gives a pretrained model."""
    model: object = options.model
    if model is None or isinstance(model, os.PathLike):
        return None
    if isinstance(model, str) and (not is_import_name(model) or Path(model).is_dir()):
        return None
    return UserCaptioner.from_spec(model)


def captioner_in_settings(options: TrainOptions, flags: Flags) -> UserCaptioner | None:
    """Returns the user's own captioner if `--set` or the recipe file gives one as `model.kind`."""
    recipe_name = _recipe_name(options)
    recipe_values = read_recipe_file(recipe_name).all_values if recipe_name else {}
    kind = flatten_layer(apply_overrides(recipe_values, flags.overrides)).get(CAPTIONER_KIND)
    if isinstance(kind, str) and is_import_name(kind):
        return UserCaptioner.from_spec(kind)
    return None


def read_flags(options: TrainOptions, user_captioner: UserCaptioner | None) -> Flags:
    """Returns the settings that the options give. Where two give the same setting, the later one here wins.

    `user_captioner` is the result of `captioner_in_model_option`.
    """
    # Beside `--from`, a class only says which code the earlier model may run.
    is_class = user_captioner is not None and user_captioner.instance is None
    if options.start and options.model is not None and not is_class:
        raise SettingError("--model and --from each name the model to start from. Give one of them.")

    overrides = _reward_object_settings(options)
    if user_captioner and user_captioner.instance is not None:
        overrides += _captioner_instance_settings(user_captioner.instance)
    overrides += _python_settings(options.settings)
    overrides += options.overrides or []
    overrides += _shorthand_flags(options, user_captioner)
    return Flags(overrides, [parse_added_reward(text) for text in options.more_rewards or ()])


def _reward_object_settings(options: TrainOptions) -> list[Override]:
    """Returns the settings of the `Reward` objects that a Python call gives, so that the recipe records them."""
    overrides: list[Override] = []
    for reward in parse_reward_weights(options.rewards or ()):
        if isinstance(reward, Reward):
            for key, value in reward.settings.model_dump(mode="json").items():
                overrides.append((f"{reward_name(reward)}.{key}", value))
    return overrides


def _captioner_instance_settings(instance: user_base.Captioner) -> list[Override]:
    """Returns the settings that a user's captioner was built with, so that the recipe records them."""
    return [
        (CAPTIONER_SETTINGS, instance.settings.model_dump(mode="json")),
        (TOKENIZER, instance.vocabulary.tokenizer),
    ]


def _python_settings(settings: Any) -> list[Override]:
    """Converts the `settings` of a Python call: `key=value` strings, or a mapping by dotted key or by table."""
    if isinstance(settings, str):
        return [settings]
    if not isinstance(settings, Mapping):
        return list(settings)

    overrides: list[Override] = []
    for key, value in settings.items():
        # The module in the name of a user's reward may have dots of its own.
        is_dotted_key = "." in key.rpartition(":")[2]
        if isinstance(value, Mapping) and not is_dotted_key:
            overrides += [(f"{key}.{name}", item) for name, item in value.items()]
        else:
            overrides.append((key, value))
    return overrides


def _shorthand_flags(options: TrainOptions, user_captioner: UserCaptioner | None) -> list[Override]:
    """Returns the settings that options such as `--model` and `--accumulate` stand for."""
    overrides: list[Override] = []
    if options.accumulate is not None:
        overrides.append(("rl.micro_batches", options.accumulate))
    if options.rewards is not None:
        weights = {
            reward_name(reward): weight for reward, weight in parse_reward_weights(options.rewards or ()).items()
        }
        overrides.append(("rl.rewards", weights))

    if options.start:  # A run that starts from another has no XE stage, and so no encoder to train.
        return overrides

    if user_captioner:
        overrides.append((CAPTIONER_KIND, user_captioner.name))
    elif options.model is not None:
        overrides.append(("model.pretrained", os.fspath(options.model)))
    if options.accumulate is not None:
        overrides.append(("xe.micro_batches", options.accumulate))
    if options.skip_xe:
        overrides.append(("xe.epochs", 0))
    if options.freeze_encoder:
        overrides.append(("xe.finetune_encoder", False))
    return overrides


def measure_captions(examples: Sequence[Example]) -> CaptionFacts:
    """Returns whether the data has captions, and the language and length of those that may be trained on."""
    has_captions = not examples[0].is_photo_only
    references = [example.captions for example in examples if example.captions and example.split in (None, "train")]
    if not references:
        return CaptionFacts(has_captions)
    return CaptionFacts(
        has_captions,
        is_english=references_seem_english(references),
        are_long=default_reward(references) == DEFAULT_FOR_LONG_REFERENCES,
    )


def measure_training(
    data: TrainingData, tokenizer: str, captioner: Captioner | None, learner_count: int, device: torch.device
) -> TrainingFacts:
    """Counts and tokenizes the training captions. Lengths are in the captioner's tokens, or in words if it is None."""
    captions = _all_captions([photo.example for photo in data.photos["train"]])
    stride = max(math.ceil(len(captions) / _MAX_SAMPLED_CAPTIONS), 1)
    sampled_captions = captions[::stride]

    words = [tokenize(caption, tokenizer) for caption in sampled_captions]
    if captioner:
        token_counts = [len(captioner.vocabulary.encode(caption)) for caption in sampled_captions]
    else:
        token_counts = [len(caption_words) + 1 for caption_words in words]  # One more is the end token.

    return TrainingFacts(
        caption_count=len(captions),
        photo_count=len(data.photos["train"]),
        uncaptioned_photo_count=len(data.uncaptioned),
        validation_photo_count=len(data.photos["val"]),
        words=words,
        token_counts=token_counts,
        has_image_features="image" in data.precomputed,
        supports_int8=supports_int8(device),
        learner_count=learner_count,
    )


def _all_captions(examples: Sequence[Example]) -> list[str]:
    captions: list[str] = []
    for example in examples:
        captions.extend(example.captions)
    return captions
