"""Finds the references, photos and columns of a request's items, in the items themselves or in the stored set."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capcritic.common.completions import extract_reference_captions
from capcritic.common.completions.setting import Extract
from capcritic.common.errors import RequestError
from capcritic.common.messages import ScoreItem
from capcritic.common.photos import Photo
from capcritic.common.tokenizer import choose_tokenizer
from capcritic.reward_server.rewards.needs import PROMPT
from capcritic.reward_server.sets.caption_set import CaptionSet

_IN_THE_SET = "in the set"
_NO_REFERENCES = "no references"


def reference_source(item: ScoreItem, stored: CaptionSet) -> str:
    """Returns a key that is equal for items which can be scored in one batch.

    For an item that brings its own references, the key is the name of the tokenizer that suits them.
    """
    if item.references:
        return choose_tokenizer(item.references, preferred=stored.tokenizer)
    if item.image_id and stored.ids:
        return _IN_THE_SET
    return _NO_REFERENCES


def find_references(
    items: list[ScoreItem], source: str, stored: CaptionSet, needs: Collection[str], extract: Extract
) -> tuple[CaptionSet, NDArray[np.int64]]:
    """Returns the set that holds the items' references, and each item's image number in that set.

    All the items must have the same `reference_source`.
    """
    image_ids = [item.image_id for item in items]
    lacks_references = source == _NO_REFERENCES or (source == _IN_THE_SET and not stored.references)
    if "references" in needs and lacks_references:
        raise RequestError("These rewards need references. Give an image_id or references: an id needs a set.")
    if source == _IN_THE_SET:
        return stored, stored.image_numbers(image_ids)
    if source == _NO_REFERENCES:
        return CaptionSet(image_ids, tokenizer=stored.tokenizer, is_from_a_request=True), np.arange(len(items))

    references = [extract_reference_captions(item.references or (), extract) for item in items]
    vectors = None
    if "image_vectors" in needs and stored.image_vectors is not None:
        vectors = np.asarray(stored.image_vectors)[stored.image_numbers(image_ids)]
    data = CaptionSet(image_ids, references, tokenizer=source, image_vectors=vectors, is_from_a_request=True)
    _require_a_word_in_each(items, data)
    return data, np.arange(len(items))


def _require_a_word_in_each(items: list[ScoreItem], data: CaptionSet) -> None:
    for item, start, stop in zip(items, data.image_starts, data.image_starts[1:], strict=False):
        if not "".join(data.tokenized[start:stop]).strip():
            raise RequestError(
                f"The {data.tokenizer} tokenizer finds no word in the references {item.references!r:.80} "
                f"(image_id {item.image_id!r:.80})."
            )


def find_photos(items: list[ScoreItem], stored: CaptionSet, needs: Collection[str]) -> list[Photo]:
    """Returns each item's photo.

    If some item has no photo, this raises an error if a reward needs photos, and otherwise returns an empty list.
    """
    are_needed = "photo" in needs

    def can_look_up(item: ScoreItem) -> bool:
        # Beside references of the item's own, an id is only a label, unless the photo is needed.
        return bool(item.image_id) and (are_needed or not item.references)

    if stored.photos and all(item.image or can_look_up(item) for item in items):
        image_ids = list(dict.fromkeys(item.image_id for item in items if not item.image))
        numbers = stored.image_numbers(image_ids)
        by_id = {image_id: stored.photos[number] for image_id, number in zip(image_ids, numbers, strict=True)}
        return [item.image or by_id[item.image_id] for item in items]
    if all(item.image for item in items):
        return [item.image for item in items if item.image]
    if are_needed:
        raise RequestError(
            "These rewards look at the photo, so give each item's `image` (images= in Python), or use a set that has "
            "photos."
        )
    return []


def find_column(name: str, items: Sequence[ScoreItem], stored: CaptionSet) -> list[Any]:
    """Returns a column's value for every caption of the items.

    An item's own values take the place of the set's values.
    """
    values: list[Any] = []
    for item in items:
        item_values = _column_in_item(name, item)
        if item_values is None:
            item_values = _column_in_set(name, item, stored)
        values.extend(item_values)
        if item.baseline_caption is not None:
            # The baseline caption answers the same prompt as the first sample.
            values.append(item_values[0])
    return values


def _column_in_item(name: str, item: ScoreItem) -> list[Any] | None:
    if name == PROMPT and item.prompts is not None:
        return item.prompts
    return (item.columns or {}).get(name)


def _column_in_set(name: str, item: ScoreItem, stored: CaptionSet) -> list[Any]:
    if name in stored.columns and item.image_id:
        (number,) = stored.image_numbers([item.image_id]).tolist()
        return stored.column(name, [number] * len(item.captions))
    if name == PROMPT:
        problem = "the prompt. Give each item's `prompts` (prompts= in Python)"
    else:
        problem = f"the column {name!r:.80}. Give it in each item's `columns` (columns= in Python, or a trainer's data)"
    raise RequestError(f"A reward asks for {problem}, or give an image_id in a set that has that column.")
