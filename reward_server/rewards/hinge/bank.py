"""Fits the hinge reward to a corpus: the embedding space `S(I, x)`, and the bank of negative samples in that space.

In `S(I, x)`, `I` is an image and `x` a caption. A sample in the bank is "unpaired" with every image but its own.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from capcritic.common.console import progress
from capcritic.common.errors import DataError, format_name_list
from capcritic.common.settings import Settings
from capcritic.common.tokenizer import join_tokens
from capcritic.embedder.serving.models import Model, Models, Vectors
from capcritic.reward_server.sets.caption_set import CaptionSet

_TEXTS_PER_CALL = 256
_MIN_NORM = np.float32(1e-12)
# A feature's standard deviation is raised to this fraction of the mean standard deviation, so that a nearly constant
# feature is not amplified.
_MIN_RELATIVE_STD = 0.1
_MIN_STD = 1e-6


class RankingSettings(Settings):
    """The settings of `hinge` that each reference set can choose.

    A setting that is left out takes the server's value, except that `variant` is `similarity` for a set with image
    vectors.
    """

    variant: Literal["text", "similarity"] = "text"
    """Whether the space is made from captions alone, or from captions and their images' vectors."""
    margin: float = Field(default=1.0, ge=0, le=2)
    """The margin by which a caption should outrank the unpaired samples."""
    unpaired: Literal["nearest", "mean", "hardest"] = "nearest"
    """How the losses of the unpaired samples are combined: weighted by nearness, averaged, or only the largest."""
    bank: int = Field(default=2000, ge=1, le=65_536)
    """The number of distinct captions in the bank."""
    sample: int = Field(default=2000, ge=2, le=1_000_000)
    """The number of captions that the space is fitted to."""
    seed: int = Field(default=0, ge=0)
    """The seed for drawing the sample and the bank."""


@dataclass(frozen=True)
class Projection:
    """The projection `P`, which is a ridge regression from images' vectors to their captions' unit vectors."""

    mean: Vectors
    weights: NDArray[np.float32]

    @classmethod
    def fit(cls, images: Vectors, captions: Vectors) -> Self:
        """Fits the regression from `images` [pairs, features] to `captions` [pairs, layers, size]."""
        mean = images.mean(0)
        std = images.std(0, dtype=np.float64)
        std = np.maximum(std, _MIN_RELATIVE_STD * std.mean() + _MIN_STD)
        standardized = (images - mean) / std
        targets = captions.reshape(len(captions), -1)

        # The ridge penalty is the squared norm of a standardized image, which suits features of any size and scale.
        feature_count = images.shape[1]
        regularized_gram = standardized.T @ standardized + feature_count * np.eye(feature_count)
        weights = np.linalg.solve(regularized_gram, standardized.T.astype(np.float32) @ targets)
        return cls(mean, (weights / std[:, None]).astype(np.float32))

    def __call__(self, images: Vectors) -> NDArray[np.float32]:
        return (images - self.mean) @ self.weights


@dataclass(frozen=True)
class Space:
    """The embedding space `S(I, x)`, in which captions are compared by their cosines."""

    center: Vectors
    """The mean caption vector, which is subtracted. Otherwise all sentences have a cosine near 1 in BERT's layers."""
    projection: Projection | None
    """The projection of images into the space, or None for the text variant."""

    @classmethod
    def fit(cls, captions: Vectors, images: Vectors | None) -> Self:
        """Fits the space to a sample of training captions and, for the similarity variant, to each caption's image."""
        center = captions.mean(0, dtype=np.float64).astype(np.float32)
        if images is None:
            return cls(center, projection=None)
        return cls(center, Projection.fit(images, _normalize(captions - center)))

    def embed_pairs(self, captions: Vectors, images: Vectors | None, image_indices: NDArray[np.int64]) -> Vectors:
        """Returns `S(I, x)` as a unit vector for each caption and layer. Caption `i` has `images[image_indices[i]]`."""
        caption_vectors = _normalize(captions - self.center)
        if self.projection is None:
            return caption_vectors

        assert images is not None
        projected = self.projection(images).reshape(len(images), *self.center.shape)
        image_vectors = _normalize(projected)[image_indices]
        return _normalize(image_vectors * caption_vectors)


@dataclass(frozen=True)
class CorpusDraw:
    """The captions that are drawn at random from a corpus, each as its image's index and its text."""

    sample: list[tuple[int, str]]
    """The captions that the space is fitted to."""
    bank: list[tuple[int, str]]
    """The distinct captions that become the bank."""

    @classmethod
    def from_corpus(cls, corpus: CaptionSet, settings: RankingSettings) -> Self:
        """Draws the sample and the bank, with the seed and the sizes in `settings`."""
        shuffled = _shuffle_references(corpus, settings.seed)

        image_by_text: dict[str, int] = {}
        for image, text in shuffled:
            image_by_text.setdefault(text, image)
            if len(image_by_text) == settings.bank:
                break

        bank = [(image, text) for text, image in image_by_text.items()]
        return cls(sample=shuffled[: settings.sample], bank=bank)

    def require_unpaired(self, data: CaptionSet, corpus: CaptionSet) -> None:
        """Raises `DataError` if an image of `data` has no unpaired sample in the bank that was drawn from `corpus`."""
        bank = [(corpus.ids[image], text) for image, text in self.bank]

        failing_ids = []
        for image_id, references in zip(data.ids, _reference_inputs(data), strict=True):
            has_unpaired = any(bank_id != image_id and text not in references for bank_id, text in bank)
            if not has_unpaired:
                failing_ids.append(image_id)

        if failing_ids:
            raise DataError(
                f"The hinge reward ranks a caption against other images' captions, but all {len(bank):,} in its bank "
                f"are also captions of image(s) {format_name_list(failing_ids)}. Raise hinge.bank, "
                "or add images with other "
                "captions."
            )


@dataclass(frozen=True)
class Bank:
    """A fitted space, and the corpus captions in it that a scored caption is ranked against."""

    space: Space
    vectors: Vectors
    """The bank's captions in the space, as [captions, layers, size]."""
    texts: list[str]
    image_ids: list[str]
    """The image that each caption was drawn from."""

    @classmethod
    def fit(cls, corpus: CaptionSet, settings: RankingSettings, model: Model, models: Models) -> Self:
        """Draws captions from the corpus, embeds them with the sentence encoder `model`, and fits the space."""
        draw = CorpusDraw.from_corpus(corpus, settings)
        draw.require_unpaired(corpus, corpus)
        sample_images = [image for image, _ in draw.sample]
        sample_texts = [text for _, text in draw.sample]
        bank_images = [image for image, _ in draw.bank]
        bank_texts = [text for _, text in draw.bank]

        vectors = _embed_with_progress(sample_texts + bank_texts, model, models)
        sample_vectors, bank_vectors = np.split(vectors, [len(sample_texts)])

        sample_image_vectors = None
        bank_image_vectors = None
        if settings.variant == "similarity" and corpus.image_vectors is not None:
            sample_image_vectors = corpus.image_vectors[sample_images]
            bank_image_vectors = corpus.image_vectors[bank_images]

        space = Space.fit(sample_vectors, sample_image_vectors)
        return cls(
            space=space,
            vectors=space.embed_pairs(bank_vectors, bank_image_vectors, np.arange(len(bank_texts))),
            texts=bank_texts,
            image_ids=[corpus.ids[image] for image in bank_images],
        )

    def unpaired_mask(self, image_id: str | None, references: set[str]) -> NDArray[np.bool_]:
        """Returns a mask of the bank's captions that have neither this image's id nor one of its references' texts."""
        paired = [self._index_by_text[text] for text in references if text in self._index_by_text]
        paired += self._indices_by_image.get(image_id, [])

        is_unpaired = np.ones(len(self.texts), np.bool_)
        is_unpaired[paired] = False
        return is_unpaired

    @cached_property
    def _index_by_text(self) -> dict[str, int]:
        return {text: index for index, text in enumerate(self.texts)}

    @cached_property
    def _indices_by_image(self) -> dict[str | None, list[int]]:
        indices: dict[str | None, list[int]] = {}
        for index, image_id in enumerate(self.image_ids):
            indices.setdefault(image_id, []).append(index)
        return indices


def encoder_input_text(tokenized: str, tokenizer: str) -> str:
    """Returns the text that the encoder reads for a tokenized caption.

    That text is made from the tokens, so that capitals and punctuation matter no more than in the other rewards.
    """
    tokens = [token for token in tokenized.split(" ") if token]
    text = join_tokens(tokens, tokenizer)
    return text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair, which encoders reject.


def _reference_inputs(data: CaptionSet) -> list[list[str]]:
    """Returns each image's references as the encoder reads them, leaving out empty ones."""
    texts = [encoder_input_text(tokenized, data.tokenizer) for tokenized in data.tokenized]
    references = []
    for start, stop in pairwise(data.image_starts.tolist()):
        references.append([text for text in texts[start:stop] if text])
    return references


def _shuffle_references(corpus: CaptionSet, seed: int) -> list[tuple[int, str]]:
    """Returns all of the corpus's references in a random order, each as its image's index and its text."""
    references = []
    for image, (image_id, texts) in enumerate(zip(corpus.ids, _reference_inputs(corpus), strict=True)):
        references += [(image_id, text, image) for text in texts]
    # The references are sorted in tokenized form, so that neither the order of the data's lines nor its capitals affect
    # the draw.
    references.sort()

    shuffled = []
    for index in np.random.default_rng(seed).permutation(len(references)).tolist():
        _, text, image = references[index]
        shuffled.append((image, text))
    return shuffled


def _embed_with_progress(texts: list[str], model: Model, models: Models) -> Vectors:
    outputs = []
    with progress("Fitting the hinge reward", len(texts)) as advance:
        for start in range(0, len(texts), _TEXTS_PER_CALL):
            # The texts are passed as recurring inputs, because they are references.
            output = models.encode(model, (), texts[start : start + _TEXTS_PER_CALL])
            outputs.append(output)
            advance(len(output), "")
    return np.concatenate(outputs)


def _normalize(vectors: Vectors) -> Vectors:
    """Scales each layer's vector to length 1. A zero vector stays zero, so its cosine with anything is 0."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), _MIN_NORM)
