"""What a page shows of captions beside their scores: their style, and single photos with what was said of them."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from pydantic import BaseModel

from capcritic.common.caption_stats import caption_stats, repeated_share
from capcritic.common.errors import DataError, needs_extra
from capcritic.common.photos import Photo
from capcritic.common.tokenizer import tokenize

IMAGES_IN_A_GROUP, MOST_REFERENCES = 4, 5
_THUMBNAIL_SIDE = 320


class Exhibit(BaseModel):
    name: str
    jpeg: str | None
    """In base64. None if there is no photo."""
    references: list[str]
    captions: dict[str, str]
    cider: dict[str, float]
    """Or whichever metric the page ranks by. Empty, as the references are, for photos that have no captions."""


def style_of(captions: Sequence[str], tokenizer: str) -> dict[str, float]:
    tokenized = [tuple(tokenize(caption, tokenizer)) for caption in captions]
    diversity = {"distinct": len({*tokenized}) / len(captions), "words": len(set().union(*tokenized))}
    return caption_stats(captions, tokenizer) | diversity | {"repetition": fmean(map(repeated_share, tokenized))}


def thumbnail(photo: Path | Photo) -> str | None:
    with needs_extra("photos"):
        from capcritic.embedder.images.files import open_image
    try:
        image = open_image(photo)
    except DataError:
        return None
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    image.info.clear()  # A page is passed around, and a photo's own notes should not go with it.
    content = io.BytesIO()
    image.save(content, "JPEG", quality=85)
    return base64.b64encode(content.getvalue()).decode()
