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

from benchmarks.gpu.tiny import tiny_chat
from capcritic.embedder.devices import autocast, uses_bf16
from capcritic.embedder.pretrained import silence_transformers
from capcritic.learner.device_check import Finding
from capcritic.learner.policies.captioner import State
from capcritic.learner.policies.decoding import sample
from capcritic.learner.policies.pretrained.chat_storage import ChatModel, load_chat
from capcritic.learner.policies.teacher_forcing import rescore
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

    cpu_state = _encode_prompts(chat_model, torch.device("cpu"))
    cpu_probs = cpu_state["logits"].detach().softmax(1)
    state = _encode_prompts(chat_model, device)
    device_probs = state["logits"].detach().float().softmax(1).cpu()
    total_variation = (device_probs - cpu_probs).abs().sum(1).max() / 2
    yield "first token's probability that is elsewhere in float32 on the CPU", float(total_variation), tolerance

    with autocast(device):
        with torch.no_grad():
            samples = sample(model, state, MAX_LENGTH, copies=SAMPLES_PER_IMAGE)
        log_probs = rescore(model, state, samples).log_probs
    differences = (log_probs.detach() - samples.log_probs)[samples.mask].abs()
    yield "sampled against re-scored log-probabilities", float(differences.max()), tolerance

    log_probs[samples.mask].sum().backward()
    gradients = [weight.grad for weight in model.parameters() if weight.requires_grad]
    bad_gradients = sum(gradient is None or not gradient.isfinite().all() for gradient in gradients)
    yield "adapter weights with no finite gradient", bad_gradients, 0


def _encode_prompts(chat_model: ChatModel, device: torch.device) -> State:
    """Moves the model to `device`, and returns its state after it has read the prompt with each of `PHOTOS`."""
    chat_model.move(device)
    tower = chat_model.tower
    rows = []
    for photo in PHOTOS:
        preprocessed = tower.preprocess(photo)
        rows.append(tower.encode_image(preprocessed) | tower.prompt_inputs(preprocessed))
    features = tower.collate(rows)

    with autocast(device):
        return chat_model.captioner.encode(features)
