"""How much memory a part of a chat model's batch may take on a device, and which size of part runs at full speed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil
import torch
from torch import nn

# The rest of a GPU's free memory is left for fragmentation, for errors in the estimates, and for other processes.
_GPU_FRACTION = 0.7
_CPU_FRACTION = 0.5
# Larger parts are no faster on a CPU. A model that is larger than this may use as much as its weights take.
_CPU_BUDGET_BYTES = 3 * 2**29
_CONTAINER_LIMIT_FILE = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class DeviceLimits:
    """The limits on one part of a batch."""

    budget_bytes: float
    tokens_to_saturate: int
    """A part with fewer tokens takes as long as one with this many."""
    max_tokens: int
    """A part with more tokens is no faster for each token."""

    @classmethod
    def of_gpu(cls, free_bytes: float) -> Self:
        return cls(_GPU_FRACTION * free_bytes, tokens_to_saturate=2048, max_tokens=8192)

    @classmethod
    def measure(cls, model: nn.Module, device: torch.device, is_training: bool) -> Self:
        """Returns a GPU's limits at this moment, or a CPU's fixed limits, with which a run repeats bit for bit."""
        weights = list(model.parameters())
        if device.type != "cuda":
            weight_bytes = sum(weight.nbytes for weight in weights)
            spare = _CPU_FRACTION * _host_memory_bytes() - weight_bytes
            return cls(max(_CPU_BUDGET_BYTES, min(weight_bytes, spare)), tokens_to_saturate=128, max_tokens=4096)

        trained = [weight for weight in weights if weight.requires_grad]
        bf16_copies = sum(weight.nbytes for weight in trained) / 2
        new_gradients = sum(weight.nbytes for weight in trained if weight.grad is None) if is_training else 0
        return cls.of_gpu(free_gpu_bytes(device) - bf16_copies - new_gradients)


def free_gpu_bytes(device: torch.device) -> int:
    """Returns the memory that this process could still get on a GPU."""
    free, _ = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def _host_memory_bytes() -> int:
    """Returns the machine's memory, or the container's limit if that is lower."""
    total = psutil.virtual_memory().total
    limit = _CONTAINER_LIMIT_FILE.read_text().strip() if _CONTAINER_LIMIT_FILE.exists() else "max"
    return total if limit == "max" else min(total, int(limit))
