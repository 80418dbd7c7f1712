"""Cheaper gradients for layers that run once per token.

Autograd makes a new gradient of a weight's whole size for each token, and then adds them up. On a CPU, that costs a
fifth of an RL step. Here every token adds into the same one.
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
    """For the calls made within. Their backward pass may come later."""
    layers = [layer for layer in model.modules() if _is_plain(layer)] if torch.is_grad_enabled() else []
    for layer in layers:
        vars(layer)["forward"] = _SummingLayer(layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _is_plain(layer: Any) -> bool:
    known = type(layer) is nn.Linear or (type(layer) is nn.Embedding and layer.padding_idx is None)
    return known and layer.weight.requires_grad and layer.weight.is_cpu


class _SummingLayer:
    def __init__(self, layer: Any) -> None:
        self._layer, self._weight = layer, layer.weight.detach()
        self._sums: list[Tensor] = []
        self._stand_in = _HandOver.apply(layer.weight, self._sums)

    def __call__(self, inputs: Tensor) -> Tensor:
        if isinstance(self._layer, nn.Linear):
            outputs = functional.linear(inputs, self._weight, self._layer.bias)
        else:
            outputs = functional.embedding(inputs, self._weight)
        return _OnGradient.apply(outputs, self._stand_in, partial(self._add, inputs.detach()))

    def _add(self, inputs: Tensor, gradient: Tensor) -> None:
        if not self._sums:
            self._sums.append(torch.zeros_like(self._weight))
        gradient = gradient.flatten(0, -2)
        if isinstance(self._layer, nn.Linear):
            self._sums[0].addmm_(gradient.T, inputs.flatten(0, -2))
        else:
            self._sums[0].index_add_(0, inputs.flatten(), gradient)


class _HandOver(torch.autograd.Function):
    """Every call depends on its output, so its backward pass runs after all of theirs."""

    @staticmethod
    def forward(context: Any, weight: Tensor, sums: list[Tensor]) -> Tensor:
        context.sums = sums
        return weight.new_zeros(())

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor, None]:
        return context.sums.pop(), None


class _OnGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, outputs: Tensor, stand_in: Tensor, add: Callable[[Tensor], None]) -> Tensor:
        context.add = add
        return outputs.view_as(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        context.add(gradients[0])
        return gradients[0], None, None
