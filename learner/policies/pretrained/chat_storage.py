"""Loads a chat model, with or without a LoRA adapter, and saves the weights that were trained."""

import re
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from pydantic import BaseModel, Field
from torch import nn

from capcritic.embedder.devices import uses_bf16
from capcritic.embedder.image_budget import configure_images
from capcritic.embedder.pretrained import (
    STORED_DIGEST_PREFIX,
    load_pretrained_component,
    load_processor,
    load_weights,
    loading_model,
    reject_peft_adapter,
    silence_transformers,
    split_revision,
    stored_weights_digest,
    weights_digest,
)
from capcritic.learner.policies.pretrained.chat_captioner import ChatCaptioner
from capcritic.learner.policies.pretrained.chat_prompt import ReplyVocabulary, build_conversation
from capcritic.learner.policies.pretrained.chat_vision import ChatVisionTower
from capcritic.learner.policies.pretrained.families import find_token_ids
from capcritic.learner.policies.pretrained.storage import build_generation_config
from capcritic.learner.settings import MAX_LORA_RANK, DecodingSettings, ModelSettings

_ADAPTER_CONFIG_FILE = "adapter_config.json"
_ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"

_Hasher = Callable[[nn.Module], str]


class _AdapterConfig(BaseModel):
    """The fields of peft's configuration that we read. The rest is ignored, since it can name a module to import."""

    base_model_name_or_path: str
    revision: str | None = None
    r: int = Field(ge=1, le=MAX_LORA_RANK)
    lora_alpha: int
    target_modules: str


@dataclass(frozen=True)
class ChatModel:
    """A loaded chat model. Its captioner, its vision tower and its adapter all refer to one transformers model."""

    captioner: ChatCaptioner
    tower: ChatVisionTower
    lora: Any = None
    """peft's wrapper of the model, or None if the whole language model is trained."""
    base_digest: str | None = None
    """A digest of the base model's weights, if there is an adapter."""
    base_tile_grids: list[list[int]] | None = None
    """The grids of tiles in the base model's configuration, if it has any and there is an adapter."""

    def move(self, device: torch.device) -> None:
        """Moves the model to `device`. With an adapter, the frozen weights become bf16 if the device suits that.

        The trained weights stay in float32, since bf16 would round a small update away.
        """
        if self.lora:
            frozen_dtype = torch.bfloat16 if uses_bf16(device) else torch.float32
            for weight in self.captioner.parameters():
                if not weight.requires_grad:
                    weight.data = weight.data.to(frozen_dtype)
        self.captioner.to(device)

    def save(self, decoding: DecodingSettings, folder: Path) -> None:
        """Saves the adapter, or the whole model if it has none, with the processor and the generation settings."""
        model = self.captioner.model
        model.generation_config = build_generation_config(self.captioner.vocabulary, decoding)
        with silence_transformers():
            if self.lora:
                self.lora.save_pretrained(folder, save_embedding_layers=False)
                (folder / "README.md").unlink()  # peft writes an empty model card.
                model.generation_config.save_pretrained(folder)
            else:
                model.save_pretrained(folder)
            self._processor_to_save().save_pretrained(folder)

    def _processor_to_save(self) -> Any:
        """Returns the processor, with the grids of tiles that the model will have when transformers loads the folder.

        An adapter's folder cannot change its base model's configuration, and other grids would make that model fail.
        """
        if self.base_tile_grids is None:
            return self.tower.processor
        processor = copy(self.tower.processor)
        processor.image_processor = copy(processor.image_processor)
        processor.image_processor.image_grid_pinpoints = self.base_tile_grids
        return processor

    def load_adapter_weights(self, folder: Path) -> None:
        """Replaces the adapter's weights with those that are saved in `folder`."""
        with loading_model(f"'{folder}'", "a captioner"):
            import peft

            weights = safetensors.torch.load_file(folder / _ADAPTER_WEIGHTS_FILE)
            current_weights = peft.get_peft_model_state_dict(self.lora, save_embedding_layers=False)
            if weights.keys() != current_weights.keys():
                raise ValueError(f"its {_ADAPTER_WEIGHTS_FILE} is not for this model's layers")
            peft.set_peft_model_state_dict(self.lora, weights)

    def merge_adapter(self) -> "ChatModel":
        """Merges the adapter into the base weights in place, and returns the result. Do not use `self` afterwards."""
        self.captioner.float()  # A sum in bf16 would round much of the adapter away.
        merged_model = self.lora.merge_and_unload()
        merged_model.config.dtype = torch.float32
        return ChatModel(self.captioner, self.tower)


def load_chat(name: str, settings: ModelSettings) -> ChatModel:
    """Loads a full chat model, and adds a new adapter if the settings have a `lora_rank`."""
    with loading_model(f"'{name}'", "a captioner"):
        reject_peft_adapter(name)
        return _load(name, settings, processor_name=name, adapter=None, hash_weights=stored_weights_digest)


def load_adapted(folder: Path, settings: ModelSettings, base_digest: str | None) -> ChatModel:
    """Loads a saved adapter and the base model that it names, whose weights must still have `base_digest`."""
    config_path = folder / _ADAPTER_CONFIG_FILE
    with loading_model(f"'{folder}'", "a captioner"):
        adapter = _AdapterConfig.model_validate_json(config_path.read_bytes())

    base_name = adapter.base_model_name_or_path
    if adapter.revision:
        base_name += f"@{adapter.revision}"
    # An adapter from an earlier release names its base by the slower digest.
    hash_weights = stored_weights_digest if str(base_digest).startswith(STORED_DIGEST_PREFIX) else weights_digest
    with loading_model(f"'{base_name}', which {config_path} names,", "the adapter's base model"):
        chat_model = _load(base_name, settings, processor_name=str(folder), adapter=adapter, hash_weights=hash_weights)
        if chat_model.base_digest != base_digest:
            raise ValueError("its weights are not those that the adapter was trained on")

    chat_model.load_adapter_weights(folder)
    return chat_model


def _load(
    name: str, settings: ModelSettings, *, processor_name: str, adapter: _AdapterConfig | None, hash_weights: _Hasher
) -> ChatModel:
    processor = load_processor(processor_name)
    conversation = build_conversation(processor, settings.prompt.strip(), settings.generation_prompt)
    config = load_pretrained_component(transformers.AutoConfig, name)
    base_tile_grids = getattr(config, "image_grid_pinpoints", None)
    configure_images(processor, config, settings.image_tokens, settings.image_options)

    # Frozen weights keep the type that they are stored in, which is mostly bf16, until their device is known.
    dtype = "auto" if settings.lora_rank else torch.float32
    model = load_weights(transformers.AutoModelForImageTextToText, name, config, dtype=dtype)
    model.eval().requires_grad_(False)
    tower = ChatVisionTower(model, processor, conversation.prompt_text)
    vocabulary = ReplyVocabulary(
        processor.tokenizer,
        size=len(model.get_output_embeddings().weight),
        conversation=conversation,
        stop_ids=find_token_ids((model.generation_config, processor.tokenizer), "eos_token_id"),
        tokenizer=settings.tokenizer,
    )

    if not settings.lora_rank:
        model.get_decoder().requires_grad_(True)
        model.get_output_embeddings().requires_grad_(True)
        return ChatModel(ChatCaptioner(model, vocabulary).eval(), tower)

    import peft  # The import takes seconds, which a run without an adapter need not spend.

    base_digest = hash_weights(model)
    if adapter is None:
        adapter = _new_adapter_config(model, name, settings.lora_rank)
    model.name_or_path = adapter.base_model_name_or_path  # peft reads the base model's name from this attribute.
    lora = peft.get_peft_model(model, peft.LoraConfig(**adapter.model_dump()), revision=adapter.revision)
    return ChatModel(
        ChatCaptioner(model, vocabulary).eval(),
        tower,
        lora=lora,
        base_digest=base_digest,
        base_tile_grids=base_tile_grids,
    )


def _new_adapter_config(model: Any, name: str, rank: int) -> _AdapterConfig:
    """Returns the configuration of an adapter on every linear layer of the language model."""
    decoder = model.get_decoder()
    decoder_path = next(path for path, module in model.named_modules() if module is decoder)
    layer_names = {path.rpartition(".")[2] for path, module in decoder.named_modules() if type(module) is nn.Linear}
    any_layer_name = "|".join(sorted(layer_names))

    # The base is named by an absolute path or by a hub commit, so that it is found again from anywhere.
    if Path(name).exists():
        base_name = str(Path(name).resolve())
        commit = None
    else:
        base_name, hub_options = split_revision(name)
        config_file = transformers.utils.cached_file(base_name, "config.json", **hub_options)
        commit = Path(str(config_file)).parent.name

    return _AdapterConfig(
        base_model_name_or_path=base_name,
        revision=commit,
        r=rank,
        lora_alpha=2 * rank,
        target_modules=rf"{re.escape(decoder_path)}\.(.*\.)?({any_layer_name})",
    )
