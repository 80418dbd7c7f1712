"""Chooses the device and the precision that models run in, and checks that a GPU works before a long job starts."""

import ctypes
import os
import platform
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from capcritic.common.errors import SettingError

DEVICE_FILES = Path("/dev")
_DEVICE_NAME = re.compile(r"cpu|cuda(?::(?P<index>0|[1-9]\d{0,2}))?")
_AMPERE_COMPUTE_CAPABILITY = 8

# The numbers of two parameters of mallopt(), from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_RAISED_THRESHOLD_BYTES = 2**29
# glibc's own dynamic thresholds end up at these values in a process that uses large arrays.
_NORMAL_MMAP_THRESHOLD_BYTES = 2**25
_NORMAL_TRIM_THRESHOLD_BYTES = 2**26


def choose_device(name: str) -> torch.device:
    """Returns the device for `auto`, `cpu`, `cuda` or `cuda:N`. Raises `SettingError` if it cannot be used."""
    name = name.lower()
    if name == "auto":
        name = "cuda" if has_gpu() else "cpu"

    parsed = _DEVICE_NAME.fullmatch(name)
    if parsed is None:
        raise SettingError(f"There is no device '{name}'. Choose auto, cpu, cuda or cuda:N.")
    if name == "cpu":
        return torch.device(name)

    index = int(parsed["index"] or 0)
    # A GPU that torch does not count passes here, so that `prepare_gpu` can report why torch cannot use it.
    if not has_gpu() or index >= max(torch.cuda.device_count(), 1):
        raise SettingError(f"Device '{name}' was asked for, but torch sees {torch.cuda.device_count()} CUDA device(s).")

    device = torch.device(name)
    prepare_gpu(device)
    return device


def uses_bf16(device: torch.device) -> bool:
    """Returns whether models run in bfloat16 on the device. Before Ampere, it is emulated and slower than float32."""
    if device.type != "cuda":
        return False
    major_version, _ = torch.cuda.get_device_capability(device)
    return major_version >= _AMPERE_COMPUTE_CAPABILITY


@contextmanager
def autocast(device: torch.device) -> Iterator[None]:
    """Runs the block in bfloat16 on a GPU that supports it, and without cuDNN's attention.

    Use separate contexts for passes with and without gradients, because a context reuses the weights that it first
    cast.
    """
    enabled = uses_bf16(device)
    with torch.autocast("cuda" if enabled else "cpu", dtype=torch.bfloat16, enabled=enabled), without_cudnn_attention():
        yield


class _CudnnAttentionSwitch:
    """Counts the passes that need cuDNN's attention off, since torch has one switch for all of a process's threads."""

    lock = threading.Lock()
    running_passes = 0
    was_enabled = True


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Keeps attention off cuDNN, which torch prefers from the H100 on.

    Its kernels can give NaN gradients with a mask, and wrong outputs when a model with few key-value heads decodes
    (PyTorch issues 196678 and 193893). The setting is restored afterwards, since the process may be a user's trainer.
    """
    switch = _CudnnAttentionSwitch
    with switch.lock:
        if switch.running_passes == 0:
            switch.was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
            torch.backends.cuda.enable_cudnn_sdp(False)
        switch.running_passes += 1
    try:
        yield
    finally:
        with switch.lock:
            switch.running_passes -= 1
            if switch.running_passes == 0:
                torch.backends.cuda.enable_cudnn_sdp(switch.was_enabled)


@contextmanager
def retain_freed_memory(device: torch.device) -> Iterator[None]:
    """Stops glibc from returning freed memory to the system, while training steps run on a CPU.

    Otherwise, getting the memory for a step's tensors back from the system takes a sixth of the step. Use this context
    only around training steps: if the code inside keeps starting new threads, the retained memory keeps growing.
    """
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return

    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)  # This thread cannot reuse what other threads freed, for example during feature extraction.
    libc.mallopt(_M_MMAP_THRESHOLD, _RAISED_THRESHOLD_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, _RAISED_THRESHOLD_BYTES)
    try:
        yield
    finally:
        libc.mallopt(_M_MMAP_THRESHOLD, _NORMAL_MMAP_THRESHOLD_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, _NORMAL_TRIM_THRESHOLD_BYTES)
        libc.malloc_trim(0)


def has_gpu() -> bool:
    """Returns whether this process has access to a GPU, even if torch cannot use that GPU."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip()
    if visible_devices in ("", "-1"):
        return False

    # The count comes from the driver, so it includes a GPU that is too old or too new for this build of torch.
    with warnings.catch_warnings(action="ignore"):
        if torch.cuda.device_count():
            return True
    return any(os.access(file, os.R_OK | os.W_OK) for file in DEVICE_FILES.glob("nvidia[0-9]*"))


def prepare_gpu(device: torch.device) -> None:
    """Runs one kernel on the GPU, and raises `SettingError` with the cause if that fails."""
    try:
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError) as error:  # A torch without CUDA raises AssertionError.
        build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
        cause = str(error).strip().splitlines()[0]
        raise SettingError(
            f"The GPU cannot be used by torch {torch.__version__}, {build}: {cause}\n"
            "Install a build of torch that suits the driver and the GPU (in Docker, set TORCH_BUILD), or update the "
            "driver. To go without the GPU, give --device cpu."
        ) from error
    _disable_triton_kernels()


def _disable_triton_kernels() -> None:
    """Makes torch use only its prebuilt kernels.

    From version 2.13, torch sends some shapes to Triton, which needs a C compiler the first time that such a shape
    comes up.
    """
    native_backends = getattr(torch.backends, "python_native", None)
    if native_backends and "triton" in native_backends.all_dsls:
        native_backends.triton.disable()
