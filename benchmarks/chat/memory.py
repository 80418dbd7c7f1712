"""Estimates the GPU memory of an RL step on 3B and 7B chat models, from a CPU and models of 1/16 their width.

The narrow model plans its parts for 1/16 of the memory that the real one would have to spare. The peak of its tensors
is then multiplied by 16, and added to the real model's weights. Its activations are in float32, where a GPU has bf16.

Usage: python -m benchmarks.chat.memory
"""

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.chat.random_model import SIZES, build_captioner, build_model, build_rl_step
from capcritic.learner.policies.pretrained.chat_captioner import ChatCaptioner
from capcritic.learner.policies.pretrained.device_limits import DeviceLimits
from capcritic.learner.policies.pretrained.merged_adapter import merged_bytes

GIB = 2**30
NARROWING = 16
CAPTION_LENGTH = 300
CUDA_CONTEXT_BYTES = GIB
GPU_GIB = {"Qwen2.5-VL 3B": 20, "Qwen2.5-VL 7B": 40, "LLaVA-1.5 7B": 40}


class TensorMemory(TorchDispatchMode):
    """Counts the bytes of the tensors that are made within it and are still alive."""

    def __init__(self) -> None:
        super().__init__()
        self._storages: weakref.WeakSet[Any] = weakref.WeakSet()
        self._bytes = 0
        self._peak = 0

    def take_peak(self) -> int:
        """Returns the highest count since the last call."""
        peak = self._peak
        self._peak = self._bytes
        return peak

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func._schema.is_mutable and not func.is_view:
            for tensor in tree_leaves(result):
                if isinstance(tensor, torch.Tensor):
                    self._count(tensor.untyped_storage())
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        if storage in self._storages:
            return
        self._storages.add(storage)
        self._bytes += storage.nbytes()
        self._peak = max(self._peak, self._bytes)
        weakref.finalize(storage, self._release, storage.nbytes())

    def _release(self, size: int) -> None:
        self._bytes -= size


def real_bytes(name: str) -> tuple[int, int]:
    """Returns the bytes that the real model holds all the time, and those that its merged adapter adds."""
    size = SIZES[name]
    model = build_model(size, narrowing=1, device=torch.device("meta"))
    frozen_count = size.vision_parameters + sum(
        weight.numel() for weight in model.parameters() if not weight.requires_grad
    )
    # The adapter is there in float32 as itself, as the reference model's copy, and as Adam's two averages.
    adapter_bytes = 4 * sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    return 2 * frozen_count + adapter_bytes + CUDA_CONTEXT_BYTES, merged_bytes(model) // 2


def scaled_peaks(name: str, gpu_gib: int) -> tuple[float, float, float]:
    """Returns the bytes that the real model would hold at rest, and at the peaks of sampling and of the gradient."""
    resting_bytes, real_merged_bytes = real_bytes(name)

    class NarrowCaptioner(ChatCaptioner):
        def device_limits(self, is_training: bool) -> DeviceLimits:
            is_merged = merged_bytes(self.model) == 0
            spare = gpu_gib * GIB - resting_bytes - is_merged * real_merged_bytes
            return DeviceLimits.of_gpu(spare / NARROWING)

    captioner = build_captioner(build_model(SIZES[name], NARROWING, torch.device("cpu")), NarrowCaptioner)
    memory = TensorMemory()
    peaks = []
    objective = build_rl_step(captioner, CAPTION_LENGTH, on_sampled=lambda: peaks.append(memory.take_peak()))
    with memory:
        objective.backward(0)

    # The merged weights grow with the square of the width, so they are counted apart.
    sampling_bytes = NARROWING * (peaks[0] - merged_bytes(captioner.model)) + real_merged_bytes
    gradient_bytes = NARROWING * memory.take_peak()
    return resting_bytes, resting_bytes + sampling_bytes, resting_bytes + gradient_bytes


def main() -> None:
    print(f"GiB for the default step, with captions of {CAPTION_LENGTH} tokens, weights included")
    print(f"{'model':15}{'GPU':>5}{'at rest':>9}{'sampling':>10}{'gradient':>10}")
    for name, gpu_gib in GPU_GIB.items():
        resting, sampling, gradient = (size / GIB for size in scaled_peaks(name, gpu_gib))
        print(f"{name:15}{gpu_gib:5}{resting:9.1f}{sampling:10.1f}{gradient:10.1f}", flush=True)


if __name__ == "__main__":
    main()
