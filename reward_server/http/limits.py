"""What the service refuses to take on. docs/service.md states these, and those of a caption file apply too."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from capcritic.common.errors import RequestError
from capcritic.common.messages import ScoreRequest
from capcritic.common.readers.lines import MAX_CAPTION_CHARACTERS

MIB = 2**20

SCORE_BODY_BYTES, EVALUATE_BODY_BYTES, SET_BODY_BYTES = 8 * MIB, 64 * MIB, 256 * MIB
HEADER_BYTES, HEADER_SECONDS = 64 * 1024, 20
# A parsed value takes twenty times the room of the two bytes that can spell it.
COMMAS_PER_BODY = 16_000_000
CAPTIONS_PER_REQUEST = 8192
TEXTS_FOR_MODELS = 32_768
PIXELS_PER_REQUEST = 256_000_000
PIXELS_PER_PHOTO = 64_000_000
WORK_PER_REQUEST = 200_000_000
ID_CHARACTERS = 1024
WEIGHT = 1e6

IMAGES_PER_SET = 1_000_000
CHARACTERS_PER_SET = 64_000_000
IMAGE_VECTOR_SIZE = 8192
STORED_BYTES = 8192 * MIB
SET_SECONDS = 600


class Refusal(RequestError):
    """A request's fault that has its own HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Workload(NamedTuple):
    texts: int
    """Captions and their references."""
    work: int
    """About the characters of references that are read: each caption reads all of its image's."""


def workload_of(request: ScoreRequest, stored: Mapping[str, Sequence[str]]) -> Workload:
    """A small body can ask for much, by naming an image with many long references."""
    if (count := sum(len(item.captions) for item in request.items)) > CAPTIONS_PER_REQUEST:
        raise RequestError(f"The request has {count:,} captions, and the limit is {CAPTIONS_PER_REQUEST:,}.")
    texts = work = 0
    for at, item in enumerate(request.items):
        if len(item.image_id) > ID_CHARACTERS:
            raise RequestError(f"items[{at}].image_id: over {ID_CHARACTERS:,} characters.")
        references = item.references or stored.get(item.image_id, ())
        captions = item.captions if item.baseline_caption is None else [*item.captions, item.baseline_caption]
        if (characters := sum(map(len, captions))) > MAX_CAPTION_CHARACTERS:  # Reasoning is cut, and not compared.
            characters = sum(min(len(text), MAX_CAPTION_CHARACTERS) for text in captions)
        texts += len(captions) + len(references)
        # ROUGE-L's time also grows with the caption.
        work += (len(captions) + characters // 500) * (sum(map(len, references)) + 50 * len(references))
    if work > WORK_PER_REQUEST:
        raise Refusal(
            413,
            f"These captions would be compared with {work:,} characters of references, and the limit is "
            f"{WORK_PER_REQUEST:,}. Send fewer in each request.",
        )
    return Workload(texts, work)
