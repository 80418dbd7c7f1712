"""A chat model's features, which are each photo's image embeddings and prompt tokens, and their cache."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from capcritic.common.console import progress
from capcritic.embedder.images.feature_cache import lock_folder
from capcritic.embedder.images.files import open_image
from capcritic.embedder.images.record_cache import Record, RecordCache
from capcritic.learner.data.features import ImageSet, require_finite
from capcritic.learner.data.photos import CaptionedPhoto
from capcritic.learner.data.threads import map_on_threads, should_thread_by_photo
from capcritic.learner.policies.captioner import Features
from capcritic.learner.policies.pretrained.chat_vision import ChatVisionTower

_PHOTOS_PER_THREAD = 4


def compute_chat_features(tower: ChatVisionTower, photo_inputs: Sequence[dict[str, Tensor]]) -> Features:
    """Returns a batch of features from the results of `tower.preprocess`, without using the cache."""
    image_records = _encode_images(tower, photo_inputs)
    records = [record | tower.prompt_inputs(inputs) for record, inputs in zip(image_records, photo_inputs, strict=True)]
    return tower.collate(records)


def cached_chat_images(
    photos: Sequence[CaptionedPhoto], tower: ChatVisionTower, cache_root: Path, label: str
) -> ImageSet:
    """Computes the features that the cache lacks, and returns a set that reads batches from it.

    `label` is the title of the progress bar.
    """
    cache = _ChatFeatureCache(tower, cache_root)
    cache.fill(photos, label)

    def features(rows: NDArray[np.int64]) -> Features:
        return tower.collate([cache.get(photos[row]) for row in rows])

    return ImageSet([photo.example for photo in photos], features)


class _ChatFeatureCache:
    """One cache for the image embeddings and one for the prompt's tokens, so that trying another prompt is cheap."""

    def __init__(self, tower: ChatVisionTower, root: Path) -> None:
        self._tower = tower
        image_key, prompt_key = tower.cache_keys
        self._images = RecordCache(root, image_key)
        self._prompts = RecordCache(root, prompt_key)

    def get(self, photo: CaptionedPhoto) -> Record:
        return self._images.get(photo.digest) | self._prompts.get(photo.digest)

    def fill(self, photos: Sequence[CaptionedPhoto], label: str) -> None:
        """Computes and stores whatever the caches lack for these photos."""
        missing = self._find_missing(photos)
        if not missing:
            return
        with lock_folder(self._images.folder):
            # Another run may have added some of them while this one waited for the lock.
            missing = self._find_missing(missing)
            batch_size = _PHOTOS_PER_THREAD * torch.get_num_threads()
            with progress(label, len(photos), done=len(photos) - len(missing)) as advance:
                for start in range(0, len(missing), batch_size):
                    batch = missing[start : start + batch_size]
                    self._add(batch)
                    advance(len(batch), "")

    def _find_missing(self, photos: Sequence[CaptionedPhoto]) -> list[CaptionedPhoto]:
        """Returns the photos that either cache lacks, with copies of a photo listed once."""
        missing = {}
        for photo in photos:
            if not (self._images.has(photo.digest) and self._prompts.has(photo.digest)):
                missing[photo.digest] = photo
        return list(missing.values())

    def _add(self, photos: Sequence[CaptionedPhoto]) -> None:
        tower = self._tower
        photo_inputs = map_on_threads(lambda photo: tower.preprocess(open_image(photo.example.path)), photos)
        inputs_by_digest = {photo.digest: inputs for photo, inputs in zip(photos, photo_inputs, strict=True)}

        digests_to_encode = [digest for digest in inputs_by_digest if not self._images.has(digest)]
        image_records = _encode_images(tower, [inputs_by_digest[digest] for digest in digests_to_encode])
        for digest, record in zip(digests_to_encode, image_records, strict=True):
            self._images.put(digest, record)

        for digest, inputs in inputs_by_digest.items():
            self._prompts.put(digest, tower.prompt_inputs(inputs))


def _encode_images(tower: ChatVisionTower, photo_inputs: Sequence[dict[str, Tensor]]) -> list[Record]:
    if should_thread_by_photo(tower.device, len(photo_inputs)):
        records = map_on_threads(tower.encode_image, photo_inputs)
    else:
        records = [tower.encode_image(inputs) for inputs in photo_inputs]
    for record in records:
        require_finite(record.values())
    return records
