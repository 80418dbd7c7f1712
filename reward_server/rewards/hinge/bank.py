"""The unpaired samples that a caption must outrank: how they are drawn from a corpus, and placed in its space."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, Self

import numpy as np
from pydantic import Field

from capcritic.common.console import progress
from capcritic.common.errors import DataError, listed
from capcritic.common.settings import Settings
from capcritic.common.tokenizer import join_tokens
from capcritic.embedder.serving.models import Model, Models, Vectors
from capcritic.reward_server.rewards.hinge.space import Space
from capcritic.reward_server.sets.caption_set import CaptionSet

_TEXTS_PER_CALL = 256


class RankingSettings(Settings):
    """The settings of `hinge` that a set chooses. Left out: the server's, but `similarity` with image vectors."""

    variant: Literal["text", "similarity"] = "text"
    margin: float = Field(default=0.2, ge=0, le=2)
    unpaired: Literal["mean", "hardest"] = "mean"
    bank: int = Field(default=128, ge=1, le=65_536)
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
