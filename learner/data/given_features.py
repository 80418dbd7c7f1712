"""Training on features that the user computed, in place of photos."""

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
from capcritic.common.errors import DataError, listed
from capcritic.common.matching import Names, match_images
from capcritic.embedder.images.precomputed import Regions, open_features
from capcritic.learner.data.features import ImageSet
from capcritic.learner.data.photos import CaptionedPhoto
from capcritic.learner.policies.captioner import Features, Source

FLAGS: dict[Source, str] = {"image": "--features", "objects": "--objects"}


class GivenFeatures:
    def __init__(self, path: Path, examples: Sequence[Example], source: Source) -> None:
        self._path, self._source, self._readers = path, source, open_features(path, FLAGS[source])
        names = list(self._readers)
        wanted = [Names(str(example.image_id), str(example.path)) for example in examples]
        found = match_images(wanted, [Names(name, name) for name in names]).found
        if shared := [names[at] for at, count in Counter(found).items() if at is not None and count > 1]:
            raise DataError(f"{path}: several images would get the features {listed(shared)}. Give each its own name.")
        self._names = {_key(example): names[at] for example, at in zip(examples, found, strict=True) if at is not None}
        if not self._names:
            raise DataError(
                f"{path} has no features for any image. It has names such as {listed(names[:3])}, and the images have "
                f"ids such as {examples[0].image_id!r} and file names such as {examples[0].path.name!r}."
            )
        self._name_by_size: dict[int, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Another learner opens the files for itself."""
        return vars(self) | {"_readers": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _readers=open_features(state["_path"], FLAGS[state["_source"]]))

    def check(self, example: Example) -> bytes:
        """A digest of the image's features, which is the same for every format and any padding."""
        regions = self.read(example)
        self._name_by_size.setdefault(regions.shape[1], self._names[_key(example)])
        return hashlib.sha256(str(regions.shape).encode() + regions.tobytes()).digest()

    def size(self) -> int:
        """The length of a region's vector, once every image has been checked."""
        if len(self._name_by_size) > 1:
            sizes = ", ".join(f"{name} has {size}" for size, name in sorted(self._name_by_size.items())[:5])
            raise DataError(f"{self._path}: every region needs the same number of values, but {sizes}.")
        return next(iter(self._name_by_size))

    def images(self, photos: Sequence[CaptionedPhoto], device: torch.device) -> ImageSet:
        def features(rows: NDArray[np.int64]) -> Features:
            return batch_of([self.read(photos[row].example) for row in rows], self._source, device)

        return ImageSet([photo.example for photo in photos], features)

    def read(self, example: Example, size: int | None = None) -> Regions:
        if (name := self._names.get(_key(example))) is None:
            raise DataError(f"{self._path}: no features for image {example.image_id}")
        try:
            regions = self._readers[name]()
        except (OSError, KeyError) as error:
            raise DataError(f"{self._path}: cannot read the features of {name}: {error}") from error
        if size and regions.shape[1] != size:
            raise DataError(
                f"{self._path}: {name} has features of size {regions.shape[1]}, but the model takes {size}."
            )
        return regions


def batch_of(images: Sequence[Regions], source: Source, device: torch.device) -> Features:
    """For any captioner: the regions, padded to the most that an image has, and their mean."""
    grid = pad_sequence([torch.from_numpy(regions) for regions in images], batch_first=True).to(device)
    counts = torch.tensor([len(regions) for regions in images], device=device)[:, None]
    mask = torch.arange(grid.shape[1], device=device) < counts
    if source == "objects":
        return {"objects": grid, "objects_mask": mask}
    pooled = torch.from_numpy(np.stack([regions.mean(axis=0) for regions in images])).to(device)
    return {"pooled": pooled, "grid": grid, "grid_mask": mask}


def _key(example: Example) -> tuple[str | int, Path]:
    return example.image_id, example.path
