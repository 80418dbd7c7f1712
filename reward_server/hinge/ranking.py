"""What the hinge reward needs beyond a set's n-grams: the references' text, a space, and a bank of unpaired samples."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from capcritic.common.console import progress
from capcritic.common.errors import DataError, listed
from capcritic.common.tokenizer import join_tokens, tokenize
from capcritic.embedder.sentences import Embedder, Vectors
from capcritic.reward_server.hinge.settings import RankingSettings
from capcritic.reward_server.hinge.space import ImageVectors, Space

References = Mapping[str, Sequence[str]]
_TEXTS_PER_CALL = 256


def as_embedded(caption: str, tokenizer: str) -> str:
    """The encoder reads a caption's tokens, so that capitals and punctuation count no more than in other rewards."""
    text = join_tokens(tokenize(caption, tokenizer), tokenizer)
    return text.encode(errors="replace").decode()  # JSON can hold half a surrogate pair, which encoders refuse.


@dataclass(frozen=True)
class Draw:
    """The training captions that the seed picks, each as its image's place in the references and its text."""

    sample: list[tuple[int, str]]
    bank: list[tuple[int, str]]

    @classmethod
    def of(cls, training: References, tokenizer: str, settings: RankingSettings) -> Self:
        # Sorted as tokens, so that neither the order of the data's lines nor its capitals change the draw.
        captions = sorted(
            (image_id, text, place)
            for place, (image_id, written) in enumerate(training.items())
            for caption in written
            if (text := as_embedded(caption, tokenizer))
        )
        order = np.random.default_rng(settings.seed).permutation(len(captions))
        shuffled = [(captions[row][2], captions[row][1]) for row in order.tolist()]
        bank: dict[str, int] = {}
        for place, text in shuffled:
            bank.setdefault(text, place)
            if len(bank) == settings.bank:
                break
        return cls(shuffled[: settings.sample], [(place, text) for text, place in bank.items()])

    def require_unpaired(self, training: References, references: References, tokenizer: str) -> None:
        image_ids = list(training)
        bank = [(image_ids[place], text) for place, text in self.bank]

        def has_unpaired(image_id: str) -> bool:
            own = {as_embedded(text, tokenizer) for text in references[image_id]}
            return any(other != image_id and text not in own for other, text in bank)

        if alone := [image_id for image_id in references if not has_unpaired(image_id)]:
            raise DataError(
                f"The hinge reward ranks a caption against other images' captions, but all {len(bank):,} in its bank "
                f"are also captions of image(s) {listed(alone)}. Raise hinge.bank, or add images with other captions."
            )


@dataclass(frozen=True)
class Ranker:
    """Fitted on the training split. Every split is ranked with the same one."""

    name: str
    settings: RankingSettings
    space: Space
    bank: Vectors
    bank_texts: list[str]
    bank_images: list[str]

    @property
    def nbytes(self) -> int:
        return self.bank.nbytes + (self.space.projection.weights.nbytes if self.space.projection else 0)

    @classmethod
    def fit(
        cls,
        training: References,
        images: ImageVectors | None,
        tokenizer: str,
        settings: RankingSettings,
        embedder: Embedder,
    ) -> Self:
        """`images`, in the order of `training`, are for the similarity variant."""
        draw, image_ids = Draw.of(training, tokenizer, settings), list(training)
        places, texts = map(list, zip(*draw.sample, *draw.bank, strict=True))
        vectors, count = _embed(embedder, texts), len(draw.sample)
        sample_images, bank_images = (None, None) if images is None else np.split(images[places], [count])
        space = Space.fit(vectors[:count], sample_images)
        bank = space.place(vectors[count:], bank_images, np.arange(len(draw.bank)))

        digest = hashlib.sha256(repr((settings.model_dump_json(), texts)).encode())
        digest.update(b"" if images is None else images[places].tobytes())
        return cls(digest.hexdigest(), settings, space, bank, texts[count:], [image_ids[at] for at in places[count:]])


@dataclass(frozen=True)
class Ranking:
    """A ranker with one set's references, in flat arrays and in the order of the set's image numbers."""

    name: str
    ranker: Ranker
    text: NDArray[np.uint8]
    """Every reference as it is embedded, each on a line of its own."""
    image_starts: NDArray[np.int64]
    images: ImageVectors | None
    bank_images: NDArray[np.int64]
    """The number of each unpaired sample's image in this set, or -1."""

    @classmethod
    def build(cls, ranker: Ranker, references: References, images: ImageVectors | None, tokenizer: str) -> Self:
        """`images` are in the order of `references`."""
        places = {image_id: place for place, image_id in enumerate(references)}
        numbers = {image_id: number for number, image_id in enumerate(sorted(references))}
        lines = (
            "".join(f"{text}\n" for caption in references[image_id] if (text := as_embedded(caption, tokenizer)))
            for image_id in numbers
        )
        blocks = [block.encode() for block in lines]
        if wordless := [image_id for image_id, block in zip(numbers, blocks, strict=True) if not block]:
            raise DataError(f"Image(s) {listed(wordless)} have no reference with a word in it.")
        if images is not None:
            images = images[[places[image_id] for image_id in numbers]]
        return cls(
            name=ranker.name + ("" if images is None else hashlib.sha256(images.data).hexdigest()),
            ranker=ranker,
            text=np.frombuffer(b"".join(blocks), np.uint8),
            image_starts=np.cumsum([0, *map(len, blocks)]),
            images=images,
            bank_images=np.array([numbers.get(image_id, -1) for image_id in ranker.bank_images], np.int64),
        )

    def references_of(self, image: int) -> list[str]:
        return self.text[self.image_starts[image] : self.image_starts[image + 1] - 1].tobytes().decode().split("\n")


def _embed(embedder: Embedder, references: list[str]) -> Vectors:
    parts = []
    with progress("Fitting the hinge reward", len(references)) as advance:
        for start in range(0, len(references), _TEXTS_PER_CALL):
            parts.append(embedder.embed((), references[start : start + _TEXTS_PER_CALL]))
            advance(len(parts[-1]), "")
    return np.concatenate(parts)
