"""Frozen models with less arithmetic than float32 takes. docs/rewards.md says what that gains, and what it changes."""

import hashlib
from typing import Self

import torch
from torch import Tensor, nn

from capcritic.embedder.serving.models import Precision

# Without VNNI, a processor adds two products in 16 bits. With 7-bit weights that cannot overflow, so all agree.
_LARGEST_WEIGHT, _LARGEST_INPUT, _ZERO = 63, 127, 128
_LEAST_WIDTH = 16  # A narrower layer is a classifier's last, which costs nothing and decides much.
_TINY = 1e-20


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
            if device != "cpu":
                raise ValueError("int8 is for a CPU. Give --device cpu, or take float16 on a GPU")
            for parent in [*self.modules()]:
                for name, layer in parent.named_children():
                    # torch's own attention reads its layer's weights, so a subclass stays.
                    if type(layer) is nn.Linear and layer.out_features >= _LEAST_WIDTH:
                        setattr(parent, name, _Int8Linear(layer))
        return self.to(device, torch.float16 if precision == "float16" else torch.float32)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


class _Int8Linear(nn.Module):
    """Each token has a scale of its own, and whole numbers add up exactly, so no result depends on the batch."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight = layer.weight.detach()
        steps = weight.abs().amax(1).clamp(min=_TINY) / _LARGEST_WEIGHT
        packed = torch.ops.onednn.qlinear_prepack((weight / steps[:, None]).round().to(torch.int8), None)
        self._weights, self.bias = (packed, steps, torch.zeros(len(steps), dtype=torch.long)), layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2)
        steps = torch.maximum(rows.amax(1), -rows.amin(1)).clamp_(min=_TINY).div_(_LARGEST_INPUT)[:, None]
        # One operation at a time: a fused one rounds differently at the end of a thread's share of the rows.
        whole = (rows * steps.reciprocal()).add_(_ZERO + 0.5).to(torch.uint8)
        plain_floats: tuple[object, ...] = (None, 1.0, 0, torch.float32, "none", [], "")
        outputs = torch.ops.onednn.qlinear_pointwise(whole, 1.0, _ZERO, *self._weights, *plain_floats).mul_(steps)
        return (outputs if self.bias is None else outputs.add_(self.bias)).unflatten(0, inputs.shape[:-1])
