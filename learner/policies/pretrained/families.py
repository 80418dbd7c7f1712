"""The families of image-to-text models: where each keeps its vision tower and decoder, and how to call them."""

import inspect
import math
from abc import ABC, abstractmethod
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from capcritic.embedder.pretrained import (
    load_pretrained_component,
    load_processor,
    loading_model,
    reject_peft_adapter,
    split_revision,
)

_USE_TRL = "Train it with TRL, and give that capcritic's rewards through capcritic.adapters.TrlReward."
_TYPES_WITHOUT_A_SEPARATE_BODY = ("llama4", "nemotron_h_omni")


class Processors(NamedTuple):
    """What turns a photo and a text into a model's inputs."""

    image_processor: Any
    hf_tokenizer: Any
    to_save: list[Any]
    """The objects that a saved model's folder needs, so that transformers can load those two again."""


class CaptionStart(NamedTuple):
    """The fixed beginning of every caption."""

    text: str = ""
    forced_id: int | None = None
    """A token that the model's `generate` always writes first."""


class Family(ABC):
    """An adapter for one class of transformers model that has no chat template."""

    class_name: ClassVar[str]
    """The name of the model's class in transformers."""
    tower_path: ClassVar[str]
    """The path of the vision tower among the model's submodules."""
    cross_attends: ClassVar[bool] = True
    """Whether the decoder reads the image by cross-attention, and not as tokens before the text."""

    def __init__(self, model: Any) -> None:
        self.model = model

    @property
    @abstractmethod
    def decoder(self) -> Any:
        """The submodule that has the text configuration and the output layer."""

    @abstractmethod
    def start_and_end_ids(self, hf_tokenizer: Any) -> tuple[int | None, int | None]:
        """Returns the ids with which the model's `generate` starts and ends a caption."""

    def load_processors(self, name: str) -> Processors:
        """Loads the image processor and the tokenizer."""
        image_processor = load_pretrained_component(transformers.AutoImageProcessor, name)
        hf_tokenizer = load_pretrained_component(transformers.AutoTokenizer, name)
        return Processors(image_processor, hf_tokenizer, to_save=[image_processor, hf_tokenizer])

    def caption_start(self, prompt: str) -> CaptionStart:
        """Returns what the decoder reads between its start token and the caption."""
        return CaptionStart(text=prompt)

    def project_image(self, image: Tensor) -> Tensor:
        """Converts the vision tower's output to what the decoder reads."""
        return image

    def run_decoder(self, ids: Tensor, image: Tensor, cache: Any) -> Tensor:
        """Returns the logits after each of `ids`, which follow the tokens in the KV cache and are added to it."""
        return self.decoder(input_ids=ids, encoder_hidden_states=image, cache=cache, use_cache=True).logits


class PassThroughTower(nn.Module):
    """A stand-in for a model's vision tower. It is given the real tower's output as its pixels, and returns that.

    The model can then run on features that come from the feature cache.
    """

    def forward(self, pixel_values: Tensor, **_: Any) -> SimpleNamespace:
        return SimpleNamespace(last_hidden_state=pixel_values[:, 0])


class VisionEncoderDecoder(Family):
    """Any image encoder joined to any text decoder, such as ViT and GPT-2."""

    class_name = "VisionEncoderDecoderModel"
    tower_path = "encoder"

    @property
    def decoder(self) -> Any:
        return self.model.decoder

    def start_and_end_ids(self, hf_tokenizer: Any) -> tuple[int | None, int | None]:
        # A model that was just joined from two parts has these ids only in its decoder, or in its tokenizer.
        configs = (self.model.generation_config, self.model.config, self.decoder.config, hf_tokenizer)
        start_id = find_token_id(configs, "decoder_start_token_id", "bos_token_id", "cls_token_id")
        end_id = find_token_id(configs, "eos_token_id", "sep_token_id")
        return start_id, end_id

    def project_image(self, image: Tensor) -> Tensor:
        if hasattr(self.model, "enc_to_dec_proj"):
            return self.model.enc_to_dec_proj(image)
        return image


class Blip(Family):
    """BLIP's captioning model."""

    class_name = "BlipForConditionalGeneration"
    tower_path = "vision_model"

    @property
    def decoder(self) -> Any:
        return self.model.text_decoder

    def start_and_end_ids(self, hf_tokenizer: Any) -> tuple[int | None, int | None]:
        return self.decoder.config.bos_token_id, self.decoder.config.sep_token_id


class Git(Family):
    """GIT, whose decoder reads the image as tokens before the text."""

    class_name = "GitForCausalLM"
    tower_path = "git.image_encoder"
    cross_attends = False

    @property
    def decoder(self) -> Any:
        return self.model

    def start_and_end_ids(self, hf_tokenizer: Any) -> tuple[int | None, int | None]:
        configs = (self.model.generation_config, self.model.config)
        return find_token_id(configs, "bos_token_id"), find_token_id(configs, "eos_token_id")

    def run_decoder(self, ids: Tensor, image: Tensor, cache: Any) -> Tensor:
        cached_length = cache.get_seq_length()
        if cached_length:
            # The image's tokens come first in the cache, and do not count as positions.
            first_position = cached_length - image.shape[1]
            pixels = None
        else:
            first_position = 0
            pixels = image[:, None]
        positions = self.model.git.embeddings.position_ids[:, first_position : first_position + ids.shape[1]]
        return self.model(ids, position_ids=positions, pixel_values=pixels, cache=cache, use_cache=True).logits


class Florence2(Family):
    """Florence-2, whose text encoder reads the image and a task prompt, and whose decoder cross-attends to that."""

    class_name = "Florence2ForConditionalGeneration"
    tower_path = "model.vision_tower"

    @property
    def decoder(self) -> Any:
        return self.model

    def load_processors(self, name: str) -> Processors:
        self._processor = load_processor(name)
        return Processors(self._processor.image_processor, self._processor.tokenizer, to_save=[self._processor])

    def start_and_end_ids(self, hf_tokenizer: Any) -> tuple[int | None, int | None]:
        configs = (self.model.generation_config, self.model.config.text_config)
        return find_token_id(configs, "decoder_start_token_id"), find_token_id(configs, "eos_token_id")

    def caption_start(self, prompt: str) -> CaptionStart:
        # The prompt goes to the text encoder. The processor replaces a task such as "<CAPTION>" with its wording.
        inputs = self._processor(text=prompt, images=Image.new("RGB", (64, 64)), return_tensors="pt")
        ids = inputs["input_ids"][0]
        self._task_ids = ids[ids != self._processor.image_token_id]
        return CaptionStart(forced_id=self._processor.tokenizer.bos_token_id)

    def project_image(self, image: Tensor) -> Tensor:
        side = math.isqrt(image.shape[1])
        feature_map = image.transpose(1, 2).unflatten(2, (side, side))
        image_tokens = self.model.model.multi_modal_projector(feature_map)

        task_tokens = self.model.get_input_embeddings()(self._task_ids.to(image.device))
        tokens = torch.cat([image_tokens, task_tokens.expand(len(image), -1, -1)], dim=1)
        return self.model.get_encoder()(inputs_embeds=tokens).last_hidden_state

    def run_decoder(self, ids: Tensor, image: Tensor, cache: Any) -> Tensor:
        encoded = BaseModelOutput(last_hidden_state=image)
        return self.model(decoder_input_ids=ids, encoder_outputs=encoded, cache=cache, use_cache=True).logits


FAMILIES: dict[str, type[Family]] = {
    "vision-encoder-decoder": VisionEncoderDecoder,
    "blip": Blip,
    "git": Git,
    "florence2": Florence2,
}
"""The families, by the `model_type` in a model's configuration."""


def detect_family(name: str) -> type[Family] | None:
    """Returns the model's family, or None for a chat model, which needs none. Only the configuration is read.

    Raises `ValueError` for a model that cannot be trained.
    """
    config = _read_config(name)
    model_type = config.get("model_type")
    architectures = config.get("architectures") or []
    if model_type is None:
        reject_peft_adapter(name)
        raise ValueError("it has no config.json with a model_type")

    if model_type in FAMILIES:
        family = FAMILIES[model_type]
        if config.get("num_image_with_embedding"):
            raise ValueError("it describes videos, not images")
        if family is Florence2 and "auto_map" in config:
            raise ValueError("it needs its own code. florence-community on the hub has the same weights without that")
        if architectures in ([], [family.class_name]):
            return family
    elif model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        class_name = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[model_type]
        if model_type in _TYPES_WITHOUT_A_SEPARATE_BODY:
            raise ValueError(f"a {model_type} model cannot be run without its output layer. {_USE_TRL}")
        if not config.get("is_encoder_decoder") and _accepts_image_features(getattr(transformers, class_name)):
            return None
        raise ValueError(f"a {model_type} model does not take its photos as tokens of a chat. {_USE_TRL}")

    if "AutoModelForCausalLM" in config.get("auto_map", {}):
        raise ValueError(f"a {model_type} model needs its own code. {_USE_TRL}")
    description = ", ".join(architectures) or model_type
    supported = ", ".join(family.class_name for family in FAMILIES.values())
    raise ValueError(f"it is a {description}, not a chat model that sees photos, nor one of {supported}.")


def is_chat_model(name: str) -> bool:
    """Returns whether the model is a chat model. Raises `SettingError` for a model that cannot be trained."""
    with loading_model(f"'{name}'", "a captioner"):
        return detect_family(name) is None


def read_model_type(name: str) -> str:
    """Returns the `model_type` in the configuration of a model that `is_chat_model` has accepted."""
    return _read_config(name)["model_type"]


def _read_config(name: str) -> dict[str, Any]:
    source, hub_options = split_revision(name)
    config, _ = transformers.PreTrainedConfig.get_config_dict(source, **hub_options)
    return config


def _accepts_image_features(model_class: Any) -> bool:
    """Returns whether the model's `forward` can take its vision tower's cached output in place of pixels."""
    return "mm_encoder_outputs" in inspect.signature(model_class.forward).parameters


def find_token_ids(configs: tuple[Any, ...], *attributes: str) -> list[int]:
    """Returns the first ids that are set, trying each attribute on all of `configs` before the next attribute."""
    for attribute in attributes:
        for config in configs:
            value = getattr(config, attribute, None)
            if value not in (None, []):
                return value if isinstance(value, list) else [value]
    return []


def find_token_id(configs: tuple[Any, ...], *attributes: str) -> int | None:
    """Returns the first of `find_token_ids`, or None."""
    return next(iter(find_token_ids(configs, *attributes)), None)
