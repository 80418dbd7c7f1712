"""Gradient checkpointing for a language model that reads and extends a KV cache.

transformers' own checkpointing drops the cache, so a photo's prompt would have to be read again for every caption.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from capcritic.embedder.chat_models import copy_cache
from capcritic.embedder.devices import without_cudnn_attention

LayerContext = Callable[[nn.Module], AbstractContextManager[None]]
"""A function that returns the context in which a layer must run, both at first and when it is recomputed."""


def decoder_layers(decoder: nn.Module) -> list[nn.Module]:
    """Returns a language model's transformer layers."""
    return [module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer)]


@contextmanager
def checkpointed_layers(decoder: nn.Module, cache: Any, layer_context: LayerContext) -> Iterator[None]:
    """Makes one pass through the decoder keep only each layer's inputs. `cache` is the one that the pass extends."""
    cache_before = copy_cache(cache)
    with ExitStack() as undo:
        for layer in decoder_layers(decoder):
            undo.enter_context(replaced_forward(layer, _checkpointed_forward(layer, cache_before, layer_context)))
        yield


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Makes calls of the module go to `forward`, within the block."""
    module.forward = forward
    try:
        yield
    finally:
        del module.forward


def _checkpointed_forward(layer: nn.Module, cache_before: Any, layer_context: LayerContext) -> Callable[..., Any]:
    plain_forward = layer.forward

    def forward(*args: Any, cache: Any, **kwargs: Any) -> Any:
        # The first run extends the pass's cache. A recomputation must start from what that cache was before.
        cache_for_first_run = [cache]  # It is taken out of the list, so that the graph does not keep it alive.

        def run(*args: Any) -> Any:
            cache_to_extend = cache_for_first_run.pop() if cache_for_first_run else copy_cache(cache_before)
            with layer_context(layer), without_cudnn_attention():
                return plain_forward(*args, cache=cache_to_extend, **kwargs)

        return checkpoint(run, *args, use_reentrant=False)

    return forward
