"""Limits the number of tokens that a chat model's processor makes of a photo.

The limit is written into the image processor's own settings, so that a saved processor keeps to it without capcritic.
Each family has other settings for it, and a family with a fixed number of tokens has none.
"""

import math
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

DEFAULT_IMAGE_TOKENS = 512

# These are the names that different image processors have for splitting a photo into tiles.
_TILING_OPTIONS = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")
# Qwen's documentation sets the limits of `size` by these names.
_SIZE_ALIASES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
_GEMMA_4_TOKEN_COUNTS = (70, 140, 280, 560, 1120)

Options = dict[str, Any]


def configure_images(processor: Any, model_config: Any, max_tokens: int, options: Mapping[str, Any]) -> None:
    """Makes the processor give at most `max_tokens` for a photo, or the fewest that it can. 0 sets no limit.

    `options` are settings of the image processor, and they override the limit. Tiling is off unless they turn it on,
    since SmolVLM's would make every photo cost 13 to 17 times as much.
    """
    image_processor = processor.image_processor
    settings = image_processor.to_dict()
    settings |= {name: False for name in _TILING_OPTIONS if getattr(image_processor, name, False)}
    if max_tokens:
        settings |= _settings_for_token_limit(max_tokens, processor, model_config, options)
    settings |= _checked_options(options, settings, image_processor)
    processor.image_processor = type(image_processor).from_dict(settings)

    if "image_grid_pinpoints" in settings:  # The model works the grid of tiles out again, from its own list.
        model_config.image_grid_pinpoints = settings["image_grid_pinpoints"]


def _checked_options(options: Mapping[str, Any], settings: Options, image_processor: Any) -> Options:
    """Returns the options by the image processor's own names. Raises `ValueError` for one that it does not have."""
    known_names = settings.keys() | image_processor.valid_kwargs.__annotations__.keys()
    checked: Options = {}
    for name, value in options.items():
        if name in _SIZE_ALIASES and _size_is_pixel_count(image_processor):
            size = checked.setdefault("size", dict(settings["size"]))
            size[_SIZE_ALIASES[name]] = value
        elif name in known_names:
            checked[name] = deepcopy(value)
        else:
            raise ValueError(f"its image processor has no option {name!r}, which model.image_options names")
    return checked


def _settings_for_token_limit(
    max_tokens: int, processor: Any, model_config: Any, options: Mapping[str, Any]
) -> Options:
    image_processor = processor.image_processor
    if _size_is_pixel_count(image_processor):
        return _by_area(max_tokens, image_processor)
    if hasattr(processor, "spatial_merge_size"):
        return _by_longest_edge(max_tokens, processor)
    if hasattr(image_processor, "image_grid_pinpoints"):
        return _by_tile_grids(max_tokens, image_processor, model_config)
    if hasattr(image_processor, "max_patches") and _tokens_per_tile(processor):
        return _by_tile_count(max_tokens, processor, options)
    if hasattr(image_processor, "max_soft_tokens"):
        allowed = [count for count in _GEMMA_4_TOKEN_COUNTS if count <= max_tokens]
        return {"max_soft_tokens": max(allowed, default=_GEMMA_4_TOKEN_COUNTS[0])}
    if hasattr(image_processor, "max_image_tokens"):  # LFM2-VL
        limit = min(image_processor.max_image_tokens, max_tokens)
        # It rounds a small photo up from the minimum, and fails if that passes the maximum.
        return {"max_image_tokens": limit, "min_image_tokens": min(image_processor.min_image_tokens, limit // 2)}
    return {}


def _size_is_pixel_count(image_processor: Any) -> bool:
    """Returns whether the "edges" in `size` are numbers of pixels in the whole photo, as for Qwen-VL and GLM-V."""
    return hasattr(image_processor, "merge_size") and "longest_edge" in image_processor.to_dict().get("size", {})


def _by_area(max_tokens: int, image_processor: Any) -> Options:
    pixels_per_token = (image_processor.patch_size * image_processor.merge_size) ** 2
    if type(image_processor).__name__.startswith("Glm"):  # GLM counts a photo as several frames of a video.
        pixels_per_token *= image_processor.temporal_patch_size

    size = image_processor.to_dict()["size"]
    max_pixels = min(size["longest_edge"], max_tokens * pixels_per_token)
    return {"size": {"shortest_edge": min(size["shortest_edge"], max_pixels), "longest_edge": max_pixels}}


def _by_longest_edge(max_tokens: int, processor: Any) -> Options:
    """Returns the settings for Pixtral and Mistral 3, for which a square photo has the most tokens."""
    longest_edge = math.isqrt(max_tokens) * processor.patch_size * processor.spatial_merge_size
    return {"size": {"longest_edge": min(processor.image_processor.size["longest_edge"], longest_edge)}}


def _by_tile_grids(max_tokens: int, image_processor: Any, model_config: Any) -> Options:
    """Returns the settings for LLaVA-NeXT and OneVision, which add one of several grids of tiles to a photo."""
    vision = model_config.vision_config
    tokens_per_tile = (vision.image_size // vision.patch_size) ** 2

    def token_count(grid: list[int]) -> int:
        return (1 + math.prod(grid) // vision.image_size**2) * tokens_per_tile

    grids = image_processor.image_grid_pinpoints
    limit = max(max_tokens, min(map(token_count, grids)))
    return {"image_grid_pinpoints": [grid for grid in grids if token_count(grid) <= limit]}


def _tokens_per_tile(processor: Any) -> int:
    """Returns the tokens for one tile of InternVL or Aya Vision, and 0 for any other processor."""
    if hasattr(processor, "img_size"):
        return (processor.img_size // processor.patch_size) ** 2
    return getattr(processor, "image_seq_length", 0)


def _by_tile_count(max_tokens: int, processor: Any, options: Mapping[str, Any]) -> Options:
    """Returns the settings for InternVL and Aya Vision, whose processors turn tiling on in every call."""
    wants_tiles = options.get("crop_to_patches")
    if wants_tiles is not None:
        return {} if wants_tiles else {"min_patches": 1, "max_patches": 1}

    # With more than one tile, it adds a thumbnail of the whole photo.
    tile_count = max(max_tokens // _tokens_per_tile(processor) - 1, 1)
    return {"min_patches": 1, "max_patches": min(processor.image_processor.max_patches, tile_count)}
