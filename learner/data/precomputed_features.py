"""Precomputed features, which a user supplies in place of photos."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence

from capcritic.common.dataset import Example
from capcritic.common.errors import DataError, format_name_list
from capcritic.common.matching import ImageNames, match_images
from capcritic.embedder.images.precomputed import Regions, open_features
from capcritic.learner.data.features import ImageSet
from capcritic.learner.data.photos import CaptionedPhoto
from capcritic.learner.policies.captioner import Features, Source

PRECOMPUTED_FEATURE_FLAGS: dict[Source, str] = {"image": "--features", "objects": "--objects"}
"""The command-line flag that supplies precomputed features for each source."""

_ImageKey = tuple[str | int, Path]


class PrecomputedFeatures:
    """A file or folder of precomputed features, whose entries are matched to images by id or by file name."""

    def __init__(self, path: Path, examples: Sequence[Example], source: Source) -> None:
        self._path = path
        self._source = source
        self._readers = open_features(path, PRECOMPUTED_FEATURE_FLAGS[source])
        self._entry_by_image = self._match_entries(examples)
        # This has one entry's name for each vector size that `check` has met, for the error in `size`.
        self._entry_by_size: dict[int, str] = {}

    def _match_entries(self, examples: Sequence[Example]) -> dict[_ImageKey, str]:
        """Returns the name of each image's entry. Raises `DataError` if images share an entry, or none has one."""
        entries = list(self._readers)
        image_names = [ImageNames(str(example.image_id), str(example.path)) for example in examples]
        entry_indices = match_images(image_names, [ImageNames(entry, entry) for entry in entries]).positions

        match_counts = Counter(index for index in entry_indices if index is not None)
        shared = [entries[index] for index, count in match_counts.items() if count > 1]
        if shared:
            raise DataError(
                f"{self._path}: several images would get the features {format_name_list(shared)}. "
                "Give each its own name."
            )
        if not match_counts:
            raise DataError(
                f"{self._path} has no features for any image. It has names such as {format_name_list(entries[:3])}, "
                "and the "
                f"images have ids such as {examples[0].image_id!r} and file names such as {examples[0].path.name!r}."
            )
        matches = zip(examples, entry_indices, strict=True)
        return {_image_key(example): entries[index] for example, index in matches if index is not None}

    def __getstate__(self) -> dict[str, Any]:
        # Open files cannot be pickled, so another learner opens them for itself.
        return vars(self) | {"_readers": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._readers = open_features(self._path, PRECOMPUTED_FEATURE_FLAGS[self._source])

    def check(self, example: Example) -> bytes:
        """Reads an image's features, and returns a digest of them that is the same for every format and any padding."""
        regions = self.read(example)
        self._entry_by_size.setdefault(regions.shape[1], self._entry_by_image[_image_key(example)])
        return hashlib.sha256(str(regions.shape).encode() + regions.tobytes()).digest()

    def size(self) -> int:
        """Returns the length of a region's vector. Call it after `check` has been called for every image."""
        if len(self._entry_by_size) > 1:
            examples = sorted(self._entry_by_size.items())[:5]
            sizes = ", ".join(f"{entry} has {size}" for size, entry in examples)
            raise DataError(f"{self._path}: every region needs the same number of values, but {sizes}.")
        return next(iter(self._entry_by_size))

    def images(self, photos: Sequence[CaptionedPhoto], device: torch.device) -> ImageSet:
        """Returns a set that reads the features of these photos from the files, one batch at a time."""

        def features(rows: NDArray[np.int64]) -> Features:
            return collate_regions([self.read(photos[row].example) for row in rows], self._source, device)

        return ImageSet([photo.example for photo in photos], features)

    def read(self, example: Example, size: int | None = None) -> Regions:
        """Returns an image's features as [regions, size]. Raises `DataError` if they are missing or of another size."""
        entry = self._entry_by_image.get(_image_key(example))
        if entry is None:
            raise DataError(f"{self._path}: no features for image {example.image_id}")
        try:
            regions = self._readers[entry]()
        except (OSError, KeyError) as error:
            raise DataError(f"{self._path}: cannot read the features of {entry}: {error}") from error
        if size and regions.shape[1] != size:
            raise DataError(
                f"{self._path}: {entry} has features of size {regions.shape[1]}, but the model takes {size}."
            )
        return regions


def collate_regions(images: Sequence[Regions], source: Source, device: torch.device) -> Features:
    """Makes a batch that any captioner can read: the regions, padded to the most that an image has, and their mean."""
    padded = pad_sequence([torch.from_numpy(regions) for regions in images], batch_first=True).to(device)
    region_counts = torch.tensor([len(regions) for regions in images], device=device)
    mask = torch.arange(padded.shape[1], device=device) < region_counts[:, None]
    if source == "objects":
        return {"objects": padded, "objects_mask": mask}

    means = np.stack([regions.mean(axis=0) for regions in images])
    return {"pooled": torch.from_numpy(means).to(device), "grid": padded, "grid_mask": mask}


def _image_key(example: Example) -> _ImageKey:
    return example.image_id, example.path
