"""Where a model runs and in what precision, and making sure that a GPU works before any long job counts on it."""

import ctypes
import os
import platform
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from capcritic.common.errors import SettingError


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


_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From malloc.h.


@contextmanager
def keeping_freed_memory(device: torch.device) -> Iterator[None]:
    """glibc gives a step's tensors back to the system, and getting them again takes a sixth of a step on a CPU.

    It is for steps alone: under work that starts new threads again and again, what is kept goes on growing.
    """
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)  # What other threads have freed, as in extracting features, is of no use to this one.
    libc.mallopt(_M_MMAP_THRESHOLD, 2**29)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**29)
    try:
        yield
    finally:  # These are where glibc's own thresholds end up in a process that uses large arrays.
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)


DEVICE_FILES = Path("/dev")


def has_gpu() -> bool:
    """Whether this process was given one, also where torch cannot use it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return False
    # The count is the driver's own, so it sees a GPU that is too old or too new for this torch.
    with warnings.catch_warnings(action="ignore"):
        if torch.cuda.device_count():
            return True
    return any(os.access(file, os.R_OK | os.W_OK) for file in DEVICE_FILES.glob("nvidia[0-9]*"))


def prepare_gpu(device: torch.device) -> None:
    """Runs one kernel on it, and raises with the cause if that fails."""
    try:
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError) as error:  # The latter from a torch without CUDA.
        build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
        raise SettingError(
            f"The GPU cannot be used by torch {torch.__version__}, {build}: {str(error).strip().splitlines()[0]}\n"
            "Install a build of torch that suits the driver and the GPU (in Docker, set TORCH_BUILD), or update the "
            "driver. To go without the GPU, give --device cpu."
        ) from error
    use_prebuilt_kernels()


def use_prebuilt_kernels() -> None:
    """From 2.13, torch sends some shapes to Triton, which needs a C compiler when one of them first comes up."""
    if (native := getattr(torch.backends, "python_native", None)) and "triton" in native.all_dsls:
        native.triton.disable()
