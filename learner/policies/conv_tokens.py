"""The layouts of tokens in the convolutional captioner.

Its large layers read tokens *packed*, as [tokens, size] with no padding. Its attention reads them grouped *by image*,
as [images, most tokens of an image, size]. A layout converts between the two, and finds each token's window.
"""

import torch
from torch import Tensor

KERNEL_SIZE = 5


class StepLayout:
    """The layout of one decoding step, which has one token for each row of the state."""

    def __init__(self, token_ids: Tensor) -> None:
        self.token_ids = token_ids

    def windows(self, past: Tensor, packed: Tensor) -> Tensor:
        """Returns, for each token, the last `KERNEL_SIZE` inputs up to its own, as [tokens, KERNEL_SIZE * size].

        `past` [rows, KERNEL_SIZE - 1, size] has the inputs that came before those in `packed`.
        """
        return torch.cat([past.flatten(1), packed], dim=1)

    def group_by_image(self, packed: Tensor) -> Tensor:
        """Converts [tokens, size] to [images, most tokens of an image, size], padded with zeros."""
        return packed[:, None]

    def pack(self, by_image: Tensor) -> Tensor:
        """Undoes `group_by_image`."""
        return by_image.flatten(0, 1)

    def repeat_for_tokens(self, image_vectors: Tensor) -> Tensor:
        """Converts [images, size] to [tokens, size], by giving each token the vector of its image."""
        return image_vectors


class SequenceLayout(StepLayout):
    """The layout of whole captions, for teacher forcing.

    Padding is left out. If `prefixes` is given, a beginning that several captions share is kept only once.
    """

    def __init__(
        self, inputs: Tensor, mask: Tensor, prefixes: Tensor | None = None, image_count: int | None = None
    ) -> None:
        """`inputs` [captions, length] has the same number of captions for each image, which is one by default."""
        image_count = image_count or len(inputs)
        positions = torch.arange(inputs.numel(), device=inputs.device).view(inputs.shape)

        # A position is computed only if it is the first that has its prefix.
        first_positions = positions
        if prefixes is not None:
            first_by_prefix = positions.flatten().scatter_reduce(
                0, prefixes[mask], positions[mask], "amin", include_self=False
            )
            first_positions = first_by_prefix[prefixes]
        is_computed = mask & (first_positions == positions)
        super().__init__(inputs[is_computed])
        self.packed_indices = (is_computed.flatten().cumsum(0) - 1)[first_positions]
        """The index among the packed tokens of each position of `inputs`."""

        # `windows` gathers from a table that has every image's past inputs, and then the packed tokens.
        past_indices = torch.arange(image_count * (KERNEL_SIZE - 1), device=inputs.device).view(image_count, -1)
        past_by_caption = past_indices.repeat_interleave(len(inputs) // image_count, dim=0)
        table_indices = torch.cat([past_by_caption, past_indices.numel() + self.packed_indices], dim=1)
        self._window_indices = table_indices.unfold(1, KERNEL_SIZE, 1)[is_computed].flatten()

        computed_by_image = is_computed.view(image_count, -1)
        self._image_of_token = computed_by_image.nonzero()[:, 0]
        most_tokens = int(computed_by_image.sum(1).max())
        self._grouped_shape = (image_count, most_tokens)
        index_within_image = computed_by_image.cumsum(1)[computed_by_image] - 1
        self._grouped_indices = self._image_of_token * most_tokens + index_within_image

    def windows(self, past: Tensor, packed: Tensor) -> Tensor:
        table = torch.cat([past.flatten(0, 1), packed])
        return table.index_select(0, self._window_indices).view(len(packed), -1)

    def group_by_image(self, packed: Tensor) -> Tensor:
        image_count, most_tokens = self._grouped_shape
        padded = packed.new_zeros(image_count * most_tokens, packed.shape[1])
        return padded.index_copy_(0, self._grouped_indices, packed).unflatten(0, self._grouped_shape)

    def pack(self, by_image: Tensor) -> Tensor:
        return by_image.flatten(0, 1).index_select(0, self._grouped_indices)

    def repeat_for_tokens(self, image_vectors: Tensor) -> Tensor:
        return image_vectors.index_select(0, self._image_of_token)
