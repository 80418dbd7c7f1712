"""Making sure that a GPU works before any long job counts on it."""

import os
import warnings
from pathlib import Path

import torch

from capcritic.common.errors import SettingError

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
