"""Where a batch's image features come from: the cache, or the encoder itself while it is fine-tuned."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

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
from capcritic.learner.policies.captioner import Captioner, Features, mean_region

_IMAGES_PER_WRITE = 64
Given = TypeVar("Given")
Result = TypeVar("Result")


@dataclass(frozen=True)
class ImageSet:
    """One split as the learner sees it. `features(rows)` are those of `examples[rows]`, on the learner's device."""

    examples: list[Example]
    features: Callable[[NDArray[np.int64]], Features]


@dataclass(frozen=True)
class PhotoReader:
    """The two halves of the way from photos to their features, so that a large photo need not wait for its batch."""

    opened: Callable[[Image.Image], Any]
    features: Callable[[list[Any]], Features]


def reader_of(encoder: ImageEncoder) -> PhotoReader:
    frozen = encoder.frozen()
    return PhotoReader(encoder.pixels, lambda pixels: named(frozen_features(frozen, torch.stack(pixels)), frozen))


def encoder_batch_size(device: torch.device) -> int:
    return 16 if device.type == "cpu" else _IMAGES_PER_WRITE


def named(values: Tensor, encoder: ImageEncoder) -> Features:
    if values.ndim == 2:
        return {"pooled": values.float()}
    name = "objects" if encoder.description.kind == "objects" else "grid"
    return {name: values.float(), f"{name}_mask": values.new_ones(values.shape[:2], dtype=torch.bool)}


def joined(sets: Sequence[ImageSet]) -> ImageSet:
    """The same images, with the features of every set."""

    def features(rows: NDArray[np.int64]) -> Features:
        return {name: tensor for images in sets for name, tensor in images.features(rows).items()}

    return ImageSet(sets[0].examples, features)


@torch.no_grad()
def frozen_features(encoder: ImageEncoder, pixels: Tensor) -> Tensor:
    """In float16, as the cache keeps them, so that a photo gets the same caption in training and after it."""
    if suits_one_on_each_thread(encoder.device, len(pixels)):
        features = torch.cat(one_on_each_thread(torch.no_grad()(encoder), pixels.split(1))).half()
    else:
        with autocast(encoder.device):
            features = encoder(pixels.to(encoder.device)).half()
    require_finite([features])
    return features


def require_finite(features: Iterable[Tensor]) -> None:
    if not all(each.isfinite().all() for each in features):
        raise SettingError("The image encoder gives features that are not finite in float16. Choose another.")


def suits_one_on_each_thread(device: torch.device, photos: int) -> bool:
    return device.type == "cpu" and photos >= torch.get_num_threads()


def one_on_each_thread(work: Callable[[Given], Result], photos: Iterable[Given]) -> list[Result]:
    """A photo's pass fits in its core's own cache, and no thread waits for another after each operation."""
    threads = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            return [*pool.map(work, photos)]
    finally:
        torch.set_num_threads(threads)  # The workers also changed it for every thread that starts later.


def live_images(photos: Sequence[CaptionedPhoto], encoder: ImageEncoder) -> ImageSet:
    def features(rows: NDArray[np.int64]) -> Features:
        return named(encoder(_read_pixels([photos[row] for row in rows], encoder).to(encoder.device)), encoder)

    return ImageSet([photo.example for photo in photos], features)


def cached_images(photos: Sequence[CaptionedPhoto], encoder: ImageEncoder, cache_root: Path, label: str) -> ImageSet:
    """Extract what the cache lacks, then read batches from it through a memory map."""
    device = encoder.device
    cache = FeatureCache(cache_root, f"{encoder.fingerprint()[:32]}-{encoder.arithmetic}", encoder.feature_shape)
    if lacking := cache.lacking(photo.digest for photo in photos):
        with cache.appending():  # Another run may have extracted some while this one waited.
            _extract(photos, cache.lacking(lacking), encoder.frozen(), cache, label)
    table, cache_rows = cache.mapped(), np.array([cache.rows[photo.digest] for photo in photos])

    def features(rows: NDArray[np.int64]) -> Features:
        return named(torch.from_numpy(table[cache_rows[rows]]).to(device), encoder)

    return ImageSet([photo.example for photo in photos], features)


def _extract(
    photos: Sequence[CaptionedPhoto], lacking: set[bytes], encoder: ImageEncoder, cache: FeatureCache, label: str
) -> None:
    if damaged := len(lacking & cache.rows.keys()):
        say(f"The cached features of {damaged:,} photo(s) in {cache.folder} are damaged, and are extracted again.")
    missing = list({photo.digest: photo for photo in photos if photo.digest in lacking}.values())
    with progress(label, len(photos), done=len(photos) - len(missing)) as advance:
        for start in range(0, len(missing), _IMAGES_PER_WRITE):
            chunk = missing[start : start + _IMAGES_PER_WRITE]
            features = frozen_features(encoder, _read_pixels(chunk, encoder))
            cache.put([photo.digest for photo in chunk], features.cpu().numpy())
            advance(len(chunk), "")


def _read_pixels(photos: Sequence[CaptionedPhoto], encoder: ImageEncoder) -> Tensor:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return torch.stack(list(pool.map(lambda photo: encoder.pixels(open_image(photo.example.path)), photos)))


_IMAGES_FOR_STATISTICS = 2048


@torch.no_grad()
def fit_standardization(model: Captioner, images: ImageSet) -> None:
    """Set the captioner's feature mean and deviation from images spread evenly through the set."""
    counts: dict[str, int] = defaultdict(int)
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))
    for features in _batches(model, images, every=math.ceil(len(images.examples) / _IMAGES_FOR_STATISTICS)):
        for name in model.inputs:
            values = features[name].double()
            if values.ndim == 3:
                values = values[features[f"{name}_mask"]]
            counts[name] += len(values)
            sums[name] = sums[name] + torch.stack([values.sum(0), values.square().sum(0)])
    for name, count in counts.items():
        mean, mean_square = sums[name] / count
        deviation = (mean_square - mean.square()).clamp(min=0).sqrt()
        stored_mean, stored_deviation = model.statistics(name)
        stored_mean.copy_(mean)
        # The floor keeps a channel that hardly varied in training from swamping the rest on a new photo.
        stored_deviation.copy_(deviation.clamp(min=0.1 * deviation.mean().item() + 1e-6))


@torch.no_grad()
def image_vectors(model: Captioner, images: ImageSet) -> NDArray[np.float32]:
    """For each image, the mean of each of the captioner's inputs, one after the other."""

    def mean(features: Features, name: str) -> Tensor:
        return features[name] if features[name].ndim == 2 else mean_region(features[name], features[f"{name}_mask"])

    batches = _batches(model, images, every=1)
    return np.concatenate([torch.cat([mean(each, name) for name in model.inputs], 1).cpu().numpy() for each in batches])


def _batches(model: Captioner, images: ImageSet, every: int) -> Iterator[Features]:
    rows = np.arange(0, len(images.examples), every)
    return map(images.features, np.array_split(rows, math.ceil(len(rows) / encoder_batch_size(model.device))))
