"""Frozen models with less arithmetic than float32 takes. docs/rewards.md says what that gains, and what it changes."""

import hashlib
import platform
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from capcritic.common.compiler import kernel
from capcritic.embedder.serving.models import Precision

# Without VNNI, a processor adds two products in 16 bits. With 7-bit weights that cannot overflow, so all agree.
_LARGEST_WEIGHT, _LARGEST_INPUT, _ZERO = 63, 127, 128
_LEAST_WIDTH = 16  # A narrower layer is a classifier's last, which costs nothing and decides much.
_TINY = 1e-20
_ALL_BUT_THE_SIGN = 0x7FFFFFFF
Floats = NDArray[np.float32]


class FrozenModel(nn.Module):
    precision: Precision = "float32"
    fingerprint: str

    def digest(self) -> str:
        """Of all that shapes its rows in float32."""
        raise NotImplementedError

    def placed(self, device: str, precision: Precision) -> Self:
        self.precision, self.fingerprint = precision, self.digest()
        if precision != "float32":
            self.fingerprint = hashlib.sha256(f"{self.fingerprint} {precision}".encode()).hexdigest()
        if precision == "int8":
            if not has_int8(torch.device(device)):
                raise ValueError("int8 is for an x86 CPU. Take float32, or float16 on a GPU")
            round_to_int8(self)
        return self.to(device, torch.float16 if precision == "float16" else torch.float32)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


def has_int8(device: torch.device) -> bool:
    return device.type == "cpu" and platform.machine().lower() in ("x86_64", "amd64")


def round_to_int8(model: nn.Module) -> None:
    for parent in [*model.modules()]:
        for name, layer in parent.named_children():
            # torch's own attention reads its layer's weights, so a subclass stays.
            if type(layer) is nn.Linear and layer.out_features >= _LEAST_WIDTH:
                setattr(parent, name, _Int8Linear(layer))


class _Int8Linear(nn.Module):
    """Each token has a scale of its own, and whole numbers add up exactly, so no result depends on the batch."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight = layer.weight.detach()
        steps = weight.abs().amax(1).clamp(min=_TINY) / _LARGEST_WEIGHT
        packed = torch.ops.onednn.qlinear_prepack((weight / steps[:, None]).round().to(torch.int8), None)
        self._weights = (packed, steps, torch.zeros(len(steps), dtype=torch.long))
        self._bias = (torch.zeros_like(steps) if layer.bias is None else layer.bias.detach()).numpy()

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.detach().flatten(0, -2).contiguous()
        whole, steps = torch.empty_like(rows, dtype=torch.uint8), np.empty(len(rows), np.float32)
        _round_rows(rows.numpy(), whole.numpy(), steps)
        plain_floats: tuple[object, ...] = (None, 1.0, 0, torch.float32, "none", [], "")
        outputs = torch.ops.onednn.qlinear_pointwise(whole, 1.0, _ZERO, *self._weights, *plain_floats)
        _restore_rows(outputs.numpy(), steps, self._bias)
        return outputs.unflatten(0, inputs.shape[:-1])


# In torch, these two take seven passes over memory, which cost half of what int8 saves.
@kernel
def _round_rows(rows: Floats, whole: NDArray[np.uint8], steps: Floats) -> int:
    for row in range(rows.shape[0]):
        largest = np.int32(0)
        for column in range(rows.shape[1]):  # Compared by their bits, which is quicker, and lets a NaN through.
            largest = max(largest, np.int32(np.float32(rows[row, column]).view(np.int32) & _ALL_BUT_THE_SIGN))
        steps[row] = np.int32(largest).view(np.float32) / _LARGEST_INPUT + _TINY
        scale = np.float32(1 / steps[row])
        for column in range(rows.shape[1]):
            whole[row, column] = np.int32(rows[row, column] * scale + np.float32(_ZERO + 0.5))
    return 0


@kernel
def _restore_rows(rows: Floats, steps: Floats, bias: Floats) -> int:
    for row in range(rows.shape[0]):
        step = steps[row]
        for column in range(rows.shape[1]):
            rows[row, column] = rows[row, column] * step + bias[column]
    return 0
