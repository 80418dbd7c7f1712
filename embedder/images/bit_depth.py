"""Converts images with 16-bit, 32-bit or floating-point pixels to 8 bits.

Pillow's own conversion clips such values, which makes the image all black or all white.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, TiffImagePlugin

# A sensor's values are seldom scaled up to fill the 16 bits that hold them, so the depth is guessed from the values.
_SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)
_TIFF_UNSIGNED_FORMAT = 1


class EightBitImage(NamedTuple):
    """An image with 8 bits in each channel, and whether converting it stretched its contrast."""

    image: Image.Image
    stretched: bool
    """Whether the contrast was stretched, as opposed to only dropping the lower byte of 16 bits."""


def convert_to_eight_bits(image: Image.Image) -> EightBitImage:
    """Returns the image with 8 bits in each channel. An ordinary image is returned unchanged."""
    tiff_tags = getattr(image, "tag_v2", {})
    if image.mode == "RGB" and tiff_tags.get(TiffImagePlugin.BITSPERSAMPLE) == (16, 16, 16):
        return _brighten_16_bit_rgb(image)
    if not image.mode.startswith(("I", "F")):
        return EightBitImage(image, stretched=False)

    values = np.asarray(image)
    if values.dtype == np.int32 and tiff_tags:
        sample_formats = tiff_tags.get(TiffImagePlugin.SAMPLEFORMAT, (_TIFF_UNSIGNED_FORMAT,))
        if sample_formats[0] == _TIFF_UNSIGNED_FORMAT:  # Pillow reads unsigned 32-bit values as signed.
            values = values.view(np.uint32)

    scaled, stretched = _scale_to_byte_range(values, is_float=image.mode == "F")
    converted = Image.fromarray(np.nan_to_num(scaled).round().clip(0, 255).astype(np.uint8))
    converted.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    return EightBitImage(converted, stretched)


def _brighten_16_bit_rgb(image: Image.Image) -> EightBitImage:
    """Scales up a 16-bit TIFF from a 12-bit or 14-bit sensor. Pillow has already dropped each value's lower byte."""
    brightest = int(np.asarray(image).max())
    if brightest < 16:
        factor = 16
    elif brightest < 64:
        factor = 4
    else:
        factor = 1
    return EightBitImage(image.point(lambda value: value * factor), stretched=factor > 1)


def _scale_to_byte_range(values: NDArray[Any], is_float: bool) -> tuple[NDArray[Any], bool]:
    """Returns greyscale values scaled to about 0 to 255, and whether that counts as stretching them."""
    finite_values = values[np.isfinite(values)]
    low = float(finite_values.min()) if finite_values.size else 0
    high = float(finite_values.max()) if finite_values.size else 0
    bit_depth = _guess_bit_depth(low, high)

    if bit_depth and not is_float:
        return values >> (bit_depth - 8), bit_depth != 16

    # The margin allows for the overshoot that resizing adds.
    spans_zero_to_one = low > -0.1 and high < 1.1 and high - low > 0.1
    if spans_zero_to_one:
        return values * 255, True
    if bit_depth == 8 and high > 64:
        return values, True

    value_range = (high - low) or 1
    return (values.astype(np.float64) - low) * (255 / value_range), True


def _guess_bit_depth(low: float, high: float) -> int | None:
    """Returns the smallest sensor depth that holds values from `low` to `high`, or None if none does."""
    if low < 0:
        return None
    for bit_depth in _SENSOR_BIT_DEPTHS:
        if high < 2**bit_depth:
            return bit_depth
    return None
