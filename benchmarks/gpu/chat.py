"""Chat models with an adapter on a device, with random weights in the real classes."""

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

import_module("peft")  # Loading imports it late, but that it is missing must be known before any check starts.
# Of two shapes, so that for some models the prompts need padding.
PHOTOS = [Image.new("RGB", (40, 50), "red"), Image.new("RGB", (90, 30), "navy")]


def chat_findings(device: torch.device) -> Iterator[Finding]:
    for family in tiny_chat.CHAT_FAMILIES:
        with tempfile.TemporaryDirectory() as folder, silence_transformers():
            name = str(tiny_chat.save_chat_model(folder, family))
            chat_model = load_chat(name, ModelSettings(pretrained=name, prompt="a big dog", lora_rank=4))
        yield from ((f"{family:10} {what}", value, most) for what, value, most in _findings(chat_model, device))


def _findings(chat_model: ChatModel, device: torch.device) -> Iterator[Finding]:
    model, most = chat_model.captioner, 0.2 if uses_bf16(device) else 1e-3
    expected = _prompts_read(chat_model, torch.device("cpu"))["logits"].detach().softmax(1)
    state = _prompts_read(chat_model, device)
    moved = (state["logits"].detach().float().softmax(1).cpu() - expected).abs().sum(1).max() / 2
    yield "first token's probability that is elsewhere in float32 on the CPU", float(moved), most

    with autocast(device):
        with torch.no_grad():
            samples = sample(model, state, 20, copies=5)
        log_probs = rescore(model, state, samples).log_probs
    gaps = (log_probs.detach() - samples.log_probs)[samples.mask].abs()
    yield "sampled against re-scored log-probabilities", float(gaps.max()), most

    log_probs[samples.mask].sum().backward()
    gradients = [weight.grad for weight in model.parameters() if weight.requires_grad]
    yield "adapter weights with no finite gradient", sum(g is None or not g.isfinite().all() for g in gradients), 0


def _prompts_read(chat_model: ChatModel, device: torch.device) -> State:
    chat_model.move(device)
    tower = chat_model.tower
    features = tower.collate(
        [tower.encode_image(each) | tower.prompt_inputs(each) for each in map(tower.preprocess, PHOTOS)]
    )
    with autocast(device):
        return chat_model.captioner.encode(features)
