"""Saves work in teacher forcing, by running a transformer's linear layers only once for each distinct prefix.

Padding needs no result, and an image's samples often begin alike. Of "a dog runs" and "a dog sits", the result after
"a" and that after "a dog" are each computed once. This is not the packing of several sequences into one row.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

# Packing copies each layer's input and output, which is not worth it for a smaller saving than this.
_MIN_SAVED_FRACTION = 0.1


@dataclass(frozen=True)
class Packing:
    """Which positions of a batch of captions are computed, and which result each position gets.

    A caption's first position is left out, since its result comes from the prompt. The others are its later positions.
    """

    computed: Tensor
    """The indices, among the flattened later positions, of the first position that has each distinct prefix."""
    later_rows: Tensor
    """The row among those results that each later position gets, as [captions, longest caption - 1]."""
    token_rows: Tensor
    """The row that each real token gets, when the images' first results are followed by the computed ones."""

    @classmethod
    def find(cls, mask: Tensor, prefixes: Tensor, image_count: int) -> Self:
        """Returns the packing of captions whose positions have the ids `prefixes`, from `Samples` or `prefix_ids`."""
        longest = int(mask.sum(1).max())
        if longest == 2:  # Given one token, a recurrent layer takes its kernel for decoding, which has no gradient.
            longest = min(3, mask.shape[1])
        # The empty prefixes sort first, one for each image.
        distinct_prefixes, token_rows = prefixes[mask].unique(return_inverse=True)
        later_rows = torch.zeros_like(prefixes).masked_scatter(mask, token_rows - image_count)[:, 1:longest]

        unpadded = mask[:, 1:longest].flatten().nonzero()[:, 0]
        computed = unpadded.new_zeros(len(distinct_prefixes) - image_count)
        computed.scatter_reduce_(0, later_rows.flatten()[unpadded], unpadded, "amin", include_self=False)
        return cls(computed, later_rows, token_rows)

    @property
    def longest(self) -> int:
        """The number of positions that the longest caption takes."""
        return self.later_rows.shape[1] + 1

    @contextmanager
    def applied_to(self, module: nn.Module, output_layer: nn.Module | None = None) -> Iterator[None]:
        """Packs the inputs of the module's position-wise layers, other than `output_layer`.

        Their outputs are unpacked again, so that the other layers, such as attention, still see whole captions.
        """
        is_packed = False

        def pack(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor | None:
            nonlocal is_packed
            # Some layers read the image, and not the captions.
            is_packed = len(arguments) == 1 and arguments[0].shape[:-1] == self.later_rows.shape
            if not is_packed:
                return None
            return arguments[0].flatten(0, 1).index_select(0, self.computed)[None]

        def unpack(_: nn.Module, __: object, output: Tensor) -> Tensor | None:
            if not is_packed:
                return None
            return output[0].index_select(0, self.later_rows.flatten()).unflatten(0, self.later_rows.shape)

        is_worthwhile = len(self.computed) <= (1 - _MIN_SAVED_FRACTION) * self.later_rows.numel()
        with ExitStack() as hooks:
            for layer in _position_wise_layers(module) if is_worthwhile else ():
                if layer is not output_layer:
                    hooks.enter_context(layer.register_forward_pre_hook(pack))
                    hooks.enter_context(layer.register_forward_hook(unpack))
            yield


def prefix_ids(tokens: Tensor, copies: int) -> Tensor:
    """Returns an id for each position of `tokens`, which is the same where one image's captions begin alike.

    Each image has `copies` adjacent captions. The ids of first positions are the lowest, in the order of the images.
    """
    caption_count, length = tokens.shape
    by_image = tokens.unflatten(0, (-1, copies))
    differs = by_image[:, :, None] != by_image[:, None]  # [images, copies, copies, length]
    earlier_differences = differs.cumsum(3) - differs.long()
    first_alike = (earlier_differences == 0).long().argmax(2).flatten(0, 1)

    first_of_image = torch.arange(caption_count, device=tokens.device) // copies * copies
    positions = torch.arange(length, device=tokens.device)
    return positions * caption_count + first_of_image[:, None] + first_alike


def _position_wise_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the outermost layers that treat each position by itself: linear layers, LoRA layers and whole MLPs."""
    for child in module.children():
        is_linear = type(child) in (nn.Linear, Conv1D) or hasattr(child, "lora_A")
        is_dense_mlp = type(child).__name__.endswith("MLP") and not hasattr(child, "experts")
        if is_linear or is_dense_mlp:
            yield child
        else:
            yield from _position_wise_layers(child)
