"""Whether a caption finds its own photo among others, by a model that the rewards for references never meet."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from capcritic.common.console import progress
from capcritic.common.photos import Photo
from capcritic.common.sentences import sentences_in
from capcritic.embedder.serving.models import ServerPlan, Vectors
from capcritic.embedder.serving.server import ModelServer, with_fingerprints
from capcritic.reward_server.rewards.base import Table
from capcritic.reward_server.rewards.registry import BUILT_IN
from capcritic.reward_server.rewards.settings import with_settings

JUDGE = "image_match"
"""The reward whose model judges."""
# The figure falls as photos are added, so every large split is judged among as many.
AMONG, MOST_PHOTOS = 500, 1000
_AT_ONCE = 32


class Judge:
    def __init__(self, table: Mapping[str, Any], device: str, cache: Path) -> None:
        """A wrong model fails here, before training, but it takes no memory until it is asked."""
        self.reward = with_settings(BUILT_IN[JUDGE], table, JUDGE)
        self._model = self.reward.models[0]
        self._plan = with_fingerprints(ServerPlan([self.reward], device, shared=cache.absolute()))

    @cached_property
    def _server(self) -> ModelServer:
        return ModelServer(self._plan)

    def finds(self, captions: Sequence[str], photos: Sequence[Photo]) -> Table:
        """For each caption of `judged_groups`: 1 if no other photo of its group fits it as well, and otherwise 0."""
        found = []
        with progress("Judging captions", sum(map(len, groups := judged_groups(len(photos))))) as advance:
            for group in groups:
                parts = []
                for rows in np.split(group, range(_AT_ONCE, len(group), _AT_ONCE)):
                    parts.append(self._vectors([captions[row] for row in rows], [photos[row] for row in rows]))
                    advance(len(rows), "")
                of_captions, of_photos = np.concatenate(parts, axis=1)
                fits = of_captions @ of_photos.T
                found.append((fits >= fits.diagonal()[:, None]).sum(axis=1) == 1)
        return np.concatenate(found).astype(np.float64)

    def _vectors(self, captions: Sequence[str], photos: Sequence[Photo]) -> Vectors:
        """A caption's is the sum of its sentences', as in `image_match`, so that a long one is read whole."""
        split = [*map(sentences_in, captions)]
        rows = self._server.encode(self._model, [each.text for own in split for each in own], photos)[:, :-1]
        *by_caption, of_photos = np.split(rows, np.cumsum([*map(len, split)]))
        words = (np.array([len(each.words) for each in own], np.float32) for own in split)
        return np.stack([[*map(np.matmul, words, by_caption)], of_photos])


def judged_groups(photos: int) -> list[np.ndarray]:
    """Drawn at random, since a file often lists like photos together."""
    rows = np.random.default_rng(0).permutation(photos)[:MOST_PHOTOS]
    return np.array_split(rows, math.ceil(len(rows) / AMONG))
