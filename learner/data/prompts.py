"""Photos as a chat model's prompts: computed once, and then read from the cache."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from capcritic.common.console import progress
from capcritic.embedder.images.feature_cache import held_alone
from capcritic.embedder.images.files import open_image
from capcritic.embedder.images.record_cache import Record, RecordCache
from capcritic.learner.data.features import ImageSet, one_on_each_thread, require_finite
from capcritic.learner.data.photos import CaptionedPhoto
from capcritic.learner.policies.captioner import Features
from capcritic.learner.policies.pretrained.chat_vision import ChatTower

_PHOTOS_FOR_A_THREAD = 4


def records_of(tower: ChatTower, opened: Sequence[dict[str, Tensor]]) -> list[Record]:
    side_by_side = tower.device.type == "cpu" and len(opened) >= torch.get_num_threads()
    records = one_on_each_thread(tower.record, opened) if side_by_side else [*map(tower.record, opened)]
    require_finite(each for record in records for each in record.values())
    return records


def cached_prompts(photos: Sequence[CaptionedPhoto], tower: ChatTower, cache_root: Path, label: str) -> ImageSet:
    cache = RecordCache(cache_root, tower.cache_key)

    def lacking(among: Sequence[CaptionedPhoto]) -> list[CaptionedPhoto]:
        return [*{photo.digest: photo for photo in among if not cache.has(photo.digest)}.values()]

    if missing := lacking(photos):
        with held_alone(cache.folder):
            missing, at_once = lacking(missing), _PHOTOS_FOR_A_THREAD * torch.get_num_threads()  # After any waiting.
            with progress(label, len(photos), done=len(photos) - len(missing)) as advance:
                for part in (missing[start : start + at_once] for start in range(0, len(missing), at_once)):
                    opened = one_on_each_thread(lambda photo: tower.opened(open_image(photo.example.path)), part)
                    for photo, record in zip(part, records_of(tower, opened), strict=True):
                        cache.put(photo.digest, record)
                    advance(len(part), "")

    def features(rows: NDArray[np.int64]) -> Features:
        return tower.features([cache.get(photos[row].digest) for row in rows])

    return ImageSet([photo.example for photo in photos], features)
