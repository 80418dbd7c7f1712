"""What a report shows beside the scores: statistics of the captions' style, and a gallery of example images."""

import base64
import io
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from statistics import fmean

from pydantic import BaseModel

from capcritic.common.caption_stats import caption_stats, repeated_bigram_fraction
from capcritic.common.errors import DataError, needs_extra
from capcritic.common.photos import Photo
from capcritic.common.tokenizer import tokenize

GALLERY_GROUP_SIZE = 4
"""The number of images under one heading of the gallery."""
MAX_REFERENCES_SHOWN = 5
"""The largest number of references that is shown with one image."""
THUMBNAIL_PIXELS = 320
"""The longest side of a photo in the gallery."""

Segments = list[tuple[str, bool]]
"""A caption cut into consecutive pieces of text, each with a flag that is True if the piece is unsupported."""


class GalleryImage(BaseModel):
    """One image of a report's gallery, with its references and each model's caption."""

    name: str
    jpeg: str | None
    """The thumbnail in base64, or None if there is no photo."""
    references: list[str]
    """Some of the image's references. The list is empty if the image has no references."""
    captions: dict[str, str]
    """The caption of each model, by the model's name."""
    cider: dict[str, float]
    """The unscaled score of each caption, by the metric that the page ranks by. It is empty without references."""


def caption_style_stats(captions: Sequence[str], tokenizer: str) -> dict[str, float]:
    """Returns the captions' mean length, their diversity, and their rates of bad endings and repetition."""
    tokenized = [tuple(tokenize(caption, tokenizer)) for caption in captions]
    vocabulary = set().union(*tokenized)
    return {
        **caption_stats(captions, tokenizer),
        "distinct": len(set(tokenized)) / len(captions),
        "words": len(vocabulary),
        "repetition": fmean(repeated_bigram_fraction(words) for words in tokenized),
    }


def split_at_spans(caption: str, unsupported_spans: Sequence[tuple[int, int]]) -> Segments:
    """Cuts a caption wherever one of the spans starts or ends. The spans may overlap."""
    is_unsupported = [False] * len(caption)
    for start, end in unsupported_spans:
        is_unsupported[start:end] = [True] * (end - start)

    segments = []
    start = 0
    for flag, run in groupby(is_unsupported):
        end = start + len(list(run))
        segments.append((caption[start:end], flag))
        start = end
    return segments


def thumbnail(photo: Path | Photo) -> str | None:
    """Returns a small JPEG of the photo in base64, or None if the photo cannot be read."""
    with needs_extra("photos"):
        from capcritic.embedder.images.files import open_image

    try:
        image = open_image(photo)
    except DataError:
        return None

    image.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
    image.info.clear()  # Reports get shared, so the photo's metadata is left out.
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=85)
    return base64.b64encode(jpeg.getvalue()).decode()
