"""Merges a LoRA adapter into copies of the weights for as long as a model decodes, to skip its extra products."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_ADAPTER_NAME = "default"
# A bf16 number is the upper half of a float32 number's bits.
_LOWER_HALF = 0xFFFF


class _AdaptedLayer(NamedTuple):
    """One of peft's LoRA layers, and its place in the model."""

    parent: nn.Module
    name: str
    layer: Any


def merged_bytes(model: nn.Module) -> int:
    """Returns the memory that `merged_adapter` takes. It is 0 if the model has no adapter, or if that is merged."""
    linears = [adapted.layer.base_layer for adapted in _adapted_layers(model)]
    return sum(linear.weight.nbytes for linear in [*linears, *_layers_to_transpose(model)])


@contextmanager
def merged_adapter(model: nn.Module) -> Iterator[None]:
    """Replaces each LoRA layer with a plain linear layer, within the block.

    The base weights are left as they are. Adding the adapter to them and subtracting it again would let rounding
    errors build up in them, step after step.
    """
    with ExitStack() as undo:

        def replace_weight(linear: Any, weight: Tensor) -> None:
            undo.callback(setattr, linear, "weight", linear.weight)
            linear.weight = nn.Parameter(weight, requires_grad=False)

        for linear in _layers_to_transpose(model):
            replace_weight(linear, linear.weight.T.contiguous().T)
        for seed, (parent, name, layer) in enumerate(_adapted_layers(model)):
            replace_weight(layer.base_layer, _merged_weight(layer, seed))
            undo.callback(setattr, parent, name, layer)
            setattr(parent, name, layer.base_layer)
        yield


def _layers_to_transpose(model: Any) -> list[Any]:
    """Returns the output layer if it gains from the layout that the merged weights have, as it does on a CPU."""
    if model.device.type == "cpu" and _adapted_layers(model):
        return [model.get_output_embeddings()]
    return []


def _adapted_layers(model: nn.Module) -> list[_AdaptedLayer]:
    return [
        _AdaptedLayer(parent, name, child)
        for parent in model.modules()
        for name, child in parent.named_children()
        if hasattr(child, "lora_A")
    ]


@torch.no_grad()
def _merged_weight(layer: Any, seed: int) -> Tensor:
    base_weight = layer.base_layer.weight
    down = layer.lora_A[_ADAPTER_NAME].weight
    up = layer.lora_B[_ADAPTER_NAME].weight

    # The sum is laid out as [inputs, outputs], which a CPU multiplies by a few rows up to 1.4 times as fast.
    transposed = torch.addmm(base_weight.T.float(), down.T, up.T, alpha=layer.scaling[_ADAPTER_NAME])
    if base_weight.dtype == torch.bfloat16:
        transposed = _round_stochastically(transposed, seed)
    return transposed.T


def _round_stochastically(weight: Tensor, seed: int) -> Tensor:
    """Rounds float32 to bf16, up or down at random, so that the result is right on average.

    Early in a run, an adapter changes most weights by less than half a step of bf16. Rounding to the nearest value
    would drop those changes, and the captions would be sampled from the base model in place of the policy.
    """
    generator = torch.Generator(weight.device).manual_seed(seed)
    noise = torch.randint(_LOWER_HALF + 1, weight.shape, generator=generator, dtype=torch.int32, device=weight.device)
    bits = noise.add_(weight.view(torch.int32)).bitwise_and_(~_LOWER_HALF)
    return bits.view(torch.float32).bfloat16()
