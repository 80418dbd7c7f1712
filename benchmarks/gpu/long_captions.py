"""Checks and times an RL step of long captions on a model with the layers of Qwen2.5-VL 3B and random weights.

`python3 -m benchmarks.gpu` runs this. The step is planned for a GPU of 20 GiB, and must stay within that. On a CPU, the
model is narrow and the captions are short.
"""

import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from benchmarks.chat.random_model import (
    SIZES,
    build_captioner,
    build_model,
    build_rl_step,
    random_photos,
)
from capcritic.embedder.devices import autocast, uses_bf16
from capcritic.learner.device_check import Finding
from capcritic.learner.policies.captions import Samples
from capcritic.learner.policies.decoding import draw_uniforms
from capcritic.learner.policies.large_captioner import Part, sample_in_parts
from capcritic.learner.policies.pretrained.chat_captioner import ChatCaptioner
from capcritic.learner.policies.pretrained.device_limits import DeviceLimits, free_gpu_bytes

GIB = 2**30
MODEL = "Qwen2.5-VL 3B"
# The rest of the 20 GiB is for the CUDA context, and for the vision encoder that this model lacks.
TENSOR_GIB = 17.5
CAPTION_LENGTH = 300


class _LimitedCaptioner(ChatCaptioner):
    """A captioner that plans as if its GPU had room for only `TENSOR_GIB` of tensors."""

    def device_limits(self, is_training: bool) -> DeviceLimits:
        if self.device.type != "cuda":
            return super().device_limits(is_training)
        allowed = TENSOR_GIB * GIB - torch.cuda.memory_allocated(self.device)
        return DeviceLimits.of_gpu(min(allowed, free_gpu_bytes(self.device)))


def long_caption_findings(device: torch.device) -> Iterator[Finding]:
    """Yields the findings, and prints the time of sampling and of the gradient."""
    is_rehearsal = device.type == "cpu"
    size = replace(SIZES[MODEL], layers=2) if is_rehearsal else SIZES[MODEL]
    length = 12 if is_rehearsal else CAPTION_LENGTH

    torch.manual_seed(0)
    captioner = build_captioner(build_model(size, 16 if is_rehearsal else 1, device), _LimitedCaptioner)
    for name, weight in captioner.named_parameters():
        if "lora_B" in name:  # A new adapter changes nothing, so a fault in merging it would not show.
            torch.nn.init.normal_(weight, std=0.01)

    for description, value, limit in [*_check_one_photo(captioner, length), *_check_whole_step(captioner, length)]:
        yield f"{MODEL} {description}", value, limit


def _check_one_photo(captioner: ChatCaptioner, length: int) -> Iterator[Finding]:
    tolerance = 0.1 if uses_bf16(captioner.device) else 1e-3
    features = random_photos(captioner).features(np.arange(1))
    uniforms = draw_uniforms(captioner, 2, length)
    (samples,) = sample_in_parts(captioner, features, uniforms, copies=2, temperature=1)

    log_probs, plain_gradient = _rescore(captioner, Part(features, slice(None), 2, is_checkpointed=False), samples)
    _, gradient = _rescore(captioner, Part(features, slice(None), 2, is_checkpointed=True), samples)

    sampling_error = (log_probs - samples.log_probs).abs().mean()
    yield "sampled against re-scored log-probabilities, on average", float(sampling_error), tolerance
    gradient_error = (gradient - plain_gradient).norm() / plain_gradient.norm()
    yield "relative change of the gradient by checkpointing", float(gradient_error), tolerance


def _rescore(captioner: ChatCaptioner, part: Part, samples: Samples) -> tuple[Tensor, Tensor]:
    """Returns the samples' log-probabilities, and the gradient of their sum as one vector."""
    captioner.zero_grad()
    with autocast(captioner.device):
        log_probs = captioner.token_log_probs(part, samples, captioner.policy)
    log_probs.sum().backward()
    return log_probs.detach(), _gradient(captioner)


def _gradient(captioner: ChatCaptioner) -> Tensor:
    return torch.cat([weight.grad.flatten() for weight in captioner.parameters() if weight.grad is not None])


def _check_whole_step(captioner: ChatCaptioner, length: int) -> Iterator[Finding]:
    device = captioner.device
    is_cuda = device.type == "cuda"
    times = []

    def note_time() -> None:
        if is_cuda:
            torch.cuda.synchronize(device)
        times.append(time.perf_counter())

    objective = build_rl_step(captioner, length, on_sampled=note_time)
    captioner.zero_grad()
    if is_cuda:
        torch.cuda.reset_peak_memory_stats(device)
    note_time()
    objective.backward(0)
    note_time()

    sampling_seconds, gradient_seconds = np.diff(times)
    print(
        f"{'time':6} {MODEL}, {length} tokens: sampling {sampling_seconds:.1f} s, gradient {gradient_seconds:.1f} s",
        flush=True,
    )
    yield "gradient values that are not finite", int((~_gradient(captioner).isfinite()).sum()), 0
    if is_cuda:
        yield "peak GiB of tensors in a step", torch.cuda.max_memory_allocated(device) / GIB, TENSOR_GIB
