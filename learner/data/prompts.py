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
from capcritic.learner.data.features import ImageSet, one_on_each_thread, require_finite, suits_one_on_each_thread
from capcritic.learner.data.photos import CaptionedPhoto
from capcritic.learner.policies.captioner import Features
from capcritic.learner.policies.pretrained.chat_vision import ChatTower

_PHOTOS_FOR_A_THREAD = 4


def prompt_features(tower: ChatTower, opened: Sequence[dict[str, Tensor]]) -> Features:
    return tower.features([seen | tower.asked(each) for each, seen in zip(opened, _seen(tower, opened), strict=True)])


def cached_prompts(photos: Sequence[CaptionedPhoto], tower: ChatTower, cache_root: Path, label: str) -> ImageSet:
    """The vision half's work is kept apart from the prompt's tokens, so that trying another prompt costs little."""
    seen, asked = caches = [RecordCache(cache_root, key) for key in tower.cache_keys]

    def lacking(among: Sequence[CaptionedPhoto]) -> list[CaptionedPhoto]:
        return [
            *{photo.digest: photo for photo in among if not all(each.has(photo.digest) for each in caches)}.values()
        ]

    def keep(part: Sequence[CaptionedPhoto]) -> None:
        inputs = one_on_each_thread(lambda photo: tower.opened(open_image(photo.example.path)), part)
        opened = {photo.digest: each for photo, each in zip(part, inputs, strict=True)}
        unseen = [digest for digest in opened if not seen.has(digest)]
        for digest, record in zip(unseen, _seen(tower, [opened[digest] for digest in unseen]), strict=True):
            seen.put(digest, record)
        for digest, each in opened.items():
            asked.put(digest, tower.asked(each))

    if missing := lacking(photos):
        with held_alone(seen.folder):
            missing, at_once = lacking(missing), _PHOTOS_FOR_A_THREAD * torch.get_num_threads()  # After any waiting.
            with progress(label, len(photos), done=len(photos) - len(missing)) as advance:
                for start in range(0, len(missing), at_once):
                    keep(part := missing[start : start + at_once])
                    advance(len(part), "")

    def features(rows: NDArray[np.int64]) -> Features:
        return tower.features([seen.get(photos[row].digest) | asked.get(photos[row].digest) for row in rows])

    return ImageSet([photo.example for photo in photos], features)


def _seen(tower: ChatTower, opened: Sequence[dict[str, Tensor]]) -> list[Record]:
    side_by_side = suits_one_on_each_thread(tower.device, len(opened))
    records = one_on_each_thread(tower.seen, opened) if side_by_side else [*map(tower.seen, opened)]
    require_finite(each for record in records for each in record.values())
    return records
