"""Where the learner runs, and in what precision."""

import re

import torch

from capcritic.common.errors import SettingError
from capcritic.embedder.cuda import has_gpu, prepare_gpu


def choose_device(name: str) -> torch.device:
    name = name.lower()
    if name == "auto":
        name = "cuda" if has_gpu() else "cpu"
    if not (parsed := re.fullmatch(r"cpu|cuda(?::(0|[1-9]\d{0,2}))?", name)):
        raise SettingError(f"There is no device '{name}'. Choose auto, cpu, cuda or cuda:N.")
    if name == "cpu":
        return torch.device(name)
    if not has_gpu() or int(parsed[1] or 0) >= max(torch.cuda.device_count(), 1):
        raise SettingError(f"Device '{name}' was asked for, but torch sees {torch.cuda.device_count()} CUDA device(s).")
    prepare_gpu(torch.device(name))
    return torch.device(name)


def uses_bf16(device: torch.device) -> bool:
    # Before Ampere, bf16 is emulated and slower than float32.
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def autocast(device: torch.device) -> torch.autocast:
    """Keep passes with and without gradients in separate blocks: a block reuses the weights that it first cast."""
    return torch.autocast("cuda" if uses_bf16(device) else "cpu", dtype=torch.bfloat16, enabled=uses_bf16(device))
