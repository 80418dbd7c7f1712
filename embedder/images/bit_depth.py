"""Pictures with more than eight bits to a value, as microscopes, scanners and scientific programs save them."""

from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

# A sensor's values are seldom scaled up to fill the 16 bits that hold them.
_SENSOR_BITS = (8, 10, 12, 14, 16)
_UNSIGNED = 1


class Converted(NamedTuple):
    picture: Image.Image
    stretched: bool
    """It took more than dropping the lower byte of 16."""


def in_eight_bits(image: Image.Image) -> Converted:
    """Pillow's own conversion clips such values, which gives black or white."""
    tags = getattr(image, "tag_v2", {})
    if image.mode == "RGB" and tags.get(TiffImagePlugin.BITSPERSAMPLE) == (16, 16, 16):
        brightest = int(np.asarray(image).max())  # Pillow has kept only the upper bytes.
        factor = 16 if brightest < 16 else 4 if brightest < 64 else 1
        return Converted(image.point(lambda value: value * factor), factor > 1)
    if image.mode[0] not in "IF":
        return Converted(image, False)

    values = np.asarray(image)
    if values.dtype == np.int32 and tags and tags.get(TiffImagePlugin.SAMPLEFORMAT, (_UNSIGNED,))[0] == _UNSIGNED:
        values = values.view(np.uint32)
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    bits = next((bits for bits in _SENSOR_BITS if low >= 0 and high < 2**bits), None)
    if bits and image.mode != "F":
        scaled = values >> (bits - 8)
    elif low > -0.1 and high < 1.1 and high - low > 0.1:  # From 0 to 1, give or take what resizing adds.
        scaled = values * 255
    elif bits == 8 and high > 64:
        scaled = values
    else:
        scaled = (values.astype(np.float64) - low) * (255 / (high - low or 1))
    picture = Image.fromarray(np.nan_to_num(scaled).round().clip(0, 255).astype(np.uint8))
    picture.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    return Converted(picture, not (bits == 16 and image.mode != "F"))
