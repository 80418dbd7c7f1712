"""Cuts a chat model's batch into the parts that fit its device."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from capcritic.learner.policies.pretrained.device_limits import DeviceLimits
from capcritic.learner.policies.pretrained.memory_costs import BatchSize, MemoryCosts


class PartIndices(NamedTuple):
    """The place of one part in its batch."""

    images: range
    captions: slice
    copies: int


def plan_decoding(batch: BatchSize, costs: MemoryCosts, limits: DeviceLimits, keep_together: bool) -> list[PartIndices]:
    """Returns the fewest parts whose caches fit. With `keep_together`, a part has all of an image's captions."""

    def fits(size: BatchSize) -> bool:
        cannot_be_split = keep_together and size.images == 1
        return cannot_be_split or costs.decoding_bytes(size) <= limits.budget_bytes

    return _split(batch, _largest_part(batch, fits))


def plan_training(
    batch: BatchSize, costs: MemoryCosts, limits: DeviceLimits, min_parts: int
) -> tuple[list[PartIndices], bool]:
    """Returns the parts in which the gradient takes the least time, and whether their layers are checkpointed.

    Checkpointing costs a second forward pass. Doing without it needs smaller parts, which may be too small to keep
    the device busy, or may each have to read the same prompt.
    """
    max_captions = max(batch.caption_count // min_parts, 1)

    def plan(is_checkpointed: bool) -> tuple[list[PartIndices], float]:
        def fits_memory(size: BatchSize) -> bool:
            return costs.training_bytes(size, is_checkpointed) <= limits.budget_bytes

        def fits(size: BatchSize) -> bool:
            return size.caption_count <= max_captions and size.tokens <= limits.max_tokens and fits_memory(size)

        largest = _largest_part(batch, fits)
        parts = _split(batch, largest)
        if not fits_memory(largest):
            return parts, math.inf
        sizes = [replace(batch, images=len(part.images), copies=part.copies) for part in parts]
        # A backward pass through frozen weights costs as much as the forward pass, and so does a recomputation.
        passes = 3 if is_checkpointed else 2
        return parts, passes * sum(max(size.tokens, limits.tokens_to_saturate) for size in sizes)

    plain_parts, plain_work = plan(is_checkpointed=False)
    checkpointed_parts, checkpointed_work = plan(is_checkpointed=True)
    if plain_work < checkpointed_work:
        return plain_parts, False
    return checkpointed_parts, True


def _largest_part(batch: BatchSize, fits: Callable[[BatchSize], bool]) -> BatchSize:
    """Returns the most whole images that fit, or else the most captions of one image. It is at least one caption."""

    def largest_count(limit: int, size_of: Callable[[int], BatchSize]) -> int:
        return bisect_left(range(1, limit + 1), True, key=lambda count: not fits(size_of(count)))

    images = largest_count(batch.images, lambda count: replace(batch, images=count))
    if images:
        return replace(batch, images=images)
    copies = largest_count(batch.copies, lambda count: replace(batch, images=1, copies=count))
    return replace(batch, images=1, copies=max(copies, 1))


def _split(batch: BatchSize, largest: BatchSize) -> list[PartIndices]:
    parts = []
    for images in _even_ranges(batch.images, largest.images):
        for copies in _even_ranges(batch.copies, largest.copies):
            start = images.start * batch.copies + copies.start
            parts.append(PartIndices(images, slice(start, start + len(images) * len(copies)), len(copies)))
    return parts


def _even_ranges(count: int, max_size: int) -> list[range]:
    """Cuts `range(count)` into the fewest ranges of at most `max_size`, as equal in size as they can be."""
    range_count = math.ceil(count / max_size)
    return [range(count * index // range_count, count * (index + 1) // range_count) for index in range(range_count)]
