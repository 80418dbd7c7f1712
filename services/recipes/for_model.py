"""The `pretrained` recipe, as it suits the model that is to be fine-tuned."""

from collections.abc import Mapping
from typing import Any

from capcritic.common.settings import Layer
from capcritic.services.recipes import layered, read_recipe

PRETRAINED = "pretrained"
SHORT_PROMPT, LONG_PROMPT = "Write a short caption for this photo.", "Describe this photo in detail."
_CHAT: Layer = {"model": {"prompt": SHORT_PROMPT, "lora_rank": 16}, "report": {"rewards": ["critic"]}}
# An adapter's learning rates would ruin the model's own weights. These are usual values, and are not tuned.
_ALL_WEIGHTS: Layer = {
    "xe": {"batch_size": 32, "lr": 5e-5},
    "rl": {"lr": 1e-5, "temperature": 1.0},
    "checkpoint": {"every_seconds": 600},  # One is four times the size of the model.
}


def recipe_for(given: Mapping[str, Any], is_chat: bool) -> Layer:
    """`given` are the `model` settings that the user chose."""
    layer = layered(read_recipe(PRETRAINED), _CHAT if is_chat else {"xe": {"finetune_encoder": True}})
    return layer if (layer.get("model", {}) | dict(given)).get("lora_rank") else layered(layer, _ALL_WEIGHTS)
