"""Captions batches of photos with a model that runs in this process."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import capcritic
from capcritic.common.dataset import Example
from capcritic.common.errors import DataError
from capcritic.learner.data.precomputed_features import PrecomputedFeatures
from capcritic.learner.inference import PreparedImage, check_objects_argument
from capcritic.learner.randomness import derive_seed
from capcritic.services.captioning.results import Candidates
from capcritic.services.options import CaptionOptions


class LocalModel:
    """A run's model or a transformers model."""

    def __init__(self, options: CaptionOptions, all_paths: Sequence[str]) -> None:
        """`all_paths` are all the images of the job, which are matched with any precomputed objects at once."""
        self._options = options
        self._captioner = capcritic.load_captioner(
            options.captioner, device=options.device, model=options.model, prompt=options.prompt
        )
        self._decoding = self._captioner.decoding_settings(options.beam, options.max_length)
        check_objects_argument(self._captioner.card, options.objects is not None, "--objects")

        self._objects = None
        if options.objects:
            self._objects = PrecomputedFeatures(options.objects, [_as_example(path) for path in all_paths], "objects")

    def write_candidates(self, paths: Sequence[str]) -> Candidates:
        candidates = Candidates()
        prepared_by_path: dict[str, PreparedImage] = {}
        for path in paths:
            try:
                prepared_by_path[path] = self._captioner.prepare(path, self._read_objects(path))
            except DataError as error:
                candidates.failures.append(str(error))
        if not prepared_by_path:
            return candidates

        options = self._options
        prepared = list(prepared_by_path.values())
        if options.best_of == 1:
            by_photo = [[prediction] for prediction in self._captioner.predict(prepared, self._decoding)]
        else:
            # With a seed for each photo, its samples do not depend on its batch, or on where the job was resumed.
            seeds = [derive_seed(options.seed, Path(path).name) for path in prepared_by_path]
            by_photo = self._captioner.sample(
                prepared, seeds, options.best_of, self._decoding.max_length, options.temperature
            )
        candidates.by_path = dict(zip(prepared_by_path, by_photo, strict=True))
        return candidates

    def _read_objects(self, path: str) -> Any:
        """Returns an image's precomputed objects. If there are none, the image is the input of that stream too."""
        if self._objects is None:
            return path
        return self._objects.read(_as_example(path), self._captioner.card.object_size)


def _as_example(path: str) -> Example:
    return Example(Path(path).stem, Path(path), captions=(), split=None)
