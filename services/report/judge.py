"""Judges captions by text-to-image retrieval: does a caption rank its own photo first among several hundred?

The model is an image-text encoder that the reference-based rewards never use, so training on those rewards cannot game
the judge.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from capcritic.common.console import progress
from capcritic.common.photos import Photo
from capcritic.common.sentences import split_sentences
from capcritic.embedder.serving.models import ServerPlan, Vectors
from capcritic.embedder.serving.server import ModelServer, with_fingerprints
from capcritic.reward_server.rewards.base import FloatArray
from capcritic.reward_server.rewards.registry import BUILT_IN
from capcritic.reward_server.rewards.settings import with_settings

JUDGE_REWARD = "image_match"
"""The name of the reward whose model is the judge."""
# Recall falls as photos are added, so a large split is cut into groups of at most this size, to keep splits comparable.
MAX_GROUP_SIZE = 500
MAX_PHOTOS_JUDGED = 1000
_BATCH_SIZE = 32


class RetrievalJudge:
    """Measures the recall@1 of captions, with the model of the `image_match` reward."""

    def __init__(self, table: Mapping[str, Any], device: str, cache: Path) -> None:
        """Checks the reward's settings in `table`, so that a wrong model fails before training.

        The model is loaded only when it is first used, and takes no memory until then.
        """
        self.reward = with_settings(BUILT_IN[JUDGE_REWARD], table, JUDGE_REWARD)
        self._model = self.reward.models[0]
        self._plan = with_fingerprints(ServerPlan([self.reward], device, shared=cache.absolute()))

    @cached_property
    def _server(self) -> ModelServer:
        return ModelServer(self._plan)

    def retrieval_hits(self, captions: Sequence[str], photos: Sequence[Photo], label: str = "captions") -> FloatArray:
        """Returns 1 for each caption that fits its own photo better than any other in its group, and 0 for the rest.

        Only the captions in `retrieval_groups` are judged, and the result is in their order. `label` names the captions
        in the progress bar.
        """
        groups = retrieval_groups(len(photos))
        hits = []
        with progress(f"Judging {label} for the report", sum(len(group) for group in groups)) as advance:
            for group in groups:
                caption_batches = []
                photo_batches = []
                for start in range(0, len(group), _BATCH_SIZE):
                    rows = group[start : start + _BATCH_SIZE]
                    batch_captions = [captions[row] for row in rows]
                    batch_photos = [photos[row] for row in rows]
                    caption_vectors, photo_vectors = self._embed(batch_captions, batch_photos)
                    caption_batches.append(caption_vectors)
                    photo_batches.append(photo_vectors)
                    advance(len(rows), "")
                hits.append(_ranks_own_photo_first(np.concatenate(caption_batches), np.concatenate(photo_batches)))
        return np.concatenate(hits).astype(np.float64)

    def _embed(self, captions: Sequence[str], photos: Sequence[Photo]) -> tuple[Vectors, Vectors]:
        """Returns a vector for each caption, and one for each photo.

        As in `image_match`, a caption's vector is the sum of its sentences' vectors, weighted by their word counts, so
        that a long caption is read whole.
        """
        sentences_by_caption = [split_sentences(caption) for caption in captions]
        texts: list[str] = []
        for sentences in sentences_by_caption:
            texts.extend(sentence.text for sentence in sentences)
        # The last column holds a photo's score offset, which is not part of the embedding.
        vectors = self._server.encode(self._model, texts, photos)[:, :-1]

        caption_vectors = []
        start = 0
        for sentences in sentences_by_caption:
            word_counts = np.array([len(sentence.words) for sentence in sentences], np.float32)
            caption_vectors.append(word_counts @ vectors[start : start + len(sentences)])
            start += len(sentences)
        return np.array(caption_vectors), vectors[len(texts) :]


def _ranks_own_photo_first(caption_vectors: Vectors, photo_vectors: Vectors) -> np.ndarray:
    """Returns whether each caption is more similar to the photo in its own row than to any other. A tie is a miss."""
    similarities = caption_vectors @ photo_vectors.T
    own_similarities = similarities.diagonal()[:, None]
    ranks = (similarities >= own_similarities).sum(axis=1)
    return ranks == 1


def retrieval_groups(photo_count: int) -> list[np.ndarray]:
    """Returns the indices of the photos in each retrieval group.

    The groups are drawn at random, since a file often lists similar photos together.
    """
    rows = np.random.default_rng(0).permutation(photo_count)[:MAX_PHOTOS_JUDGED]
    group_count = math.ceil(len(rows) / MAX_GROUP_SIZE)
    return np.array_split(rows, group_count)
