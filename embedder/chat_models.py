"""What both a chat captioner and a local judge need of a transformers chat model: its prefill and its cache."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn


def needs_special_tokens(tokenizer: Any, prompt: str) -> bool:
    """Returns whether the tokenizer must add its start token, which it must not if the chat template wrote one."""
    return not (tokenizer.bos_token and prompt.startswith(tokenizer.bos_token))


def prefill(model: Any, inputs: Mapping[str, Any], **options: Any) -> tuple[Any, Tensor]:
    """Runs the model on prompts that are padded on the left. Returns its output, and each row's next position id."""
    ids = inputs["input_ids"]
    mask = inputs.get("attention_mask")
    is_real_token = ids.new_ones(ids.shape) if mask is None else mask
    positions = (is_real_token.cumsum(1) - 1).clamp(min=0)

    def set_position_ids(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        # Some models, such as Qwen's, compute two-dimensional positions for a photo's tokens, and we record those.
        # The other models get ours, since their default positions would count the padding.
        nonlocal positions
        if kwargs.get("position_ids") is not None:
            positions = kwargs["position_ids"]
        return args, kwargs | {"position_ids": positions}

    with model.get_decoder().register_forward_pre_hook(set_position_ids, with_kwargs=True):
        output = model(**inputs, use_cache=True, **options)
    # Qwen has several positions for each token, and Gemma 4 has one row of positions for the whole batch.
    last_positions = torch.atleast_2d(positions[..., -1]).amax(0)
    return output, last_positions.expand(len(ids)) + 1


def copy_cache(cache: Any) -> Any:
    """Returns a copy of the cache that can be extended without changing the original.

    Keys and values are shared, since the model replaces them and never changes them in place. Convolution and recurrent
    states are changed in place, so they are cloned.
    """
    memo = {}
    for layer in cache.layers:
        for name in ("keys", "values"):
            tensor = getattr(layer, name, None)
            memo[id(tensor)] = tensor
        for name in ("conv_states", "recurrent_states"):
            for tensor in getattr(layer, name, {}).values():
                if tensor is not None:
                    memo[id(tensor)] = tensor.clone()
    return deepcopy(cache, memo)
