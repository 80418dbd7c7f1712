"""What differs between the kinds of model: where the two halves are, which tokens frame a caption, how text is read."""

import inspect
from abc import ABC, abstractmethod
from types import SimpleNamespace
from typing import Any, ClassVar

import transformers
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from capcritic.embedder.pretrained import loading, located, require_whole_model


class Family(ABC):
    class_name: ClassVar[str]
    tower: ClassVar[str]
    """The image half's name in the model."""
    cross_attends: ClassVar[bool] = True

    def __init__(self, model: Any) -> None:
        self.model = model

    @property
    @abstractmethod
    def decoder(self) -> Any:
        """The part that has the text's configuration and the output layer."""

    @abstractmethod
    def start_and_end(self, pieces: Any) -> tuple[int | None, int | None]:
        """As the model's own `generate` has them."""

    def prepared(self, image: Tensor) -> Tensor:
        return image

    def read(self, ids: Tensor, image: Tensor, cache: Any) -> Tensor:
        """The logits after `ids`, which follow what the cache holds and are added to it."""
        return self.decoder(input_ids=ids, encoder_hidden_states=image, cache=cache, use_cache=True).logits


class GivenOutput(nn.Module):
    """Takes the image half's place in the model. It is handed that half's output, which may come from the cache."""

    def forward(self, pixel_values: Tensor, **_: Any) -> SimpleNamespace:
        return SimpleNamespace(last_hidden_state=pixel_values[:, 0])


class VisionEncoderDecoder(Family):
    class_name, tower = "VisionEncoderDecoderModel", "encoder"

    @property
    def decoder(self) -> Any:
        return self.model.decoder

    def start_and_end(self, pieces: Any) -> tuple[int | None, int | None]:
        # A model that was just joined from two parts has these only in its decoder, or in its tokenizer.
        places = (self.model.generation_config, self.model.config, self.decoder.config, pieces)
        start = first_id(places, "decoder_start_token_id", "bos_token_id", "cls_token_id")
        return start, first_id(places, "eos_token_id", "sep_token_id")

    def prepared(self, image: Tensor) -> Tensor:
        return self.model.enc_to_dec_proj(image) if hasattr(self.model, "enc_to_dec_proj") else image


class Blip(Family):
    class_name, tower = "BlipForConditionalGeneration", "vision_model"

    @property
    def decoder(self) -> Any:
        return self.model.text_decoder

    def start_and_end(self, pieces: Any) -> tuple[int | None, int | None]:
        return self.decoder.config.bos_token_id, self.decoder.config.sep_token_id


class Git(Family):
    class_name, tower, cross_attends = "GitForCausalLM", "git.image_encoder", False

    @property
    def decoder(self) -> Any:
        return self.model

    def start_and_end(self, pieces: Any) -> tuple[int | None, int | None]:
        places = (self.model.generation_config, self.model.config)
        return first_id(places, "bos_token_id"), first_id(places, "eos_token_id")

    def read(self, ids: Tensor, image: Tensor, cache: Any) -> Tensor:
        # The image's tokens come first in the cache, and do not count as positions.
        held = cache.get_seq_length()
        first = held - image.shape[1] if held else 0
        positions = self.model.git.embeddings.position_ids[:, first : first + ids.shape[1]]
        pixels = None if held else image[:, None]
        return self.model(ids, position_ids=positions, pixel_values=pixels, cache=cache, use_cache=True).logits


FAMILIES: dict[str, type[Family]] = {"vision-encoder-decoder": VisionEncoderDecoder, "blip": Blip, "git": Git}


def family_of(name: str) -> type[Family] | None:
    """From the configuration alone. None is a chat model, which needs no family. Raises ValueError for any other."""
    source, place = located(name)
    config, _ = transformers.PreTrainedConfig.get_config_dict(source, **place)
    kind, classes = config.get("model_type"), config.get("architectures") or []
    if kind is None:
        require_whole_model(name)
        raise ValueError("it has no config.json with a model_type")
    family = FAMILIES.get(kind)
    if family and config.get("num_image_with_embedding"):
        raise ValueError("it describes videos, not images")
    if family and classes in ([], [family.class_name]):
        return family
    writer = None if family else MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(kind)
    if writer and not config.get("is_encoder_decoder") and _takes_cached_photos(getattr(transformers, writer)):
        return None
    if writer or "AutoModelForCausalLM" in config.get("auto_map", {}):
        raise ValueError(
            f"a {kind} model {'does not take its photos as tokens of a chat' if writer else 'needs its own code'}. "
            "Train it with TRL, and give that capcritic's rewards through capcritic.adapters.TrlReward."
        )
    known = ", ".join(each.class_name for each in FAMILIES.values())
    raise ValueError(f"it is a {', '.join(classes) or kind}, not a chat model that sees photos, nor one of {known}.")


def is_chat_model(name: str) -> bool:
    with loading(f"'{name}'", "a captioner"):
        return family_of(name) is None


def _takes_cached_photos(model_class: Any) -> bool:
    return "mm_encoder_outputs" in inspect.signature(model_class.forward).parameters


def first_id(places: tuple[Any, ...], *names: str) -> int | None:
    ids = (getattr(place, name, None) for name in names for place in places)
    found = next((each for each in ids if each not in (None, [])), None)
    return found[0] if isinstance(found, list) else found
