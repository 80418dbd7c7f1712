"""The vision half of a chat model. It turns a photo into the whole prompt, whose length may depend on the photo."""

import hashlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutputWithPooling

from capcritic.embedder.devices import autocast, uses_bf16
from capcritic.embedder.images.record_cache import Record
from capcritic.embedder.pretrained import fingerprint_of
from capcritic.learner.policies.captioner import Features

# In a photo's record, this prefix marks the vectors of its tokens.
_SEEN = "seen/"
_TILING = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")


def set_image_options(processor: Any, options: Mapping[str, Any]) -> None:
    """Tiles are off unless they are asked for: SmolVLM's would make every photo cost 13 to 17 times as much."""
    images = processor.image_processor
    if unknown := sorted(options.keys() - images.to_dict().keys()):
        raise ValueError(f"its image processor has no option {unknown[0]!r}, which model.image_options names")
    untiled = {name: False for name in _TILING if getattr(images, name, False)}
    processor.image_processor = type(images).from_dict(images.to_dict() | untiled | dict(options))


class ChatTower:
    """Its weights stay in the model, and are never trained."""

    def __init__(self, model: Any, processor: Any, prompt: str) -> None:
        self.processor, self._model, self._prompt = processor, model, prompt
        start = processor.tokenizer.bos_token
        self._adds_start = not (start and prompt.startswith(start))
        processor.tokenizer("")  # Its first call changes its settings, which two threads must not do at once.

        text = {id(each) for part in (model.get_decoder(), model.get_output_embeddings()) for each in part.parameters()}
        own = nn.ParameterList(each for each in model.parameters() if id(each) not in text)
        own.config = model.config
        self._fingerprint = fingerprint_of(own, processor.image_processor.to_json_string())

    def fingerprint(self) -> str:
        return self._fingerprint

    @property
    def device(self) -> torch.device:
        return self._model.device

    @property
    def cache_keys(self) -> tuple[str, str]:
        """For `seen` and for `asked`. Another prompt leaves the first as it is, unless the vision half reads text."""
        trial = self.opened(Image.new("RGB", (64, 64)))

        def key(inputs: Mapping[str, Tensor]) -> str:
            numbers = b"".join(inputs[name].numpy().tobytes() for name in sorted(self.asked(inputs)))
            return hashlib.sha256(self._fingerprint.encode() + numbers).hexdigest()[:32]

        return f"{key(self._for_vision(trial))}-{'bf16' if uses_bf16(self.device) else 'fp32'}", f"{key(trial)}-prompt"

    def opened(self, image: Image.Image) -> dict[str, Tensor]:
        """The model's inputs for one photo."""
        options = {"add_special_tokens": self._adds_start, "input_data_format": "channels_last"}
        return dict(self.processor(text=[self._prompt], images=[[image]], return_tensors="pt", **options))

    @torch.no_grad()
    def seen(self, inputs: Mapping[str, Tensor]) -> Record:
        """In float16, as the cache keeps it, so that a photo gets the same caption in training and after it."""
        taken = {name: each.to(self.device) for name, each in self._for_vision(inputs).items()}
        with autocast(self.device):
            output = self._model.base_model.get_image_features(**taken, return_dict=True)
        # Some models, such as Qwen3-VL, add more of the photo to their first layers.
        fields = (name for name in output if name == "pooler_output" or name.endswith("_features"))
        return {name: each.half().cpu() for field in fields for name, each in _leaves(_SEEN + field, output[field])}

    @staticmethod
    def asked(inputs: Mapping[str, Tensor]) -> Record:
        """The prompt's tokens, and whatever else the processor gives beside pixels."""
        return {name: each for name, each in inputs.items() if not ("pixel" in name or each.is_floating_point())}

    def _for_vision(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        taken = inspect.signature(self._model.base_model.get_image_features).parameters
        return {name: each for name, each in inputs.items() if name in taken}

    def features(self, records: Sequence[Record]) -> Features:
        """From each photo's `seen | asked`: those under its row's number, and its mean token as "pooled"."""
        features = {f"{row}:{name}": each for row, record in enumerate(records) for name, each in record.items()}
        tokens = (next(each for name, each in record.items() if "pooler_output" in name) for record in records)
        features["pooled"] = torch.stack([each.flatten(0, -2).float().mean(0) for each in tokens])
        return {name: each.to(self.device) for name, each in features.items()}


def model_inputs(features: Features, padding: int, dtype: torch.dtype) -> dict[str, Any]:
    """`ChatTower.features` as the model takes them. Prompts are padded in front, so that all replies start together."""
    by_name: dict[str, list[Tensor]] = {}
    for key, each in features.items():
        if name := key.partition(":")[2]:
            by_name.setdefault(name, []).append(each.to(dtype) if each.is_floating_point() else each)
    shapes = [each.shape for each in by_name["input_ids"]]
    inputs: dict[str, Any] = {}
    seen: dict[str, Any] = {}
    for name, parts in by_name.items():
        field, *places = name.removeprefix(_SEEN).split("/")
        if not name.startswith(_SEEN):
            is_by_token = [each.shape for each in parts] == shapes
            value = padding if name == "input_ids" else 0
            inputs[name] = pad_sequence([*chain(*parts)], True, value, "left") if is_by_token else torch.cat(parts)
        elif not places:
            seen[field] = torch.cat(parts)
        else:  # A list with an entry for each photo, or such a list for each of several layers.
            seen.setdefault(field, {}).setdefault(tuple(map(int, places[:-1])), []).extend(parts)
    output = BaseModelOutputWithPooling()
    for field, held in seen.items():
        output[field] = held if isinstance(held, Tensor) else held.get(()) or [held[at] for at in sorted(held)]
    if len(set(shapes)) == 1:  # With no mask, attention takes its fast path.
        inputs.pop("attention_mask", None)
    return inputs | {"mm_encoder_outputs": {"image": output}}


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    else:
        for place, each in enumerate(value):
            yield from _leaves(f"{name}/{place}", each)
