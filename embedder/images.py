"""Opening photos as they are really saved, and finding those that cannot be opened."""

import hashlib
import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from capcritic.common.errors import DataError

# Not all that Pillow opens: it hands some formats, such as EPS, to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")
IMAGE_SUFFIXES = frozenset(suffix for suffix, name in Image.registered_extensions().items() if name in _FORMATS)
MAX_FILE_BYTES = 256 * 2**20


def upright_rgb(image: Image.Image) -> Image.Image:
    """The picture as a viewer shows it: turned by its EXIF tag, in RGB, with white behind any transparency."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow clips 16-bit grey to white where it should scale it.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def open_image(path: Path) -> Image.Image:
    return _decode(_read(path), path, thumbnail=False)


def check_image(path: Path) -> bytes:
    """Decode the file to its end, and return the digest of its content."""
    content = _read(path)
    _decode(content, path, thumbnail=True)
    return hashlib.sha256(content).digest()


def images_in(folder: Path) -> list[Path]:
    """The photos at any depth below a folder, without hidden files such as macOS's `._name.jpg`."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in IMAGE_SUFFIXES
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )


def _read(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise DataError(f"{path}: {'not a file' if path.exists() else 'no such file'}")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise DataError(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise DataError(f"{path}: {error.strerror}") from error


def _decode(content: bytes, path: Path, thumbnail: bool) -> Image.Image:
    try:
        formats = [name for name in _FORMATS if name in Image.OPEN]
        with Image.open(io.BytesIO(content), formats=formats) as image:
            if thumbnail:
                image.draft(None, (1, 1))  # A JPEG is then read in full, but decoded at an eighth of its size.
            return upright_rgb(image)
    except UnidentifiedImageError as error:
        raise DataError(f"{path}: not an image in a known format ({', '.join(_FORMATS)})") from error
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        raise DataError(f"{path}: unreadable image ({error})") from error
