"""Turns what a user gives as a photo into a `Photo`, which holds a file. A decoded image has to be encoded for that."""

import io
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from capcritic.common.errors import DataError, needs_extra
from capcritic.common.photos import Photo

PhotoUse = Literal["kept", "scored here", "sent"]
"""What happens to a photo: it is kept in a set, scored once in this process, or sent to a service."""

# Up to full HD, a PNG is quick to write, and it fits in a request to a service.
_MAX_PIXELS_OF_A_SMALL_PHOTO = 1920 * 1080
_PNG: dict[str, Any] = {"format": "PNG", "compress_level": 1}
# A camera's photo takes over a second to write as a PNG, which is then three times as large as a request may be.
_ENCODING_OF_A_LARGE_PHOTO: dict[PhotoUse, dict[str, Any]] = {
    "kept": _PNG,
    "scored here": {"format": "PPM"},
    "sent": {"format": "JPEG", "quality": 90},
}


def to_photo(image: Any, use: PhotoUse = "kept", keep_bytes: bool = False) -> Photo:
    """Returns a path, a file's bytes or a PIL image as a `Photo`.

    With `keep_bytes`, a file is read at once, so the caller may then write over it.
    """
    if isinstance(image, Photo):
        return image
    if isinstance(image, Mapping) and image.keys() == {"bytes", "path"}:
        # This is how `datasets` holds an image that it has not decoded.
        image = image["bytes"] or image["path"]
    if isinstance(image, bytes):
        return Photo.from_file(image, keep_bytes)
    if isinstance(image, str | PathLike):
        return Photo.from_file(Path(image), keep_bytes)
    if not hasattr(image, "getexif"):
        raise DataError(f"A photo is a path, a file's bytes or a PIL image, not {image!r:.80}.")

    with needs_extra("models"):
        from capcritic.embedder.images.files import upright_rgb

    is_large = image.width * image.height > _MAX_PIXELS_OF_A_SMALL_PHOTO
    encoding = _ENCODING_OF_A_LARGE_PHOTO[use] if is_large else _PNG
    file = io.BytesIO()
    upright_rgb(image).save(file, **encoding)
    return Photo.from_file(file.getvalue())
