"""Opening photos as they are really saved, and finding those that cannot be opened."""

import hashlib
import io
import mimetypes
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pi_heif
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from capcritic.common.errors import DataError
from capcritic.common.photos import STRETCHED, Photo, read_photo
from capcritic.common.readers.listing import visible_files

pi_heif.register_heif_opener()
# Not all that Pillow opens: it hands some formats, such as EPS, to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "BMP", "GIF", "TIFF", "PPM")
# Pictures that cannot be opened are among these, so that they are named and not passed over.
_PICTURE_SUFFIXES = frozenset(
    [suffix for suffix, name in Image.registered_extensions().items() if name in _FORMATS]
    + [suffix for suffix, kind in mimetypes.MimeTypes().types_map[True].items() if kind.startswith("image/")]
    + ".arw .cr2 .cr3 .dcm .dng .exr .hdr .j2k .jp2 .jxl .nef .orf .psd .raf .rw2 .tga".split()
)


def upright_rgb(image: Image.Image) -> Image.Image:
    """The picture as a viewer shows it: turned by its EXIF tag, in RGB, with white behind any transparency."""
    image = in_eight_bits(image).picture
    image = ImageOps.exif_transpose(image)  # It gives a copy, so the caller's picture is never the one returned.
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), _in_mode(image, "RGBA"))
    return _in_mode(image, "RGB")


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    """Pillow copies a picture that has the mode already, which for a large one is hundreds of megabytes."""
    return image if image.mode == mode else image.convert(mode)


def open_image(file: Path | Photo) -> Image.Image:
    content, name = (file.read(), file.path or "A photo") if isinstance(file, Photo) else (read_photo(file), file)
    with _opened(content, name) as image:
        return upright_rgb(image)


def count_pixels(photo: Photo) -> int:
    """From its header, without decoding it."""
    with _opened(photo.read(), photo.path or "A photo") as image:
        return image.width * image.height


def check_image(path: Path) -> bytes:
    """Decode the file to its end, and return the digest of its content."""
    content = read_photo(path)
    with _opened(content, path) as image:
        image.draft(None, (1, 1))  # A JPEG is then read in full, but decoded at an eighth of its size.
        picture, stretched = in_eight_bits(image)
        upright_rgb(picture)
    # Features are cached by this digest, and those of the unstretched picture, which is black, must not be found.
    return hashlib.sha256(content + STRETCHED * stretched).digest()


def images_in(folder: Path) -> list[Path]:
    """The pictures at any depth below a folder, without hidden files such as macOS's `._name.jpg`."""
    return sorted(
        path for path in visible_files(folder) if path.suffix.lower() in _PICTURE_SUFFIXES or not path.exists()
    )


@contextmanager
def _opened(content: bytes, path: Path | str) -> Iterator[Image.Image]:
    try:
        formats = [name for name in _FORMATS if name in Image.OPEN]
        with Image.open(io.BytesIO(content), formats=formats) as image:
            yield image
    except UnidentifiedImageError as error:
        raise DataError(f"{path}: not an image in a known format ({', '.join(_FORMATS)})") from error
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        raise DataError(f"{path}: unreadable image ({error})") from error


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
