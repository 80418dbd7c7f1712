"""Captions photos with a saved model."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, zip_longest
from os import PathLike
from pathlib import Path
from threading import RLock
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from capcritic.common.dataset import Prediction
from capcritic.common.errors import DataError, SettingError
from capcritic.embedder.images.files import open_image, upright_rgb
from capcritic.embedder.images.precomputed import NUMPY_SUFFIXES, Regions, as_regions, read_numpy_file
from capcritic.learner.data.features import encoder_batch_size
from capcritic.learner.data.precomputed_features import collate_regions
from capcritic.learner.policies.captioner import Captioner, Features, Source
from capcritic.learner.policies.captions import join_captions
from capcritic.learner.policies.large_captioner import for_decoding, sample_in_parts
from capcritic.learner.saved_model import ModelCard, SavedModel
from capcritic.learner.settings import MAX_BEAM, MAX_LENGTH, DecodingSettings
from capcritic.learner.training.evaluation import images_per_batch, predict

ImageInput = str | PathLike[str] | Image.Image | NDArray[Any]
"""One image: a photo's path, a PIL image, or precomputed features as a numpy file or array."""
PreparedImage = dict[Source, Any]
"""One image, as the input of each of a model's streams."""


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

    @property
    def card(self) -> ModelCard:
        return self._model.card

    @overload
    def caption(  # type: ignore[overload-overlap]
        self,
        images: ImageInput,
        *,
        beam: int | None = None,
        max_length: int | None = None,
        objects: ImageInput | None = None,
    ) -> str: ...

    @overload
    def caption(
        self,
        images: Iterable[ImageInput],
        *,
        beam: int | None = None,
        max_length: int | None = None,
        objects: Iterable[ImageInput] | None = None,
    ) -> list[str]: ...

    def caption(
        self, images: Any, *, beam: int | None = None, max_length: int | None = None, objects: Any = None
    ) -> str | list[str]:
        """Returns one caption for a path or a PIL image, or a list of captions for several.

        `beam` is the width of the beam search, and `max_length` the most tokens in a caption. Both default to the
        values that the model was validated with.

        A model that was trained on precomputed features takes those instead of photos, as numpy files or arrays. If it
        has two streams and its objects were precomputed, `objects` gives them, in the order of `images`.
        """
        if _is_single_image(images):
            its_objects = None if objects is None else [objects]
            return self.caption([images], beam=beam, max_length=max_length, objects=its_objects)[0]

        decoding = self.decoding_settings(beam, max_length)
        check_objects_argument(self._model.card, objects is not None, "objects=")
        batch_size = encoder_batch_size(self.module.device)

        # The inputs are read lazily, so that only one batch is in memory.
        inputs = (self.prepare(image, its_objects) for image, its_objects in _pair_with_objects(images, objects))
        captions: list[str] = []
        with self._lock, for_decoding(self.module):
            while batch := list(islice(inputs, batch_size)):
                captions.extend(prediction.text for prediction in self.predict(batch, decoding))
        return captions

    def predict(self, images: Sequence[PreparedImage], decoding: DecodingSettings) -> list[Prediction]:
        """Returns the likeliest caption of each image, as far as the search finds it."""
        batch_size = images_per_batch(self.module, decoding)
        predictions = []
        with self._lock, for_decoding(self.module):
            for start in range(0, len(images), batch_size):
                features = self._extract_features(images[start : start + batch_size])
                predictions += predict(self.module, features, decoding)
        return predictions

    def sample(
        self,
        images: Sequence[PreparedImage],
        seeds: Sequence[int],
        count: int,
        max_length: int,
        temperature: float | None,
    ) -> list[list[Prediction]]:
        """Returns `count` samples for each image, drawn with its seed. The default temperature is that of its RL."""
        captioner = self.module
        temperature = temperature or self.card.recipe["rl"].get("temperature", 1.0)
        batch_size = max(captioner.evaluation_beams // count, 1)

        predictions: list[Prediction] = []
        with self._lock, for_decoding(captioner):
            for start in range(0, len(images), batch_size):
                batch = slice(start, start + batch_size)
                generators = [torch.Generator().manual_seed(seed) for seed in seeds[batch]]
                by_image = [torch.rand(max_length, count, 1, generator=generator) for generator in generators]
                uniforms = torch.cat(by_image, dim=1).to(captioner.device)

                features = self._extract_features(images[batch])
                parts = sample_in_parts(captioner, features, uniforms, copies=count, temperature=temperature)
                texts, ended = join_captions(parts).decode(captioner.vocabulary)
                predictions += [Prediction(text, not has_ended) for text, has_ended in zip(texts, ended, strict=True)]
        return [predictions[start : start + count] for start in range(0, len(predictions), count)]

    def decoding_settings(self, beam: int | None, max_length: int | None) -> DecodingSettings:
        """Returns the model's own settings with these changes. Raises `SettingError` for one that is out of range."""
        limits = {"beam": MAX_BEAM, "max_length": int(min(MAX_LENGTH, self.module.max_caption_tokens))}
        changes = {name: value for name, value in [("beam", beam), ("max_length", max_length)] if value is not None}
        for name, value in changes.items():
            if not isinstance(value, int) or not 1 <= value <= limits[name]:
                raise SettingError(f"{name} must be a whole number from 1 to {limits[name]}, not {value!r}.")
        return self.card.decoding.model_copy(update=changes)

    def prepare(self, image: ImageInput, objects: ImageInput) -> PreparedImage:
        """Returns one image's input for each stream: its encoder's input, or its precomputed regions."""
        inputs: PreparedImage = {}
        for source, size in self._model.card.precomputed.items():
            inputs[source] = load_precomputed_regions(objects if source == "objects" else image, size)

        if self._extractors:
            if isinstance(image, np.ndarray):
                raise DataError("This model takes paths or PIL images, not arrays.")
            photo = upright_rgb(image) if isinstance(image, Image.Image) else open_image(Path(image))
            for source, extractor in self._extractors.items():
                inputs[source] = extractor.preprocess(photo)
        return inputs

    def _extract_features(self, batch: Sequence[PreparedImage]) -> Features:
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
