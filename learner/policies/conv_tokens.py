"""How the convolutional captioner lays tokens out: packed for its large layers, and by image for attention."""

import torch
from torch import Tensor

KERNEL = 5


class NextTokens:
    """One token for each of the state's rows."""

    def __init__(self, numbers: Tensor) -> None:
        self.numbers = numbers

    def windows(self, past: Tensor, packed: Tensor) -> Tensor:
        """For each token, the KERNEL inputs that end with its own, side by side."""
        return torch.cat([past.flatten(1), packed], dim=1)

    def by_image(self, packed: Tensor) -> Tensor:
        """[images, tokens, size], padded."""
        return packed[:, None]

    def packed(self, by_image: Tensor) -> Tensor:
        return by_image.flatten(0, 1)

    def each(self, one_per_image: Tensor) -> Tensor:
        """An image's vector, once for each of its tokens."""
        return one_per_image


class Tokens(NextTokens):
    """Whole captions without their padding, and with `prefixes`, without the beginnings that they repeat."""

    def __init__(self, inputs: Tensor, mask: Tensor, prefixes: Tensor | None = None, images: int | None = None) -> None:
        images, device = images or len(inputs), inputs.device
        places = torch.arange(inputs.numel(), device=device).view(inputs.shape)
        first = places
        if prefixes is not None:
            earliest = places.flatten().scatter_reduce(0, prefixes[mask], places[mask], "amin", include_self=False)
            first = earliest[prefixes]
        read = mask & (first == places)
        super().__init__(inputs[read])
        self.packed_places = (read.flatten().cumsum(0) - 1)[first]

        past = torch.arange(images * (KERNEL - 1), device=device).view(images, -1)
        sources = [past.repeat_interleave(len(inputs) // images, dim=0), past.numel() + self.packed_places]
        self._window_places = torch.cat(sources, dim=1).unfold(1, KERNEL, 1)[read].flatten()

        read = read.view(images, -1)
        self._images, self._shape = read.nonzero()[:, 0], (images, int(read.sum(1).max()))
        self._places_by_image = self._images * self._shape[1] + read.cumsum(1)[read] - 1

    def windows(self, past: Tensor, packed: Tensor) -> Tensor:
        return torch.cat([past.flatten(0, 1), packed]).index_select(0, self._window_places).view(len(packed), -1)

    def by_image(self, packed: Tensor) -> Tensor:
        padded = packed.new_zeros(self._shape[0] * self._shape[1], packed.shape[1])
        return padded.index_copy_(0, self._places_by_image, packed).unflatten(0, self._shape)

    def packed(self, by_image: Tensor) -> Tensor:
        return by_image.flatten(0, 1).index_select(0, self._places_by_image)

    def each(self, one_per_image: Tensor) -> Tensor:
        return one_per_image.index_select(0, self._images)
