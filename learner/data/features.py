"""The sources of a batch's image features: the feature cache, or the encoder itself while it is fine-tuned."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from capcritic.common.console import progress, say
from capcritic.common.dataset import Example
from capcritic.common.errors import SettingError
from capcritic.embedder.devices import autocast
from capcritic.embedder.images.backbone import ImageEncoder
from capcritic.embedder.images.feature_cache import FeatureCache
from capcritic.embedder.images.files import open_image
from capcritic.learner.data.photos import CaptionedPhoto
from capcritic.learner.data.threads import map_on_threads, should_thread_by_photo
from capcritic.learner.policies.captioner import Features

_IMAGES_PER_CACHE_WRITE = 64
_CPU_BATCH_SIZE = 16
_GPU_BATCH_SIZE = 64


@dataclass(frozen=True)
class ImageSet:
    """The images of one split, as the learner reads them."""

    examples: list[Example]
    features: Callable[[NDArray[np.int64]], Features]
    """A function from some rows of `examples` to their features, on the learner's device."""


@dataclass(frozen=True)
class FeatureExtractor:
    """Computes features from photos without a cache.

    It has two steps, so that a large photo is shrunk at once and does not stay in memory until its batch is full.
    """

    preprocess: Callable[[Image.Image], Any]
    """A function from one photo to the encoder's input."""
    extract: Callable[[list[Any]], Features]
    """A function from several such inputs to a batch of features."""


def build_extractor(encoder: ImageEncoder) -> FeatureExtractor:
    """Returns an extractor that gives the same features as the cache would."""
    frozen_encoder = encoder.frozen()

    def extract(pixels: list[Tensor]) -> Features:
        return as_features(encode_without_gradient(frozen_encoder, torch.stack(pixels)), frozen_encoder)

    return FeatureExtractor(preprocess=encoder.pixels, extract=extract)


def encoder_batch_size(device: torch.device) -> int:
    """Returns the number of photos to encode at once, outside of training steps."""
    return _CPU_BATCH_SIZE if device.type == "cpu" else _GPU_BATCH_SIZE


def merge_image_sets(image_sets: Sequence[ImageSet]) -> ImageSet:
    """Merges sets that have the same images into one set that gives the features of them all."""

    def features(rows: NDArray[np.int64]) -> Features:
        merged: Features = {}
        for images in image_sets:
            merged |= images.features(rows)
        return merged

    return ImageSet(image_sets[0].examples, features)


@torch.no_grad()
def encode_without_gradient(encoder: ImageEncoder, pixels: Tensor) -> Tensor:
    """Encodes a batch of photos without a gradient.

    The result is in float16, as the cache keeps it, so that a photo gets the same caption in training and after it.
    """
    if should_thread_by_photo(encoder.device, len(pixels)):
        encode = torch.no_grad()(encoder)  # Each thread has its own gradient mode.
        features = torch.cat(map_on_threads(encode, pixels.split(1))).half()
    else:
        with autocast(encoder.device):
            features = encoder(pixels.to(encoder.device)).half()
    require_finite([features])
    return features


def require_finite(tensors: Iterable[Tensor]) -> None:
    """Raises `SettingError` if any of an encoder's outputs has overflowed float16, or is NaN."""
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise SettingError("The image encoder gives features that are not finite in float16. Choose another.")


def live_images(photos: Sequence[CaptionedPhoto], encoder: ImageEncoder) -> ImageSet:
    """Returns a set that runs the encoder for every batch, so that the encoder can be fine-tuned."""

    def features(rows: NDArray[np.int64]) -> Features:
        pixels = _read_pixels([photos[row] for row in rows], encoder)
        return as_features(encoder(pixels.to(encoder.device)), encoder)

    return ImageSet([photo.example for photo in photos], features)


def cached_images(photos: Sequence[CaptionedPhoto], encoder: ImageEncoder, cache_root: Path, label: str) -> ImageSet:
    """Extracts the features that the cache lacks, and returns a set that reads batches from it through a memory map.

    `label` is the title of the progress bar.
    """
    device = encoder.device
    cache = FeatureCache(cache_root, f"{encoder.fingerprint()[:32]}-{encoder.feature_precision}", encoder.feature_shape)
    missing_digests = cache.missing_digests(photo.digest for photo in photos)
    if missing_digests:
        with cache.lock_for_appending():
            # Another run may have extracted some of them while this one waited for the lock.
            missing_digests = cache.missing_digests(missing_digests)
            _fill_cache(cache, photos, missing_digests, encoder=encoder.frozen(), label=label)

    table = cache.memory_map()
    cache_rows = np.array([cache.rows[photo.digest] for photo in photos])

    def features(rows: NDArray[np.int64]) -> Features:
        return as_features(torch.from_numpy(table[cache_rows[rows]]).to(device), encoder)

    return ImageSet([photo.example for photo in photos], features)


def _fill_cache(
    cache: FeatureCache, photos: Sequence[CaptionedPhoto], digests: set[bytes], *, encoder: ImageEncoder, label: str
) -> None:
    """Extracts and stores the features of those photos that have one of the `digests`."""
    damaged = len(digests & cache.rows.keys())
    if damaged:
        say(f"The cached features of {damaged:,} photo(s) in {cache.folder} are damaged, and are extracted again.")

    photo_by_digest = {photo.digest: photo for photo in photos if photo.digest in digests}  # Copies are encoded once.
    missing = list(photo_by_digest.values())
    with progress(label, len(photos), done=len(photos) - len(missing)) as advance:
        for start in range(0, len(missing), _IMAGES_PER_CACHE_WRITE):
            batch = missing[start : start + _IMAGES_PER_CACHE_WRITE]
            features = encode_without_gradient(encoder, _read_pixels(batch, encoder))
            cache.put([photo.digest for photo in batch], features.cpu().numpy())
            advance(len(batch), "")


def _read_pixels(photos: Sequence[CaptionedPhoto], encoder: ImageEncoder) -> Tensor:
    def read(photo: CaptionedPhoto) -> Tensor:
        return encoder.pixels(open_image(photo.example.path))

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return torch.stack(list(pool.map(read, photos)))


def as_features(output: Tensor, encoder: ImageEncoder) -> Features:
    """Gives an encoder's output the name and the mask that `Captioner.encode` expects."""
    if output.ndim == 2:
        return {"pooled": output.float()}
    name = "objects" if encoder.description.kind == "objects" else "grid"
    return {name: output.float(), f"{name}_mask": output.new_ones(output.shape[:2], dtype=torch.bool)}
