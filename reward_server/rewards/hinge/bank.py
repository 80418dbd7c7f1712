"""What the hinge reward fits to a corpus: the space `S(I, x)`, and the bank of unpaired samples in it."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from capcritic.common.console import progress
from capcritic.common.errors import DataError, listed
from capcritic.common.settings import Settings
from capcritic.common.tokenizer import join_tokens
from capcritic.embedder.serving.models import Model, Models, Vectors
from capcritic.reward_server.sets.caption_set import CaptionSet


def unit(vectors: Vectors) -> Vectors:
    """Each layer at length 1. Zeros stay zeros, so their cosine with anything is 0."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), np.float32(1e-12))


@dataclass(frozen=True)
class Projection:
    """`P`: a ridge regression from images to their captions' unit vectors."""

    mean: Vectors
    weights: NDArray[np.float32]

    @classmethod
    def fit(cls, images: Vectors, captions: Vectors) -> Self:
        mean, deviation = images.mean(0), images.std(0, dtype=np.float64)
        deviation = np.maximum(deviation, 0.1 * deviation.mean() + 1e-6)
        inputs, size = (images - mean) / deviation, images.shape[1]
        # A penalty equal to a standardised image's squared length suits features of any size and scale.
        products = inputs.T.astype(np.float32) @ captions.reshape(len(captions), -1)
        weights = np.linalg.solve(inputs.T @ inputs + size * np.eye(size), products)
        return cls(mean, (weights / deviation[:, None]).astype(np.float32))

    def __call__(self, images: Vectors) -> NDArray[np.float32]:
        return (images - self.mean) @ self.weights


@dataclass(frozen=True)
class Space:
    center: Vectors
    """The mean caption. Without it, all sentences have a cosine near 1 in BERT's layers."""
    projection: Projection | None

    @classmethod
    def fit(cls, captions: Vectors, images: Vectors | None) -> Self:
        """From a sample of training captions and, for the similarity variant, each one's image."""
        center = captions.mean(0, dtype=np.float64).astype(np.float32)
        return cls(center, None if images is None else Projection.fit(images, unit(captions - center)))

    def place(self, captions: Vectors, images: Vectors | None, owners: NDArray[np.int64]) -> Vectors:
        """`S(I, x)` at length 1, where caption `i` goes with `images[owners[i]]`."""
        centered = captions - self.center
        if self.projection is None:
            return unit(centered)
        assert images is not None
        return unit(unit(self.projection(images).reshape(len(images), *self.center.shape))[owners] * unit(centered))


_TEXTS_PER_CALL = 256


class RankingSettings(Settings):
    """The settings of `hinge` that a set chooses. Left out: the server's, but `similarity` with image vectors."""

    variant: Literal["text", "similarity"] = "text"
    margin: float = Field(default=1.0, ge=0, le=2)
    unpaired: Literal["nearest", "mean", "hardest"] = "nearest"
    bank: int = Field(default=2000, ge=1, le=65_536)
    sample: int = Field(default=2000, ge=2, le=1_000_000)
    seed: int = Field(default=0, ge=0)


def as_embedded(tokenized: str, tokenizer: str) -> str:
    """The encoder reads a caption's tokens, so that capitals and punctuation count no more than in other rewards."""
    text = join_tokens([token for token in tokenized.split(" ") if token], tokenizer)
    return text.encode(errors="replace").decode()  # JSON can hold half a surrogate pair, which encoders refuse.


def _embedded_references(data: CaptionSet) -> list[list[str]]:
    texts = [as_embedded(tokenized, data.tokenizer) for tokenized in data.tokenized]
    return [[*filter(None, texts[start:stop])] for start, stop in pairwise(data.image_starts.tolist())]


@dataclass(frozen=True)
class Draw:
    """The corpus's captions that the seed picks, each as its image's number and its text."""

    sample: list[tuple[int, str]]
    bank: list[tuple[int, str]]

    @classmethod
    def of(cls, corpus: CaptionSet, settings: RankingSettings) -> Self:
        # Sorted as tokens, so that neither the order of the data's lines nor its capitals change the draw.
        by_image = enumerate(zip(corpus.ids, _embedded_references(corpus), strict=True))
        captions = sorted((image_id, text, number) for number, (image_id, texts) in by_image for text in texts)
        order = np.random.default_rng(settings.seed).permutation(len(captions))
        shuffled = [(captions[row][2], captions[row][1]) for row in order.tolist()]
        bank: dict[str, int] = {}
        for number, text in shuffled:
            bank.setdefault(text, number)
            if len(bank) == settings.bank:
                break
        return cls(shuffled[: settings.sample], [(number, text) for text, number in bank.items()])

    def require_unpaired(self, data: CaptionSet, corpus: CaptionSet) -> None:
        bank = [(corpus.ids[number], text) for number, text in self.bank]
        images = zip(data.ids, _embedded_references(data), strict=True)
        if alone := [own for own, texts in images if all(other == own or text in texts for other, text in bank)]:
            raise DataError(
                f"The hinge reward ranks a caption against other images' captions, but all {len(bank):,} in its bank "
                f"are also captions of image(s) {listed(alone)}. Raise hinge.bank, or add images with other captions."
            )


@dataclass(frozen=True)
class Bank:
    space: Space
    vectors: Vectors
    texts: list[str]
    image_ids: list[str]

    @cached_property
    def _places(self) -> tuple[dict[str, int], dict[str | None, list[int]]]:
        by_image = defaultdict[str | None, list[int]](list)
        for place, image_id in enumerate(self.image_ids):
            by_image[image_id].append(place)
        return {text: place for place, text in enumerate(self.texts)}, dict(by_image)

    def unpaired_with(self, image_id: str | None, references: set[str]) -> NDArray[np.bool_]:
        """A caption is an image's own if it has the image's id, or the text of one of its references."""
        (by_text, by_image), unpaired = self._places, np.ones(len(self.texts), np.bool_)
        unpaired[[*by_image.get(image_id, ()), *(by_text[text] for text in references if text in by_text)]] = False
        return unpaired

    @classmethod
    def fit(cls, corpus: CaptionSet, settings: RankingSettings, model: Model, models: Models) -> Self:
        draw = Draw.of(corpus, settings)
        draw.require_unpaired(corpus, corpus)
        numbers, texts = map(list, zip(*draw.sample, *draw.bank, strict=True))
        parts, count = [], len(draw.sample)
        with progress("Fitting the hinge reward", len(texts)) as advance:
            for start in range(0, len(texts), _TEXTS_PER_CALL):
                parts.append(models.encode(model, (), texts[start : start + _TEXTS_PER_CALL]))
                advance(len(parts[-1]), "")
        vectors, images = np.concatenate(parts), corpus.image_vectors if settings.variant == "similarity" else None
        sample_images, bank_images = (None, None) if images is None else np.split(images[numbers], [count])
        space = Space.fit(vectors[:count], sample_images)
        placed = space.place(vectors[count:], bank_images, np.arange(len(draw.bank)))
        return cls(space, placed, texts[count:], [corpus.ids[number] for number in numbers[count:]])
