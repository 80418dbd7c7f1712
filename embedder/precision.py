"""Runs frozen models in float16 or with int8 quantization. docs/rewards.md gives the speed-up and the error."""

import hashlib
import platform
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from capcritic.common.compiler import kernel
from capcritic.embedder.serving.models import Precision

# A processor without VNNI adds two products in 16 bits. That cannot overflow if the weights have only 7 bits, so
# processors with and without VNNI give the same result.
_MAX_QUANTIZED_WEIGHT = 63
_MAX_QUANTIZED_INPUT = 127
_INPUT_ZERO_POINT = 128
# A layer with fewer outputs is a classifier's head, which is cheap to run and sensitive to rounding.
_MIN_QUANTIZED_OUTPUTS = 16
_MIN_SCALE = 1e-20
_FLOAT32_MAGNITUDE_MASK = 0x7FFFFFFF  # Every bit but the sign.

Floats = NDArray[np.float32]


class FrozenModel(nn.Module):
    """The base class of networks that only run inference. Call `prepare_for_inference` before running a network."""

    precision: Precision = "float32"
    fingerprint: str
    """A hash of everything that determines the outputs, including the precision."""

    def digest(self) -> str:
        """Returns a hash of everything that determines the outputs in float32."""
        raise NotImplementedError

    def prepare_for_inference(self, device: str, precision: Precision) -> Self:
        """Sets the fingerprint, converts the model to `precision`, moves it to `device`, and returns it."""
        self.precision = precision
        self.fingerprint = self.digest()
        if precision != "float32":
            self.fingerprint = hashlib.sha256(f"{self.fingerprint} {precision}".encode()).hexdigest()

        if precision == "int8":
            if not supports_int8(torch.device(device)):
                raise ValueError("int8 is for an x86 CPU. Take float32, or float16 on a GPU")
            quantize_to_int8(self)

        dtype = torch.float16 if precision == "float16" else torch.float32
        return self.to(device, dtype)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


def supports_int8(device: torch.device) -> bool:
    """Returns whether int8 quantization works on the device, which must be an x86 CPU."""
    return device.type == "cpu" and platform.machine().lower() in ("x86_64", "amd64")


def quantize_to_int8(model: nn.Module) -> None:
    """Replaces the model's linear layers with int8 layers, in place."""
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            # Subclasses of Linear are left alone: torch's MultiheadAttention uses a subclass, and reads its weights
            # directly.
            if type(layer) is nn.Linear and layer.out_features >= _MIN_QUANTIZED_OUTPUTS:
                setattr(parent, name, _Int8Linear(layer))


class _Int8Linear(nn.Module):
    """A linear layer with int8 weights and dynamically quantized inputs.

    Each token is quantized with its own scale, and integer sums are exact, so no output depends on the batch.
    """

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight = layer.weight.detach()
        scales = weight.abs().amax(1).clamp(min=_MIN_SCALE) / _MAX_QUANTIZED_WEIGHT
        quantized_weight = (weight / scales[:, None]).round().to(torch.int8)
        bias = torch.zeros_like(scales) if layer.bias is None else layer.bias.detach()

        self._packed_weight = torch.ops.onednn.qlinear_prepack(quantized_weight, None)
        self._weight_scales = scales
        self._weight_zero_points = torch.zeros(len(scales), dtype=torch.long)
        self._bias = bias.numpy()

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.detach().flatten(0, -2).contiguous()
        quantized_rows = torch.empty_like(rows, dtype=torch.uint8)
        row_scales = np.empty(len(rows), np.float32)
        _quantize_rows(rows.numpy(), quantized_rows.numpy(), row_scales)

        outputs = torch.ops.onednn.qlinear_pointwise(
            quantized_rows,
            1.0,  # The input's scale. Each row has its own scale, which is applied below.
            _INPUT_ZERO_POINT,
            self._packed_weight,
            self._weight_scales,
            self._weight_zero_points,
            None,  # The bias, which is added below.
            1.0,  # The output's scale.
            0,  # The output's zero point.
            torch.float32,
            "none",  # No activation is fused in, so the last two arguments are empty.
            [],
            "",
        )

        _dequantize_rows(outputs.numpy(), row_scales, self._bias)
        return outputs.unflatten(0, inputs.shape[:-1])


# Written with torch operations, the next two functions take seven passes over memory, which costs half of what int8
# saves.
@kernel
def _quantize_rows(rows: Floats, quantized_rows: NDArray[np.uint8], scales: Floats) -> int:
    """Fills `quantized_rows` and `scales`, with one symmetric scale for each row."""
    for row in range(rows.shape[0]):
        # Magnitudes are compared by their bits, which is faster, and lets a NaN through to the output.
        max_bits = np.int32(0)
        for column in range(rows.shape[1]):
            bits = np.float32(rows[row, column]).view(np.int32)
            max_bits = max(max_bits, np.int32(bits & _FLOAT32_MAGNITUDE_MASK))
        max_magnitude = np.int32(max_bits).view(np.float32)

        scales[row] = max_magnitude / _MAX_QUANTIZED_INPUT + _MIN_SCALE
        inverse_scale = np.float32(1 / scales[row])
        for column in range(rows.shape[1]):
            shifted = rows[row, column] * inverse_scale + np.float32(_INPUT_ZERO_POINT + 0.5)
            quantized_rows[row, column] = np.int32(shifted)
    return 0


@kernel
def _dequantize_rows(rows: Floats, scales: Floats, bias: Floats) -> int:
    """Multiplies each row by its scale and adds the bias, in place."""
    for row in range(rows.shape[0]):
        scale = scales[row]
        for column in range(rows.shape[1]):
            rows[row, column] = rows[row, column] * scale + bias[column]
    return 0
