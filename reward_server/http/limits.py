"""The service's limits on the size of requests and reference sets.

docs/service.md lists them. The limits on a caption file apply to requests too.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from capcritic.common.errors import RequestError
from capcritic.common.messages import ScoreRequest
from capcritic.common.readers.lines import MAX_CAPTION_CHARACTERS

MIB = 2**20

# Limits on an HTTP request.
MAX_SCORE_BODY_BYTES = 8 * MIB
MAX_EVALUATE_BODY_BYTES = 64 * MIB
MAX_SET_BODY_BYTES = 256 * MIB
MAX_HEADER_BYTES = 64 * 1024
HEADER_TIMEOUT_SECONDS = 20
# This bounds the number of JSON values. A value can be written in two bytes, but takes twenty times that once parsed.
MAX_COMMAS_PER_BODY = 16_000_000

# Limits on what one request asks to have scored.
MAX_CAPTIONS_PER_REQUEST = 8192
# The number of tokens and candidates that credit by word scores.
MAX_CONTINUATIONS_PER_REQUEST = 100_000
# The number of captions and references together, if any of the rewards runs a model.
MAX_TEXTS_FOR_MODELS = 32_768
MAX_PIXELS_PER_REQUEST = 256_000_000
MAX_PIXELS_PER_PHOTO = 64_000_000
# The characters of references that one request may read. Each caption reads all of its image's references.
MAX_CHARACTERS_READ = 200_000_000
MAX_ID_CHARACTERS = 1024
MAX_REWARD_WEIGHT = 1e6

# Limits on reference sets.
MAX_IMAGES_PER_SET = 1_000_000
MAX_CHARACTERS_PER_SET = 64_000_000
MAX_IMAGE_VECTOR_SIZE = 8192
MAX_STORED_BYTES = 8192 * MIB
# Creating a set is slow, so it gets at least this long, even where the usual deadline is shorter.
SET_DEADLINE_SECONDS = 600

# ROUGE-L's time grows with the caption too, so each stretch of this length counts as one more pass over the references.
_CAPTION_CHARACTERS_PER_PASS = 500
# The fixed cost of a reference, however short it is, in characters.
_OVERHEAD_PER_REFERENCE = 50


class HttpError(RequestError):
    """A refusal of a request, with the HTTP status to answer it with."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Workload(NamedTuple):
    """An estimate of what it costs to score a request."""

    texts: int
    """The number of captions and references. The prefixes of credit by word are left out, since no model reads them."""
    characters_read: int
    """About how many characters of references are read. Each caption reads all of its image's references."""


def check_workload(request: ScoreRequest, stored_references: Mapping[str, Sequence[str]]) -> Workload:
    """Returns the estimated cost of a request. Raises `RequestError` if the request is over a limit.

    The limit on the body's size is not enough, because a small body can name an image with many long references.
    """
    caption_count = sum(len(item.captions) for item in request.items)
    if caption_count > MAX_CAPTIONS_PER_REQUEST:
        raise RequestError(
            f"The request has {caption_count:,} captions, and the limit is {MAX_CAPTIONS_PER_REQUEST:,}."
        )

    continuation_counts = [item.continuation_count() for item in request.items]
    if sum(continuation_counts) > MAX_CONTINUATIONS_PER_REQUEST:
        raise RequestError(
            f"The request has {sum(continuation_counts):,} tokens and candidates to score, "
            f"and the limit is {MAX_CONTINUATIONS_PER_REQUEST:,}."
        )

    texts = 0
    characters_read = 0
    for index, item in enumerate(request.items):
        if len(item.image_id) > MAX_ID_CHARACTERS:
            raise RequestError(f"items[{index}].image_id: over {MAX_ID_CHARACTERS:,} characters.")
        references = item.references or stored_references.get(item.image_id, ())
        captions = item.captions if item.baseline_caption is None else [*item.captions, item.baseline_caption]
        texts += len(captions) + len(references)

        caption_characters = sum(map(len, captions))
        if caption_characters > MAX_CAPTION_CHARACTERS:
            # A longer text holds reasoning, which is removed before the caption is compared with anything.
            caption_characters = sum(min(len(text), MAX_CAPTION_CHARACTERS) for text in captions)
        passes = len(captions) + continuation_counts[index] + caption_characters // _CAPTION_CHARACTERS_PER_PASS
        characters_per_pass = sum(map(len, references)) + _OVERHEAD_PER_REFERENCE * len(references)
        characters_read += passes * characters_per_pass

    if characters_read > MAX_CHARACTERS_READ:
        raise HttpError(
            413,
            f"These captions would be compared with {characters_read:,} characters of references, and the limit is "
            f"{MAX_CHARACTERS_READ:,}. Send fewer in each request.",
        )
    return Workload(texts, characters_read)
