"""Captions photos with a saved model."""

from collections.abc import Iterable, Iterator
from itertools import islice, zip_longest
from os import PathLike
from pathlib import Path
from threading import RLock
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from capcritic.common.errors import DataError, SettingError
from capcritic.embedder.images.files import open_image, upright_rgb
from capcritic.embedder.images.precomputed import NUMPY_SUFFIXES, Regions, as_regions, read_numpy_file
from capcritic.learner.data.features import encoder_batch_size
from capcritic.learner.data.precomputed_features import collate_regions
from capcritic.learner.policies.captioner import Captioner, Features, Source
from capcritic.learner.policies.large_captioner import for_decoding
from capcritic.learner.saved_model import ModelCard, SavedModel
from capcritic.learner.settings import MAX_BEAM, DecodingSettings
from capcritic.learner.training.evaluation import images_per_batch, predict

ImageInput = str | PathLike[str] | Image.Image | NDArray[Any]
"""One image: a photo's path, a PIL image, or precomputed features as a numpy file or array."""


class PhotoCaptioner:
    """A trained model that is ready to caption photos. `capcritic.load_captioner` returns one."""

    def __init__(self, model: SavedModel, device: torch.device) -> None:
        self._model = model.to(device)
        self._extractors = model.feature_extractors()
        self._lock = RLock()
        """Decoding changes a pretrained model's layers for a while, so two threads must not do it at once."""

    @property
    def module(self) -> Captioner:
        """The trained `nn.Module`, without the image encoder."""
        return self._model.captioner

    @overload
    def caption(  # type: ignore[overload-overlap]
        self, images: ImageInput, *, beam: int | None = None, objects: ImageInput | None = None
    ) -> str: ...

    @overload
    def caption(
        self, images: Iterable[ImageInput], *, beam: int | None = None, objects: Iterable[ImageInput] | None = None
    ) -> list[str]: ...

    def caption(self, images: Any, *, beam: int | None = None, objects: Any = None) -> str | list[str]:
        """Returns one caption for a path or a PIL image, or a list of captions for several.

        `beam` is the width of the beam search, and defaults to the width that the model was validated with.

        A model that was trained on precomputed features takes those instead of photos, as numpy files or arrays. If it
        has two streams and its objects were precomputed, `objects` gives them, in the order of `images`.
        """
        if _is_single_image(images):
            return self.caption([images], beam=beam, objects=None if objects is None else [objects])[0]

        decoding = self._decoding_settings(beam)
        check_objects_argument(self._model.card, objects is not None, "objects=")
        captioner = self._model.captioner
        batch_size = min(encoder_batch_size(captioner.device), images_per_batch(captioner, decoding))

        # The inputs are read lazily, so that only one batch is in memory.
        inputs = (self._preprocess(image, its_objects) for image, its_objects in _pair_with_objects(images, objects))
        captions: list[str] = []
        with self._lock, for_decoding(captioner):
            while batch := list(islice(inputs, batch_size)):
                predictions = predict(captioner, self._extract_features(batch), decoding)
                captions.extend(prediction.text for prediction in predictions)
        return captions

    def _decoding_settings(self, beam: int | None) -> DecodingSettings:
        decoding = self._model.card.decoding
        if beam is None:
            return decoding
        if not isinstance(beam, int) or not 1 <= beam <= MAX_BEAM:
            raise SettingError(f"beam must be a whole number from 1 to {MAX_BEAM}, not {beam!r}.")
        return decoding.model_copy(update={"beam": beam})

    def _preprocess(self, image: ImageInput, objects: ImageInput) -> dict[Source, Any]:
        """Returns one image's input for each stream: its encoder's input, or its precomputed regions."""
        inputs: dict[Source, Any] = {}
        for source, size in self._model.card.precomputed.items():
            inputs[source] = load_precomputed_regions(objects if source == "objects" else image, size)

        if self._extractors:
            if isinstance(image, np.ndarray):
                raise DataError("This model takes paths or PIL images, not arrays.")
            photo = upright_rgb(image) if isinstance(image, Image.Image) else open_image(Path(image))
            for source, extractor in self._extractors.items():
                inputs[source] = extractor.preprocess(photo)
        return inputs

    def _extract_features(self, batch: list[dict[Source, Any]]) -> Features:
        features: Features = {}
        for source in self._model.card.model.sources:
            inputs = [image_inputs[source] for image_inputs in batch]
            if source in self._extractors:
                features |= self._extractors[source].extract(inputs)
            else:
                features |= collate_regions(inputs, source, self._model.captioner.device)
        return features


def check_objects_argument(card: ModelCard, has_objects: bool, option: str) -> None:
    """Raises `SettingError` unless objects are supplied exactly when the model needs them. `option` supplies them.

    A model needs them apart from the images only if it has two streams, and has no detector to find them itself.
    """
    needs_objects = card.object_size is not None and card.model.streams == "both"
    if needs_objects and not has_objects:
        raise SettingError(f"This model was trained on precomputed objects too. Give each image's with {option}.")
    if has_objects and not needs_objects:
        raise SettingError(f"This model takes one input for each image, so {option} does not apply.")


def load_precomputed_regions(image: ImageInput, size: int) -> Regions:
    """Loads precomputed features from an array or a numpy file. Raises `DataError` unless they are [regions, size]."""
    if isinstance(image, np.ndarray):
        label = "An array"
        regions = as_regions(image, label)
    else:
        label = str(image)
        if isinstance(image, Image.Image) or Path(image).suffix.lower() not in NUMPY_SUFFIXES:
            raise DataError(f"{label}: this model was trained on precomputed features, so it takes .npy or .npz files.")
        regions = read_numpy_file(Path(image))

    if regions.shape[1] != size:
        raise DataError(f"{label}: features of size {regions.shape[1]}, but the model takes {size}.")
    return regions


def _is_single_image(images: Any) -> bool:
    if isinstance(images, np.ndarray):
        return images.dtype.kind == "f"  # An array of floats is one image's features. Any other is a list, as of paths.
    return isinstance(images, str | PathLike | Image.Image)


def _pair_with_objects(images: Iterable[ImageInput], objects: Iterable[ImageInput] | None) -> Iterator[tuple[Any, Any]]:
    """Yields each image with its objects. If no objects are given, the image is the input of the object stream too."""
    if objects is None:
        for image in images:
            yield image, image
        return
    for image, its_objects in zip_longest(images, objects):
        if image is None or its_objects is None:
            raise DataError("images and objects must have the same length.")
        yield image, its_objects
