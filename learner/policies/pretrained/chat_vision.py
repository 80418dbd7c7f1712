"""A chat model's vision tower. It turns a photo into the whole prompt, whose length may depend on the photo."""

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

from capcritic.embedder.chat_models import needs_special_tokens
from capcritic.embedder.devices import autocast, uses_bf16
from capcritic.embedder.images.record_cache import Record
from capcritic.embedder.pretrained import model_fingerprint
from capcritic.learner.policies.captioner import Features

# In a photo's cached record, the names of the vision tower's outputs begin with this.
_IMAGE_OUTPUT_PREFIX = "seen/"


class ChatVisionTower:
    """The processor and frozen vision encoder of a chat model. The encoder's weights stay inside the model.

    `preprocess` turns a photo into the model's inputs. `encode_image` and `prompt_inputs` make two records of those,
    which can be cached. `collate` joins several photos' records into a batch of features.
    """

    def __init__(self, model: Any, processor: Any, prompt: str) -> None:
        """`prompt` is the rendered chat template, up to the start of the caption."""
        self.processor = processor
        self._model = model
        self._prompt = prompt

        self._add_special_tokens = needs_special_tokens(processor.tokenizer, prompt)
        # A tokenizer's first call changes its settings, which two threads must not do at once.
        processor.tokenizer("")

        text_weights = chain(model.get_decoder().parameters(), model.get_output_embeddings().parameters())
        text_weight_ids = {id(weight) for weight in text_weights}
        vision_weights = nn.ParameterList(weight for weight in model.parameters() if id(weight) not in text_weight_ids)
        vision_weights.config = model.config
        self._fingerprint = model_fingerprint(vision_weights, processor.image_processor.to_json_string())

    def fingerprint(self) -> str:
        """Returns a digest of the vision encoder's weights, and of the settings that shape its output."""
        return self._fingerprint

    @property
    def device(self) -> torch.device:
        return self._model.device

    @property
    def cache_keys(self) -> tuple[str, str]:
        """The keys of the caches for `encode_image` and for `prompt_inputs`.

        Changing the prompt does not change the first key, unless the vision encoder reads the text too.
        """
        trial_inputs = self.preprocess(Image.new("RGB", (64, 64)))
        precision = "bf16" if uses_bf16(self.device) else "fp32"
        image_key = f"{self._digest(self._vision_inputs(trial_inputs))}-{precision}"
        prompt_key = f"{self._digest(trial_inputs)}-prompt"
        return image_key, prompt_key

    def _digest(self, inputs: Mapping[str, Tensor]) -> str:
        """Returns a digest of the fingerprint and of those `inputs` that are not pixels."""
        content = b"".join(inputs[name].numpy().tobytes() for name in sorted(self.prompt_inputs(inputs)))
        return hashlib.sha256(self._fingerprint.encode() + content).hexdigest()[:32]

    def preprocess(self, image: Image.Image) -> dict[str, Tensor]:
        """Returns the model's inputs for one photo and the prompt."""
        inputs = self.processor(
            text=[self._prompt],
            images=[[image]],
            return_tensors="pt",
            add_special_tokens=self._add_special_tokens,
            input_data_format="channels_last",
        )
        inputs.pop("labels", None)  # PaliGemma's processor adds these.
        return dict(inputs)

    @torch.no_grad()
    def encode_image(self, inputs: Mapping[str, Tensor]) -> Record:
        """Runs the vision encoder on one photo's inputs, and returns the embeddings of its image tokens.

        They are in float16, as the cache keeps them, so that a photo gets the same caption in training and after it.
        """
        vision_inputs = {name: tensor.to(self.device) for name, tensor in self._vision_inputs(inputs).items()}
        with autocast(self.device):
            output = self._model.base_model.get_image_features(**vision_inputs, return_dict=True)

        record = {}
        for field in output:
            # Some models, such as Qwen3-VL, have further `*_features`, which they add to their first layers.
            if field == "pooler_output" or field.endswith("_features"):
                for name, tensor in _flatten_nested(_IMAGE_OUTPUT_PREFIX + field, output[field]):
                    record[name] = tensor.half().cpu()
        return record

    @staticmethod
    def prompt_inputs(inputs: Mapping[str, Tensor]) -> Record:
        """Returns the prompt's token ids, and whatever else the processor gives that is not pixels."""
        return {
            name: tensor for name, tensor in inputs.items() if "pixel" not in name and not tensor.is_floating_point()
        }

    def _vision_inputs(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns those of the inputs that the vision encoder takes."""
        parameters = inspect.signature(self._model.base_model.get_image_features).parameters
        return {name: tensor for name, tensor in inputs.items() if name in parameters}

    def collate(self, records: Sequence[Record]) -> Features:
        """Makes a batch from each photo's `encode_image(inputs) | prompt_inputs(inputs)`.

        The photos' tensors may differ in shape, so each is kept apart, as "ROW:NAME". "pooled" [photos, size] has the
        mean of each photo's image tokens.
        """
        features = {}
        mean_tokens = []
        for row, record in enumerate(records):
            for name, tensor in record.items():
                features[f"{row}:{name}"] = tensor
            image_tokens = next(tensor for name, tensor in record.items() if "pooler_output" in name)
            mean_tokens.append(image_tokens.flatten(0, -2).float().mean(0))
        features["pooled"] = torch.stack(mean_tokens)
        return {name: tensor.to(self.device) for name, tensor in features.items()}


def prompt_lengths(features: Features) -> list[int]:
    """Returns the number of tokens in each photo's prompt, from the result of `ChatVisionTower.collate`."""
    return [features[f"{row}:input_ids"].shape[1] for row in range(len(features["pooled"]))]


def select_photos(features: Features, rows: range) -> Features:
    """Returns what `ChatVisionTower.collate` would give for only these adjacent photos."""
    selected = {"pooled": features["pooled"][rows.start : rows.stop]}
    for key, tensor in features.items():
        row, _, name = key.partition(":")
        if name and int(row) in rows:
            selected[f"{int(row) - rows.start}:{name}"] = tensor
    return selected


def build_model_inputs(features: Features, pad_id: int, dtype: torch.dtype) -> dict[str, Any]:
    """Converts the result of `ChatVisionTower.collate` to keyword arguments of the model's `forward`."""
    prompt_tensors: dict[str, list[Tensor]] = {}
    image_tensors: dict[str, list[Tensor]] = {}
    for key, tensor in features.items():
        _, _, name = key.partition(":")
        if not name:  # "pooled" is not an input of the model.
            continue
        if tensor.is_floating_point():
            tensor = tensor.to(dtype)
        if name.startswith(_IMAGE_OUTPUT_PREFIX):
            image_tensors.setdefault(name.removeprefix(_IMAGE_OUTPUT_PREFIX), []).append(tensor)
        else:
            prompt_tensors.setdefault(name, []).append(tensor)

    inputs: dict[str, Any] = _batch_prompts(prompt_tensors, pad_id)
    inputs["mm_encoder_outputs"] = {"image": _batch_image_outputs(image_tensors)}
    return inputs


def _batch_prompts(tensors_by_name: dict[str, list[Tensor]], pad_id: int) -> dict[str, Tensor]:
    """Joins the photos' prompt inputs. They are padded on the left, so that all the replies start together."""
    prompt_shapes = [ids.shape for ids in tensors_by_name["input_ids"]]
    inputs = {}
    for name, tensors in tensors_by_name.items():
        has_value_per_token = [tensor.shape for tensor in tensors] == prompt_shapes
        if has_value_per_token:
            rows = list(chain.from_iterable(tensors))
            padding = pad_id if name == "input_ids" else 0
            inputs[name] = pad_sequence(rows, batch_first=True, padding_value=padding, padding_side="left")
        else:
            inputs[name] = torch.cat(tensors)

    if len(set(prompt_shapes)) == 1:  # There is no padding, and without a mask, attention takes its fast path.
        inputs.pop("attention_mask", None)
    return inputs


def _batch_image_outputs(tensors_by_path: dict[str, list[Tensor]]) -> BaseModelOutputWithPooling:
    """Joins the photos' vision outputs, and restores the nesting that `_flatten_nested` removed.

    A field is one tensor, or a list with an entry for each photo, or such a list for each of several layers.
    """
    output = BaseModelOutputWithPooling()
    lists_by_field: dict[str, dict[tuple[int, ...], list[Tensor]]] = {}
    for path, tensors in tensors_by_path.items():
        field, *indices = path.split("/")
        if not indices:
            output[field] = torch.cat(tensors)
            continue
        layer = tuple(int(index) for index in indices[:-1])  # It is empty if the field is not a list of layers.
        lists_by_layer = lists_by_field.setdefault(field, {})
        lists_by_layer.setdefault(layer, []).extend(tensors)

    for field, lists_by_layer in lists_by_field.items():
        if () in lists_by_layer:
            output[field] = lists_by_layer[()]
        else:
            output[field] = [lists_by_layer[layer] for layer in sorted(lists_by_layer)]
    return output


def _flatten_nested(path: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor in nested lists, with a path such as "PATH/0/1"."""
    if isinstance(value, Tensor):
        yield path, value
        return
    for index, child in enumerate(value):
        yield from _flatten_nested(f"{path}/{index}", child)
