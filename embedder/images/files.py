"""Opening photos as they are really saved, and finding those that cannot be opened."""

import hashlib
import io
import mimetypes
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pi_heif
from PIL import Image, ImageOps, UnidentifiedImageError

from capcritic.common.errors import DataError
from capcritic.common.photos import Photo, read_photo
from capcritic.common.readers.listing import visible_files
from capcritic.embedder.images.bit_depth import in_eight_bits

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
    image = ImageOps.exif_transpose(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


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
    return hashlib.sha256(content + b"stretched" * stretched).digest()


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
