"""Loading a chat model, with or without a LoRA adapter, and saving what was trained."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from PIL import Image
from pydantic import BaseModel, Field
from torch import nn

from capcritic.embedder.devices import autocast, uses_bf16
from capcritic.embedder.pretrained import load_part, load_weights, loading, located, quiet, weights_digest
from capcritic.learner.policies.pretrained.chat_prompt import Conversation, ReplyVocabulary
from capcritic.learner.policies.pretrained.chat_text import ChatCaptioner
from capcritic.learner.policies.pretrained.chat_vision import ChatTower, set_image_options
from capcritic.learner.policies.pretrained.families import first_id
from capcritic.learner.policies.pretrained.storage import generation_defaults
from capcritic.learner.policies.vocabulary import END
from capcritic.learner.settings import MAX_LORA_RANK, DecodingSettings, ModelSettings

_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


class _Adapter(BaseModel):
    """All that is read of peft's configuration. The rest of it can name a module to import."""

    base_model_name_or_path: str
    revision: str | None = None
    r: int = Field(ge=1, le=MAX_LORA_RANK)
    lora_alpha: int
    target_modules: str


@dataclass(frozen=True)
class ChatHalves:
    captioner: ChatCaptioner
    tower: ChatTower
    lora: Any
    """peft's wrapper of the captioner's model, or None if all of the text half is trained."""
    base_digest: str | None
    """Of the weights under the adapter."""

    def move(self, device: torch.device) -> None:
        """What is trained stays in float32, since bf16 would round a small update away."""
        if self.lora:
            dtype = torch.bfloat16 if uses_bf16(device) else torch.float32
            for weight in self.captioner.parameters():
                weight.data = weight.data if weight.requires_grad else weight.data.to(dtype)
        self.captioner.to(device)

    def save(self, decoding: DecodingSettings, folder: Path) -> None:
        model = self.captioner.model
        model.generation_config = generation_defaults(self.captioner.vocabulary, decoding)
        with quiet():
            if self.lora:
                self.lora.save_pretrained(folder, save_embedding_layers=False)
                (folder / "README.md").unlink()  # An empty form.
                model.generation_config.save_pretrained(folder)
            else:
                model.save_pretrained(folder)
            self.tower.processor.save_pretrained(folder)

    def read_adapter(self, folder: Path) -> None:
        with loading(f"'{folder}'", "a captioner"):
            import peft

            weights = safetensors.torch.load_file(folder / _ADAPTER_WEIGHTS)
            if weights.keys() != peft.get_peft_model_state_dict(self.lora, save_embedding_layers=False).keys():
                raise ValueError(f"its {_ADAPTER_WEIGHTS} is not for this model's layers")
            peft.set_peft_model_state_dict(self.lora, weights)

    def merged(self) -> "ChatHalves":
        """This one is used up. The sums are in float32, since bf16 would round much of the adapter away."""
        self.captioner.float()
        self.lora.merge_and_unload().config.dtype = torch.float32
        return ChatHalves(self.captioner, self.tower, None, None)


def load_chat(name: str, settings: ModelSettings) -> ChatHalves:
    """A whole model, with a new adapter if the settings ask for one."""
    with loading(f"'{name}'", "a captioner"):
        return _halves(name, name, settings, None)


def load_adapted(folder: Path, settings: ModelSettings, base_digest: str | None) -> ChatHalves:
    with loading(f"'{folder}'", "a captioner"):
        adapter = _Adapter.model_validate_json((folder / _ADAPTER_CONFIG).read_bytes())
    base = "@".join(filter(None, (adapter.base_model_name_or_path, adapter.revision)))
    with loading(f"'{base}', which {folder / _ADAPTER_CONFIG} names,", "the adapter's base model"):
        halves = _halves(base, str(folder), settings, adapter)
        if halves.base_digest != base_digest:
            raise ValueError("its weights are not those that the adapter was trained on")
    halves.read_adapter(folder)
    return halves


def _halves(name: str, with_processor: str, settings: ModelSettings, adapter: _Adapter | None) -> ChatHalves:
    processor = load_part(transformers.AutoProcessor, with_processor)
    conversation = Conversation(processor, settings.prompt.strip())
    set_image_options(processor, settings.image_options)
    # Frozen weights stay as they are stored, mostly in bf16, until their device is known.
    dtype = "auto" if settings.lora_rank else torch.float32
    model = load_weights(transformers.AutoModelForImageTextToText, name, None, dtype=dtype).eval().requires_grad_(False)
    tower, size = ChatTower(model, processor, conversation.prompt_text), len(model.get_output_embeddings().weight)
    end = first_id((model.generation_config, processor.tokenizer), "eos_token_id")
    vocabulary = ReplyVocabulary(processor.tokenizer, size, conversation, end, settings.tokenizer)
    if not settings.lora_rank:
        for part in (model.get_decoder(), model.get_output_embeddings()):
            part.requires_grad_(True)
        return ChatHalves(ChatCaptioner(model, vocabulary).eval(), tower, None, None)

    import peft  # It takes seconds, which our own captioners need not wait.

    digest, adapter = weights_digest(model), adapter or _new_adapter(model, name, settings.lora_rank)
    model.name_or_path = adapter.base_model_name_or_path  # peft records it from there.
    lora = peft.get_peft_model(model, peft.LoraConfig(**adapter.model_dump()), revision=adapter.revision)
    return ChatHalves(ChatCaptioner(model, vocabulary).eval(), tower, lora, digest)


def _new_adapter(model: Any, name: str, rank: int) -> _Adapter:
    """On every linear layer of the language model. It names its base so that it is found again from anywhere."""
    decoder = model.get_decoder()
    place = next(path for path, module in model.named_modules() if module is decoder)
    layers = {path.rpartition(".")[2] for path, module in decoder.named_modules() if type(module) is nn.Linear}
    targets = rf"{re.escape(place)}\.(.*\.)?({'|'.join(sorted(layers))})"
    base, commit = str(Path(name).resolve()), None
    if not Path(name).exists():
        base, options = located(name)
        commit = Path(str(transformers.utils.cached_file(base, "config.json", **options))).parent.name
    return _Adapter(
        base_model_name_or_path=base,
        revision=commit,
        r=rank,
        lora_alpha=2 * rank,
        target_modules=targets,
    )


@torch.no_grad()
def require_faithful(halves: ChatHalves, name: str) -> None:
    """We feed the model in our own way. With a model for which that differs from its own, RL would learn noise."""
    captioner, tower = halves.captioner, halves.tower
    with loading(f"'{name}'", "a captioner"), autocast(captioner.device):
        inputs, tokens = tower.opened(Image.new("RGB", (96, 64), "teal")), captioner.vocabulary.encode("a big dog")
        state = captioner.encode(tower.features([tower.seen(inputs) | tower.asked(inputs)]))
        written = torch.tensor([[END, *tokens[:-1]]], device=captioner.device)
        whole, stepped = captioner(state, written, written >= 0), []
        for token in written.T:
            logits, state = captioner.step(state, token)
            stepped.append(logits[0])

        ids, prompt = torch.tensor([[*map(captioner.vocabulary.swap_end, tokens[:-1])]]), inputs["input_ids"]
        for key, each in inputs.items():
            if each.shape == prompt.shape:
                more = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}.get(key, torch.zeros_like(ids))
                inputs[key] = torch.cat([each, more], 1)
        own = captioner.model(**{key: each.to(captioner.device) for key, each in inputs.items()}).logits
        expected = captioner.numbered(own[0, -len(tokens) :]).softmax(1)
        # The share of the probability that is somewhere else.
        moved = max(
            (each.softmax(1) - expected).abs().sum(1).max().item() / 2 for each in (whole, torch.stack(stepped))
        )
        if not moved < (0.2 if uses_bf16(captioner.device) else 0.01):
            raise ValueError("it gives other probabilities token by token than for a whole conversation")
