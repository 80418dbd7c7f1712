"""Turns judged captions into the `Batch` that a reward scores."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from benchmarks.corpus import FLICKR8K
from benchmarks.judgments.sets import Case
from capcritic.common.photos import Photo
from capcritic.embedder.serving.models import Models
from capcritic.reward_server.rewards.base import Batch
from capcritic.reward_server.sets.caption_set import CaptionSet

DEFAULT_DATA_FOLDER = FLICKR8K.parent


def make_batch(cases: Sequence[Case], models: Models) -> Batch:
    """Returns one batch of all the cases.

    Each distinct list of references is one image of the batch's set. Rewards that need a corpus use that set.
    """
    number_by_references: dict[tuple[str, ...], int] = {}
    image_numbers = [number_by_references.setdefault(case.references, len(number_by_references)) for case in cases]
    set_ids = [str(number) for number in number_by_references.values()]
    data = CaptionSet(set_ids, list(number_by_references), tokenizer="ptb")

    load_photo = cache(Photo.from_file)  # Many cases share a photo.
    captions = [case.caption for case in cases]
    return Batch(
        captions=captions,
        completions=captions,
        image_ids=[str(number) for number in image_numbers],
        data=data,
        numbers=np.array(image_numbers),
        ended=np.ones(len(cases), np.bool_),
        models=models,
        photos=[load_photo(case.photo) for case in cases if case.photo],
    )
