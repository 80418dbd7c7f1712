"""Captioning photos with a saved model."""

from collections.abc import Iterable, Iterator
from itertools import islice, zip_longest
from os import PathLike
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from capcritic.common.errors import DataError, SettingError
from capcritic.embedder.images.files import open_image, upright_rgb
from capcritic.embedder.images.precomputed import NUMPY_SUFFIXES, Regions, as_regions, read_numpy_file
from capcritic.learner.data.features import encoder_batch_size
from capcritic.learner.data.given_features import batch_of
from capcritic.learner.policies.captioner import Features, Source
from capcritic.learner.saved_model import ModelCard, SavedModel
from capcritic.learner.settings import MAX_BEAM
from capcritic.learner.training.evaluation import describe

ImageInput = str | PathLike[str] | Image.Image | NDArray[Any]


class PhotoCaptioner:
    """What `capcritic.load_captioner` returns."""

    def __init__(self, model: SavedModel, device: torch.device) -> None:
        self._model = model.to(device)
        self._readers = model.readers()

    @overload
    def caption(  # type: ignore[overload-overlap]
        self, images: ImageInput, *, beam: int | None = None, objects: ImageInput | None = None
    ) -> str: ...

    @overload
    def caption(
        self, images: Iterable[ImageInput], *, beam: int | None = None, objects: Iterable[ImageInput] | None = None
    ) -> list[str]: ...

    def caption(self, images: Any, *, beam: int | None = None, objects: Any = None) -> str | list[str]:
        """One caption for a path or PIL image, or a list for several. `beam` defaults to that of training.

        A model that was trained on precomputed features takes those instead: numpy files or arrays. If it has two
        streams and its objects were precomputed, `objects` gives them, in the order of `images`.
        """
        if isinstance(images, str | PathLike | Image.Image) or (
            isinstance(images, np.ndarray) and images.dtype.kind == "f"
        ):
            return self.caption([images], beam=beam, objects=None if objects is None else [objects])[0]
        model, decoding = self._model, self._model.card.decoding
        if beam is not None:
            if not isinstance(beam, int) or not 1 <= beam <= MAX_BEAM:
                raise SettingError(f"beam must be a whole number from 1 to {MAX_BEAM}, not {beam!r}.")
            decoding = decoding.model_copy(update={"beam": beam})
        require_fitting_objects(model.card, objects is not None, "objects=")

        inputs = (self._open(*pair) for pair in _paired(images, objects))
        captions: list[str] = []
        while batch := list(islice(inputs, encoder_batch_size(model.captioner.device))):
            features: Features = {}
            for source in model.card.model.sources:
                tensors = [each[source] for each in batch]
                if reader := self._readers.get(source):
                    features |= reader.features(tensors)
                else:
                    features |= batch_of([regions.numpy() for regions in tensors], source, model.captioner.device)
            captions += describe(model.captioner, features, decoding)
        return captions

    def _open(self, image: ImageInput, objects: ImageInput) -> dict[Source, Any]:
        """For each stream, the photo's pixels or the precomputed regions."""
        opened = {
            source: torch.from_numpy(regions_for(objects if source == "objects" else image, size))
            for source, size in self._model.card.precomputed.items()
        }
        if self._readers:
            if isinstance(image, np.ndarray):
                raise DataError("This model takes paths or PIL images, not arrays.")
            photo = upright_rgb(image) if isinstance(image, Image.Image) else open_image(Path(image))
            for source, reader in self._readers.items():
                opened[source] = reader.opened(photo)
        return opened


def require_fitting_objects(card: ModelCard, given: bool, how: str) -> None:
    """Objects come apart from the images only where a model needs both, and cannot detect them itself."""
    needed = card.object_size is not None and card.model.streams == "both"
    if needed and not given:
        raise SettingError(f"This model was trained on precomputed objects too. Give each image's with {how}.")
    if given and not needed:
        raise SettingError(f"This model takes one input for each image, so {how} does not apply.")


def _paired(images: Iterable[ImageInput], objects: Iterable[ImageInput] | None) -> Iterator[tuple[Any, Any]]:
    if objects is None:
        yield from ((image, image) for image in images)
        return
    for image, its_objects in zip_longest(images, objects):
        if image is None or its_objects is None:
            raise DataError("images and objects must have the same length.")
        yield image, its_objects


def regions_for(image: ImageInput, size: int) -> Regions:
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
