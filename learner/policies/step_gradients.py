"""Cheaper gradients for layers that run once for each token.

Autograd allocates a full-size gradient of a weight for each token, and then adds them all up. On a CPU, that costs a
fifth of an RL step. Here, every token adds into one buffer.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


@contextmanager
def accumulate_gradients_in_place(model: nn.Module) -> Iterator[None]:
    """Makes all calls of a linear or embedding layer within the block share one gradient buffer.

    The backward pass may run after the block has ended.
    """
    layers = []
    if torch.is_grad_enabled():
        layers = [layer for layer in model.modules() if _is_supported(layer)]

    # An instance attribute hides the class's `forward` until it is deleted.
    for layer in layers:
        vars(layer)["forward"] = _AccumulatingForward(layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _is_supported(layer: Any) -> bool:
    """Returns whether the layer is a plain linear or embedding layer that is trained on the CPU."""
    is_linear = type(layer) is nn.Linear
    is_embedding = type(layer) is nn.Embedding and layer.padding_idx is None
    return (is_linear or is_embedding) and layer.weight.requires_grad and layer.weight.is_cpu


class _AccumulatingForward:
    """A layer's `forward` that hides the weight from autograd, and computes the weight's gradient itself."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._weight = layer.weight.detach()
        # This list is empty until the backward pass puts the buffer in it. `_DeliverGradient` takes the buffer out.
        self._buffer_slot: list[Tensor] = []
        self._weight_proxy = _DeliverGradient.apply(layer.weight, self._buffer_slot)

    def __call__(self, inputs: Tensor) -> Tensor:
        if isinstance(self._layer, nn.Linear):
            outputs = functional.linear(inputs, self._weight, self._layer.bias)
        else:
            outputs = functional.embedding(inputs, self._weight)
        return _BackwardHook.apply(outputs, self._weight_proxy, partial(self._accumulate, inputs.detach()))

    def _accumulate(self, inputs: Tensor, output_gradient: Tensor) -> None:
        """Adds one call's share of the weight's gradient to the buffer."""
        if not self._buffer_slot:
            self._buffer_slot.append(torch.zeros_like(self._weight))
        buffer = self._buffer_slot[0]

        output_gradient = output_gradient.flatten(0, -2)
        if isinstance(self._layer, nn.Linear):
            buffer.addmm_(output_gradient.T, inputs.flatten(0, -2))
        else:
            buffer.index_add_(0, inputs.flatten(), output_gradient)


class _DeliverGradient(torch.autograd.Function):
    """Gives the finished buffer to autograd as the weight's gradient.

    Every call of the layer depends on this function's dummy output, so its backward pass runs after all of theirs.
    """

    @staticmethod
    def forward(context: Any, weight: Tensor, buffer_slot: list[Tensor]) -> Tensor:
        context.buffer_slot = buffer_slot
        return weight.new_zeros(())

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor, None]:
        return context.buffer_slot.pop(), None


class _BackwardHook(torch.autograd.Function):
    """An identity function that calls `hook` with its gradient, and makes its output depend on `weight_proxy`."""

    @staticmethod
    def forward(context: Any, outputs: Tensor, weight_proxy: Tensor, hook: Callable[[Tensor], None]) -> Tensor:
        context.hook = hook
        return outputs.view_as(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        context.hook(gradients[0])
        return gradients[0], None, None
