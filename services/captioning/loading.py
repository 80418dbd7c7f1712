"""Loads the model that `capcritic.load_captioner` names: one that capcritic saved, or a transformers model as it is."""

from pathlib import Path

from capcritic.common.errors import SettingError
from capcritic.common.settings import Layer
from capcritic.embedder.prompts import CUSTOM_PROMPT_MAX_TOKENS
from capcritic.learner.policies.pretrained.families import is_chat_model, read_model_type
from capcritic.learner.saved_model import SavedModel, find_model, is_transformers_model
from capcritic.learner.settings import ModelSettings
from capcritic.learner.user_captioner import CaptionerSpec, UserCaptioner
from capcritic.services.recipes.facts import Defaults, ModelFacts
from capcritic.services.recipes.model_layer import pretrained_layer
from capcritic.services.recipes.schema import build_recipe, merge_layers
from capcritic.services.train.starting_point import pretrained_model


def load_for_captioning(name: str, own_class: CaptionerSpec | None, prompt: str | None) -> SavedModel:
    """Loads a run's best model, a model folder, or a transformers model. `prompt` replaces the model's own."""
    if not is_transformers_model(name):
        user_captioner = None if own_class is None else UserCaptioner.from_spec(own_class)
        return SavedModel.load(find_model(Path(name)), user_captioner, prompt=prompt)

    if own_class is not None:
        raise SettingError(f"{name} is a transformers model, so it needs no class of yours.")
    return _load_zero_shot(name, prompt)


def _load_zero_shot(name: str, prompt: str | None) -> SavedModel:
    """Loads a transformers model as a run with `--model` would begin with it, but with greedy decoding."""
    facts = ModelFacts(is_chat=is_chat_model(name), model_type=read_model_type(name))
    defaults = pretrained_layer(Defaults.read(), ModelSettings(pretrained=name), facts)
    chosen: Layer = {"model": {"pretrained": name}, "decoding": {"beam": 1}}
    layers = [defaults, chosen]
    if prompt is not None:
        layers.append({"model": {"prompt": prompt}, "decoding": {"max_length": CUSTOM_PROMPT_MAX_TOKENS}})
    recipe = build_recipe(merge_layers(*layers), name)

    model = pretrained_model(recipe, name)
    max_length = int(min(recipe.decoding.max_length, model.captioner.max_caption_tokens))
    model.card.decoding = recipe.decoding.model_copy(update={"max_length": max_length})
    return model
