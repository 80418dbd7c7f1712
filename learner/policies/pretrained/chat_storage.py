"""Loads a chat model, with or without a LoRA adapter, and saves the weights that were trained."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from PIL import Image
from pydantic import BaseModel, Field
from torch import Tensor, nn

from capcritic.embedder.chat_models import set_image_options
from capcritic.embedder.devices import autocast, uses_bf16
from capcritic.embedder.pretrained import (
    load_pretrained_component,
    load_weights,
    loading_model,
    silence_transformers,
    split_revision,
    weights_digest,
)
from capcritic.learner.policies.pretrained.chat_captioner import ChatCaptioner
from capcritic.learner.policies.pretrained.chat_prompt import Conversation, ReplyVocabulary
from capcritic.learner.policies.pretrained.chat_vision import ChatVisionTower
from capcritic.learner.policies.pretrained.families import find_token_id
from capcritic.learner.policies.pretrained.storage import build_generation_config
from capcritic.learner.policies.vocabulary import END
from capcritic.learner.settings import MAX_LORA_RANK, DecodingSettings, ModelSettings

_ADAPTER_CONFIG_FILE = "adapter_config.json"
_ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"

# These are the largest total variation distances between two passes' probabilities that rounding can explain.
_BF16_TOLERANCE = 0.2
_FLOAT32_TOLERANCE = 0.01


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
            self.tower.processor.save_pretrained(folder)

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
        return _load(name, settings, processor_name=name, adapter=None)


def load_adapted(folder: Path, settings: ModelSettings, base_digest: str | None) -> ChatModel:
    """Loads a saved adapter and the base model that it names, whose weights must still have `base_digest`."""
    config_path = folder / _ADAPTER_CONFIG_FILE
    with loading_model(f"'{folder}'", "a captioner"):
        adapter = _AdapterConfig.model_validate_json(config_path.read_bytes())

    base_name = adapter.base_model_name_or_path
    if adapter.revision:
        base_name += f"@{adapter.revision}"
    with loading_model(f"'{base_name}', which {config_path} names,", "the adapter's base model"):
        chat_model = _load(base_name, settings, processor_name=str(folder), adapter=adapter)
        if chat_model.base_digest != base_digest:
            raise ValueError("its weights are not those that the adapter was trained on")

    chat_model.load_adapter_weights(folder)
    return chat_model


def _load(name: str, settings: ModelSettings, *, processor_name: str, adapter: _AdapterConfig | None) -> ChatModel:
    processor = load_pretrained_component(transformers.AutoProcessor, processor_name)
    conversation = Conversation(processor, settings.prompt.strip())
    set_image_options(processor, settings.image_options)

    # Frozen weights keep the type that they are stored in, which is mostly bf16, until their device is known.
    dtype = "auto" if settings.lora_rank else torch.float32
    model = load_weights(transformers.AutoModelForImageTextToText, name, None, dtype=dtype)
    model.eval().requires_grad_(False)
    tower = ChatVisionTower(model, processor, conversation.prompt_text)
    vocabulary = ReplyVocabulary(
        processor.tokenizer,
        size=len(model.get_output_embeddings().weight),
        conversation=conversation,
        default_end_id=find_token_id((model.generation_config, processor.tokenizer), "eos_token_id"),
        tokenizer=settings.tokenizer,
    )

    if not settings.lora_rank:
        model.get_decoder().requires_grad_(True)
        model.get_output_embeddings().requires_grad_(True)
        return ChatModel(ChatCaptioner(model, vocabulary).eval(), tower)

    import peft  # The import takes seconds, which a run without an adapter need not spend.

    base_digest = weights_digest(model)
    if adapter is None:
        adapter = _new_adapter_config(model, name, settings.lora_rank)
    model.name_or_path = adapter.base_model_name_or_path  # peft reads the base model's name from this attribute.
    lora = peft.get_peft_model(model, peft.LoraConfig(**adapter.model_dump()), revision=adapter.revision)
    return ChatModel(ChatCaptioner(model, vocabulary).eval(), tower, lora=lora, base_digest=base_digest)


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


@torch.no_grad()
def check_incremental_decoding(chat_model: ChatModel, name: str) -> None:
    """Raises `SettingError` unless our passes give the probabilities of one plain pass over the whole conversation.

    We feed the model cached image features, and then the caption through its KV cache. With a model for which that
    makes a difference, RL would learn noise.
    """
    captioner = chat_model.captioner
    tower = chat_model.tower
    with loading_model(f"'{name}'", "a captioner"), autocast(captioner.device):
        inputs = tower.preprocess(Image.new("RGB", (96, 64), "teal"))
        words = captioner.vocabulary.encode("a big dog")[:-1]
        state = captioner.encode(tower.collate([tower.encode_image(inputs) | tower.prompt_inputs(inputs)]))

        decoder_inputs = torch.tensor([[END, *words]], device=captioner.device)
        forced_logits = captioner(state, decoder_inputs, torch.ones_like(decoder_inputs, dtype=torch.bool))
        step_logits = []
        for token in decoder_inputs.T:
            logits, state = captioner.step(state, token)
            step_logits.append(logits[0])

        expected = _plain_forward(captioner, inputs, words).softmax(1)
        tolerance = _BF16_TOLERANCE if uses_bf16(captioner.device) else _FLOAT32_TOLERANCE
        for logits in (forced_logits, torch.stack(step_logits)):
            total_variation = (logits.softmax(1) - expected).abs().sum(1).max().item() / 2
            if not total_variation < tolerance:  # Written so that NaN fails too.
                raise ValueError("it gives other probabilities token by token than for a whole conversation")


def _plain_forward(captioner: ChatCaptioner, prompt_inputs: dict[str, Tensor], words: list[int]) -> Tensor:
    """Returns the logits after the prompt and after each of `words`, from one pass that starts from the pixels."""
    ids = torch.tensor([[captioner.vocabulary.swap_end(token) for token in words]])
    continuations = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    inputs = {}
    for name, tensor in prompt_inputs.items():
        has_value_per_token = tensor.shape == prompt_inputs["input_ids"].shape
        if has_value_per_token:
            tensor = torch.cat([tensor, continuations.get(name, torch.zeros_like(ids))], dim=1)
        inputs[name] = tensor.to(captioner.device)

    logits = captioner.model(**inputs).logits
    return captioner.swap_end_logits(logits[0, -(len(words) + 1) :])
