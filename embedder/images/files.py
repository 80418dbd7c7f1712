"""Finds, opens and checks photos, in all the formats, orientations and colour modes that they come in."""

import hashlib
import io
import mimetypes
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pi_heif
from PIL import Image, ImageOps, UnidentifiedImageError

from capcritic.common.errors import DataError
from capcritic.common.photos import STRETCHED_DIGEST_SALT, Photo, read_photo
from capcritic.common.readers.listing import visible_files
from capcritic.embedder.images.bit_depth import convert_to_eight_bits

pi_heif.register_heif_opener()

# Pillow opens more formats than these, but it runs external programs for some of them, such as EPS.
_SUPPORTED_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "BMP", "GIF", "TIFF", "PPM")
# These include formats that cannot be opened, so that such files are reported instead of being silently skipped.
_IMAGE_SUFFIXES = frozenset(
    [suffix for suffix, name in Image.registered_extensions().items() if name in _SUPPORTED_FORMATS]
    + [suffix for suffix, mime_type in mimetypes.MimeTypes().types_map[True].items() if mime_type.startswith("image/")]
    + ".arw .cr2 .cr3 .dcm .dng .exr .hdr .j2k .jp2 .jxl .nef .orf .psd .raf .rw2 .tga".split()
)
# An image processor scales up the short side before it crops, so a thin strip would become a huge image.
_MAX_ASPECT_RATIO = 20


def upright_rgb(image: Image.Image) -> Image.Image:
    """Returns the image as a viewer shows it: rotated by its EXIF tag, in RGB, with white behind any transparency."""
    image = convert_to_eight_bits(image).image
    image = ImageOps.exif_transpose(image)  # This always copies, so the caller's image is never the one returned.
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, _convert_mode(image, "RGBA"))
    return _convert_mode(image, "RGB")


def open_image(file: Path | Photo) -> Image.Image:
    """Returns a photo as an upright RGB image. Raises `DataError` if it cannot be read."""
    if isinstance(file, Photo):
        content = file.read()
        name = _name_in_errors(file)
    else:
        content = read_photo(file)
        name = str(file)

    with _open_bytes(content, name) as image:
        return upright_rgb(image)


def limit_aspect_ratio(photo: Image.Image) -> Image.Image:
    """Returns the photo with its long side squeezed to at most `_MAX_ASPECT_RATIO` times its short side."""
    max_side = _MAX_ASPECT_RATIO * min(photo.size)
    return photo.resize((min(photo.width, max_side), min(photo.height, max_side)))


def count_pixels(photo: Photo) -> int:
    """Returns a photo's width times its height, from its header and without decoding it."""
    with _open_bytes(photo.read(), _name_in_errors(photo)) as image:
        return image.width * image.height


def check_image(path: Path) -> bytes:
    """Decodes a whole image file and returns the SHA-256 of its content. Raises `DataError` if it cannot be read."""
    content = read_photo(path)
    with _open_bytes(content, str(path)) as image:
        image.draft(None, (1, 1))  # A JPEG is then still read in full, but decoded at an eighth of its size.
        converted = convert_to_eight_bits(image)
        upright_rgb(converted.image)

    # Features are cached by this digest. A cache may hold features of the unstretched image, which is black, and those
    # features must not be reused.
    if converted.stretched:
        content += STRETCHED_DIGEST_SALT
    return hashlib.sha256(content).digest()


def find_image_files(folder: Path) -> list[Path]:
    """Returns the images at any depth below a folder, without hidden files such as macOS's `._name.jpg`.

    Broken links are included, so that they are reported.
    """
    return sorted(path for path in visible_files(folder) if path.suffix.lower() in _IMAGE_SUFFIXES or not path.exists())


def _convert_mode(image: Image.Image, mode: str) -> Image.Image:
    # Pillow's `convert` copies an image that already has the mode, which for a large image is hundreds of megabytes.
    return image if image.mode == mode else image.convert(mode)


def _name_in_errors(photo: Photo) -> str:
    return str(photo.path or "A photo")


@contextmanager
def _open_bytes(content: bytes, name: str) -> Iterator[Image.Image]:
    """Opens an image file's content. Any error, also while the image is decoded inside the block, is a `DataError`."""
    try:
        installed_formats = [image_format for image_format in _SUPPORTED_FORMATS if image_format in Image.OPEN]
        with Image.open(io.BytesIO(content), formats=installed_formats) as image:
            yield image
    except UnidentifiedImageError as error:
        raise DataError(f"{name}: not an image in a known format ({', '.join(_SUPPORTED_FORMATS)})") from error
    except Exception as error:  # Pillow's decoders raise many types of error on damaged files.
        raise DataError(f"{name}: unreadable image ({error})") from error
