"""Judged captions, as a reward takes them."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from benchmarks.corpus import FLICKR8K
from benchmarks.judgments.sets import Case
from capcritic.common.files import default_cache
from capcritic.common.photos import Photo
from capcritic.embedder.serving.models import Models
from capcritic.reward_server.rewards.base import Batch
from capcritic.reward_server.sets.caption_set import CaptionSet

DATA = FLICKR8K.parent
KEPT_ROWS = default_cache() / "judgments.sqlite"


def batch_for(cases: Sequence[Case], models: Models) -> Batch:
    """Its set has each list of references once, and is the corpus of the rewards that need one."""
    number_of = {
        references: number for number, references in enumerate(dict.fromkeys(each.references for each in cases))
    }
    data = CaptionSet([*map(str, number_of.values())], [*number_of], tokenizer="ptb")
    captions, numbers = [each.caption for each in cases], np.array([number_of[each.references] for each in cases])
    photos = [*map(cache(Photo.of), filter(None, (each.photo for each in cases)))]
    return Batch(captions, captions, [*map(str, numbers)], data, numbers, np.ones(len(cases), np.bool_), models, photos)
