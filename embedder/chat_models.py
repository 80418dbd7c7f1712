"""What both a chat captioner and a local judge need of a transformers chat model: its photos, positions and cache."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from torch import Tensor, nn

# These are the names that different image processors have for splitting a photo into tiles.
_TILING_OPTIONS = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")


def set_image_options(processor: Any, options: Mapping[str, Any]) -> None:
    """Applies `model.image_options` to the processor's image processor.

    Tiling is off unless `options` turn it on, since SmolVLM's would make every photo cost 13 to 17 times as much.
    """
    image_processor = processor.image_processor
    config = image_processor.to_dict()
    unknown = sorted(options.keys() - config.keys())
    if unknown:
        raise ValueError(f"its image processor has no option {unknown[0]!r}, which model.image_options names")

    tiling_off = {name: False for name in _TILING_OPTIONS if getattr(image_processor, name, False)}
    processor.image_processor = type(image_processor).from_dict(config | tiling_off | dict(options))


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
    next_positions = positions[..., -1].reshape(-1, len(ids)).amax(0) + 1
    return output, next_positions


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
