"""Checks chat models with a LoRA adapter on a device. `python3 -m benchmarks.gpu` runs these checks.

The first token's distribution is compared with float32 on the CPU, and the sampler's log-probabilities with teacher
forcing. Every adapter weight must also get a finite gradient. The models are tiny instances of the real transformers
classes, with random weights.
"""

import tempfile
from collections.abc import Iterator
from importlib import import_module

import torch
from PIL import Image
from torch import Tensor

from benchmarks.gpu.tiny import tiny_chat
from capcritic.embedder.devices import autocast, uses_bf16
from capcritic.embedder.pretrained import silence_transformers
from capcritic.learner.device_check import Finding
from capcritic.learner.policies.captioner import Features
from capcritic.learner.policies.decoding import draw_uniforms
from capcritic.learner.policies.large_captioner import Part, sample_in_parts
from capcritic.learner.policies.pretrained.chat_storage import ChatModel, load_chat
from capcritic.learner.policies.vocabulary import END
from capcritic.learner.settings import ModelSettings

# `load_chat` imports peft lazily. If it is missing, importing this module must fail, so that the checks are skipped.
import_module("peft")

SAMPLES_PER_IMAGE = 5
MAX_LENGTH = 20
# The photos differ in shape, so that some models' prompts differ in length and need padding.
PHOTOS = [Image.new("RGB", (40, 50), "red"), Image.new("RGB", (90, 30), "navy")]


def chat_findings(device: torch.device) -> Iterator[Finding]:
    """Yields the findings for a tiny model of each family of chat models."""
    for family in tiny_chat.CHAT_FAMILIES:
        with tempfile.TemporaryDirectory() as folder, silence_transformers():
            path = str(tiny_chat.save_chat_model(folder, family))
            chat_model = load_chat(path, ModelSettings(pretrained=path, prompt="a big dog", lora_rank=4))
        for description, value, limit in _check_chat_model(chat_model, device):
            yield f"{family:10} {description}", value, limit


def _check_chat_model(chat_model: ChatModel, device: torch.device) -> Iterator[Finding]:
    model = chat_model.captioner
    tolerance = 0.2 if uses_bf16(device) else 1e-3

    cpu_probs = _first_token_probs(chat_model, torch.device("cpu"))
    device_probs = _first_token_probs(chat_model, device)
    total_variation = (device_probs - cpu_probs).abs().sum(1).max() / 2
    yield "first token's probability that is elsewhere in float32 on the CPU", float(total_variation), tolerance

    features = _features(chat_model)
    uniforms = draw_uniforms(model, len(PHOTOS) * SAMPLES_PER_IMAGE, MAX_LENGTH)
    (samples,) = sample_in_parts(model, features, uniforms, copies=SAMPLES_PER_IMAGE, temperature=1)
    with autocast(device):
        part = Part(features, slice(None), SAMPLES_PER_IMAGE, is_checkpointed=True)
        log_probs = model.token_log_probs(part, samples, model.policy)
    differences = (log_probs.detach() - samples.log_probs)[samples.mask].abs()
    yield "sampled against re-scored log-probabilities", float(differences.max()), tolerance

    log_probs[samples.mask].sum().backward()
    gradients = [weight.grad for weight in model.parameters() if weight.requires_grad]
    bad_gradients = sum(gradient is None or not gradient.isfinite().all() for gradient in gradients)
    yield "adapter weights with no finite gradient", bad_gradients, 0


def _features(chat_model: ChatModel) -> Features:
    tower = chat_model.tower
    photo_inputs = [tower.preprocess(photo) for photo in PHOTOS]
    return tower.collate([tower.encode_image(inputs) | tower.prompt_inputs(inputs) for inputs in photo_inputs])


@torch.no_grad()
def _first_token_probs(chat_model: ChatModel, device: torch.device) -> Tensor:
    """Moves the model to `device`, and returns the distribution of the first token for each of `PHOTOS`."""
    chat_model.move(device)
    model = chat_model.captioner
    with autocast(device):
        logits, _ = model.step(model.encode(_features(chat_model)), torch.full((len(PHOTOS),), END, device=device))
    return logits.float().softmax(1).cpu()
