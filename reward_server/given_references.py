"""References that come with a request, scored by a stored set's tokenizer, document frequencies and ranker."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from capcritic.common.completions import bare_references
from capcritic.common.errors import RequestError
from capcritic.common.messages import RequestItem
from capcritic.common.tokenizer import spaced_tokens, tokenizer_for
from capcritic.reward_server.hinge.ranking import Ranking
from capcritic.reward_server.reference_set import ReferenceSet


def tokenizer_of(item: RequestItem, stored: ReferenceSet) -> str:
    """The set's, unless that cannot split the item's own references."""
    return tokenizer_for(item.references or (), usual=stored.tokenizer)


def set_of_items(
    items: Sequence[RequestItem], stored: ReferenceSet, tokenizer: str, extract: bool, ranked: bool
) -> ReferenceSet:
    """A set in which item `i` is image number `i`. `ranked` prepares it for the hinge reward too."""
    references = {
        f"{number:012d}": bare_references(item.references or (), extract) for number, item in enumerate(items)
    }
    for item, texts in zip(items, references.values(), strict=True):
        if not any(spaced_tokens(text, tokenizer).strip() for text in texts):
            raise RequestError(
                f"The {tokenizer} tokenizer finds no word in the references {item.references!r:.80} "
                f"(image_id {item.image_id!r:.80})."
            )
    given = ReferenceSet.build(references, tokenizer, idf=stored)
    if not ranked or stored.ranking is None:
        return given

    ranker, images = stored.ranking.ranker, stored.ranking.images
    if images is not None:
        images = images[stored.numbers_of([item.image_id for item in items])]
    ranking = Ranking.build(ranker, references, images, tokenizer)
    # The id is only a label here. A bank caption is the image's own if it has the text of one of these references.
    return given.with_ranking(replace(ranking, bank_images=np.full(len(ranker.bank_images), -1)))
