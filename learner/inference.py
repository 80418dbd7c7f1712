"""Captioning photos with a saved model."""

from collections.abc import Iterable
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import overload

import torch
from PIL import Image

from capcritic.common.errors import SettingError
from capcritic.embedder.images import open_image, upright_rgb
from capcritic.learner.evaluation import describe
from capcritic.learner.features import encoder_batch_size, frozen_features, named
from capcritic.learner.saved_model import SavedModel
from capcritic.learner.settings import MAX_BEAM

ImageInput = str | PathLike[str] | Image.Image


class PhotoCaptioner:
    """What `capcritic.load_captioner` returns."""

    def __init__(self, model: SavedModel, device: torch.device) -> None:
        self._model = model.to(device)

    @overload
    def caption(self, images: ImageInput, *, beam: int | None = None) -> str: ...  # type: ignore[overload-overlap]

    @overload
    def caption(self, images: Iterable[ImageInput], *, beam: int | None = None) -> list[str]: ...

    def caption(self, images: ImageInput | Iterable[ImageInput], *, beam: int | None = None) -> str | list[str]:
        """One caption for a path or PIL image, or a list for several. `beam` defaults to that of training."""
        if isinstance(images, str | PathLike | Image.Image):
            return self.caption([images], beam=beam)[0]
        model, decoding = self._model, self._model.card.decoding
        if beam is not None:
            if not isinstance(beam, int) or not 1 <= beam <= MAX_BEAM:
                raise SettingError(f"beam must be a whole number from 1 to {MAX_BEAM}, not {beam!r}.")
            decoding = decoding.model_copy(update={"beam": beam})

        opened = (upright_rgb(image) if isinstance(image, Image.Image) else open_image(Path(image)) for image in images)
        pixels = map(model.card.encoder.preprocessing.pixels, opened)
        captions: list[str] = []
        while batch := list(islice(pixels, encoder_batch_size(model.encoder.device))):
            captions += describe(model.captioner, named(frozen_features(model.encoder, torch.stack(batch))), decoding)
        return captions
