"""Captioning photos with a saved model."""

from collections.abc import Iterable
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from capcritic.common.errors import DataError, SettingError
from capcritic.embedder.images import open_image, upright_rgb
from capcritic.embedder.precomputed.numpy_files import NUMPY_SUFFIXES, read_numpy_file
from capcritic.embedder.precomputed.regions import Regions, as_regions
from capcritic.learner.evaluation import describe
from capcritic.learner.features import encoder_batch_size, frozen_features, named
from capcritic.learner.given_features import batch_of
from capcritic.learner.saved_model import SavedModel
from capcritic.learner.settings import MAX_BEAM

ImageInput = str | PathLike[str] | Image.Image | NDArray[Any]


class PhotoCaptioner:
    """What `capcritic.load_captioner` returns."""

    def __init__(self, model: SavedModel, device: torch.device) -> None:
        self._model = model.to(device)

    @overload
    def caption(self, images: ImageInput, *, beam: int | None = None) -> str: ...  # type: ignore[overload-overlap]

    @overload
    def caption(self, images: Iterable[ImageInput], *, beam: int | None = None) -> list[str]: ...

    def caption(self, images: ImageInput | Iterable[ImageInput], *, beam: int | None = None) -> str | list[str]:
        """One caption for a path or PIL image, or a list for several. `beam` defaults to that of training.

        A model that was trained on precomputed features takes those instead: numpy files or arrays.
        """
        if isinstance(images, str | PathLike | Image.Image) or (
            isinstance(images, np.ndarray) and images.dtype.kind == "f"
        ):
            return self.caption([images], beam=beam)[0]
        model, decoding = self._model, self._model.card.decoding
        if beam is not None:
            if not isinstance(beam, int) or not 1 <= beam <= MAX_BEAM:
                raise SettingError(f"beam must be a whole number from 1 to {MAX_BEAM}, not {beam!r}.")
            decoding = decoding.model_copy(update={"beam": beam})

        inputs = map(self._open, images)
        captions: list[str] = []
        while batch := list(islice(inputs, encoder_batch_size(model.captioner.device))):
            if model.encoder:
                features = named(frozen_features(model.encoder, torch.stack(batch)))
            else:
                features = batch_of([regions.numpy() for regions in batch], model.captioner.device)
            captions += describe(model.captioner, features, decoding)
        return captions

    def _open(self, image: ImageInput) -> Tensor:
        """A photo's pixels, or for a model without an encoder, the image's regions."""
        card = self._model.card
        if card.encoder:
            if isinstance(image, np.ndarray):
                raise DataError("This model takes paths or PIL images, not arrays.")
            photo = upright_rgb(image) if isinstance(image, Image.Image) else open_image(Path(image))
            return card.encoder.preprocessing.pixels(photo)
        return torch.from_numpy(regions_for(image, card.feature_size))


def regions_for(image: ImageInput, size: int | None) -> Regions:
    place = "An array" if isinstance(image, np.ndarray) else str(image)
    if isinstance(image, np.ndarray):
        regions = as_regions(image, place)
    elif isinstance(image, Image.Image) or Path(image).suffix.lower() not in NUMPY_SUFFIXES:
        raise DataError(f"{place}: this model was trained on precomputed features, so it takes .npy or .npz files.")
    else:
        regions = read_numpy_file(Path(image))
    if regions.shape[1] != size:
        raise DataError(f"{place}: features of size {regions.shape[1]}, but the model takes {size}.")
    return regions
