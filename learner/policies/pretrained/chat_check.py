"""Checks, before any training, that capcritic feeds a chat model as transformers would."""

from collections.abc import Iterator

import torch
from PIL import Image
from torch import Tensor

from capcritic.embedder.devices import autocast, uses_bf16
from capcritic.embedder.pretrained import loading_model
from capcritic.learner.policies.captioner import Features
from capcritic.learner.policies.pretrained.chat_captioner import ChatCaptioner
from capcritic.learner.policies.pretrained.chat_storage import ChatModel
from capcritic.learner.policies.vocabulary import END

# These are the largest total variation distances between two passes' probabilities that rounding can explain.
_BF16_TOLERANCE = 0.2
_FLOAT32_TOLERANCE = 0.01
# The photos differ in shape, so that a model whose prompts then differ in length is tried with padding.
_PHOTOS = (((96, 64), "teal"), ((64, 192), "maroon"))


@torch.no_grad()
def check_incremental_decoding(chat_model: ChatModel, name: str) -> None:
    """Raises `SettingError` unless our passes give the probabilities of one plain pass over the whole conversation.

    We feed the model a batch of cached image features, and then the caption through its KV cache. With a model for
    which that makes a difference, RL would learn noise.
    """
    captioner = chat_model.captioner
    tower = chat_model.tower
    tolerance = _BF16_TOLERANCE if uses_bf16(captioner.device) else _FLOAT32_TOLERANCE

    with loading_model(f"'{name}'", "a captioner"):
        photo_inputs = [tower.preprocess(Image.new("RGB", size, color)) for size, color in _PHOTOS]
        features = tower.collate([tower.encode_image(inputs) | tower.prompt_inputs(inputs) for inputs in photo_inputs])
        tokens = captioner.vocabulary.encode("a big dog")[:-1]

        # The plain pass runs the vision encoder again, so it is made only for the photo with the most padding.
        row = min(range(len(photo_inputs)), key=lambda index: photo_inputs[index]["input_ids"].shape[1])
        expected = _plain_forward(captioner, photo_inputs[row], tokens).float().softmax(1)

        for logits in _cached_logits(captioner, features, tokens):
            total_variation = (logits[row].float().softmax(1) - expected).abs().sum(1).max().item() / 2
            if not total_variation < tolerance:  # Written so that NaN fails too.
                raise ValueError("it gives other probabilities token by token than for a whole conversation")


def _cached_logits(captioner: ChatCaptioner, features: Features, tokens: list[int]) -> Iterator[Tensor]:
    """Yields the logits [photos, len(tokens) + 1, vocabulary] of teacher forcing, and then those of decoding."""
    photo_count = len(features["pooled"])
    inputs = torch.tensor([[END, *tokens]] * photo_count, device=captioner.device)

    with autocast(captioner.device):
        forced_logits = captioner(captioner.encode(features), inputs, torch.ones_like(inputs, dtype=torch.bool))
    yield forced_logits.unflatten(0, inputs.shape)

    step_logits = []
    with captioner.for_decoding(), autocast(captioner.device):
        state = captioner.start_decoding(captioner.encode(features), *inputs.shape)
        for column in inputs.T:
            logits, state = captioner.step(state, column)
            step_logits.append(logits)
    yield torch.stack(step_logits, dim=1)


def _plain_forward(captioner: ChatCaptioner, prompt_inputs: dict[str, Tensor], tokens: list[int]) -> Tensor:
    """Returns the logits after the prompt and after each of `tokens`, from one pass that starts from the pixels."""
    ids = torch.tensor([[captioner.vocabulary.swap_end(token) for token in tokens]])
    continuations = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if captioner.model.config.model_type == "paligemma":  # Its prompt's tokens have type 0, and attend both ways.
        continuations["token_type_ids"] = torch.ones_like(ids)

    inputs = {}
    for name, tensor in prompt_inputs.items():
        has_value_per_token = tensor.shape == prompt_inputs["input_ids"].shape
        if has_value_per_token:
            tensor = torch.cat([tensor, continuations.get(name, torch.zeros_like(ids))], dim=1)
        inputs[name] = tensor.to(captioner.device)

    with autocast(captioner.device):
        logits = captioner.model(**inputs).logits
    return captioner.swap_end_logits(logits[0, -(len(tokens) + 1) :])
