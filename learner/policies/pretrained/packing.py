"""Sparing a transformers decoder its padding, and the beginnings that captions share, without knowing its attention."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


@contextmanager
def packed_layers(decoder: Any, computed: Tensor, sources: Tensor) -> Iterator[None]:
    """Its linear layers, which are most of its cost, run only on the tokens at the flat places `computed`.

    `sources` [captions, length] says which of those results each token gets, so the other layers see whole captions.
    """
    is_packed, output_layer = False, decoder.get_output_embeddings()  # Which the caller feeds as it needs.

    def pack(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor | None:
        nonlocal is_packed
        is_packed = arguments[0].shape[:-1] == sources.shape
        return arguments[0].flatten(0, 1).index_select(0, computed) if is_packed else None

    def unpack(_: nn.Module, __: object, output: Tensor) -> Tensor | None:
        return output.index_select(0, sources.flatten()).unflatten(0, sources.shape) if is_packed else None

    with ExitStack() as hooks:
        for layer in decoder.modules():
            if type(layer) in (nn.Linear, Conv1D) and layer is not output_layer:
                hooks.enter_context(layer.register_forward_pre_hook(pack))
                hooks.enter_context(layer.register_forward_hook(unpack))
        yield
