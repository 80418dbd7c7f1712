"""The reward itself: how far a caption is from outranking unpaired samples by the margin. 0 is the best."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capcritic.common.errors import DataError, RequestError
from capcritic.common.sentences import repeats_in, sentences_in
from capcritic.common.tokenizer import spaced_tokens
from capcritic.embedder.serving.models import Model, Models, Vectors
from capcritic.embedder.text.sentences import SentenceModel, SentenceSettings
from capcritic.reward_server.rewards.base import Batch, Reward, Table
from capcritic.reward_server.rewards.hinge.bank import Bank, Draw, RankingSettings, as_embedded
from capcritic.reward_server.rewards.traits import Traits
from capcritic.reward_server.sets.caption_set import CaptionSet

_UPLOADED_BANK, _UPLOADED_SAMPLE = 4096, 50_000
# An unpaired sample counts e times less for each step of this size that it is further from the image.
_NEARNESS = 0.05
# A higher cost leads a captioner to short captions. As a share of a longer text, one repeat would cost next to nothing.
_REPEAT_COST, _MOST_WORDS_IN_A_SHARE = 1, 60


class Hinge(Reward):
    class Settings(RankingSettings, SentenceSettings):
        """docs/recipes.md says what each one does."""

    SetSettings = RankingSettings
    traits = Traits(
        corpus_reason="it ranks a caption against other images' captions",
        shares_state=True,
        # It hardly sees word order, so without a KL penalty it teaches a captioner to loop.
        needs_kl_penalty=True,
    )

    @property
    def needs(self) -> Collection[str]:
        return ["references", "corpus", *["image_vectors"] * (self.settings.variant == "similarity")]

    @property
    def models(self) -> list[SentenceModel]:
        return [SentenceModel(table="hinge", **self.settings.model_dump(include={*SentenceSettings.model_fields}))]

    def fingerprint(self, of_models: Sequence[str]) -> str:
        """The encoder's alone, since a set's name covers the other settings."""
        return of_models[0]

    def settings_for_upload(self, requested: Mapping[str, Any], has_image_vectors: bool) -> Mapping[str, Any]:
        if requested.get("bank", 0) > _UPLOADED_BANK or requested.get("sample", 0) > _UPLOADED_SAMPLE:
            raise DataError(f"hinge.bank is at most {_UPLOADED_BANK:,}, and hinge.sample {_UPLOADED_SAMPLE:,}.")
        variant = "similarity" if has_image_vectors else "text"
        if requested.get("variant", variant) != variant:
            raise DataError("image_vectors go with hinge.variant 'similarity'. Give both or neither.")
        return {**requested, "variant": variant}

    def check(self, data: CaptionSet, corpus: CaptionSet) -> None:
        Draw.of(corpus, self.settings).require_unpaired(data, corpus)

    def prepare(self, data: CaptionSet, models: Models) -> Bank:
        return Bank.fit(data, self.settings, self.models[0], models)

    def recurring(self, data: CaptionSet) -> list[tuple[Model, Iterator[str]]]:
        return [(self.models[0], (text for image in range(len(data.ids)) for text in _references_of(data, image)))]

    def score(self, batch: Batch, state: Bank) -> Table:
        data, bank, count = batch.data, state, len(batch.captions)
        if bank.space.projection and data.image_vectors is None:
            raise RequestError("The similarity variant scores only images whose vectors are in its set.")
        images, firsts, owners = np.unique(batch.numbers, return_index=True, return_inverse=True)
        texts = [as_embedded(tokenized, data.tokenizer) for tokenized in batch.tokenized]
        truths = [_references_of(data, image) for image in images.tolist()]
        sizes = [*map(len, truths)]

        placed = bank.space.place(
            batch.models.encode(self.models[0], texts, [*chain.from_iterable(truths)]),
            None if data.image_vectors is None else data.image_vectors[images],
            np.append(owners, np.arange(len(images)).repeat(sizes)),
        )
        placed[:count][[not text for text in texts]] = 0  # Saying nothing points nowhere.
        to_bank = (placed.swapaxes(0, 1) @ bank.vectors.transpose(1, 2, 0)).swapaxes(0, 1)

        ids = [None if data.is_from_a_request else batch.image_ids[first] for first in firsts]
        unpaired = [bank.unpaired_with(*image) for image in zip(ids, map(set, truths), strict=True)]
        if not all(each.any() for each in unpaired):
            raise RequestError("The hinge reward's bank holds only an image's own captions. Raise hinge.bank.")
        starts, rewards = np.cumsum([count, *sizes]), np.empty(count)
        by_image = np.split(owners.argsort(), np.bincount(owners).cumsum())
        for owner, others in enumerate(unpaired):
            own = slice(starts[owner], starts[owner + 1])
            against = _Unpaired(to_bank[own], others, self.settings)
            for row in by_image[owner]:
                rewards[row] = 0.0 - against.loss(np.einsum("gld,ld->gl", placed[own], placed[row]), to_bank[row])
        if self.settings.unpaired == "nearest":
            rewards -= _REPEAT_COST * np.array([*map(_repeated, texts, (truths[owner] for owner in owners))])
        return rewards


def _references_of(data: CaptionSet, image: int) -> list[str]:
    tokenized = (spaced_tokens(text, data.tokenizer) for text in data.references[image])
    return [text for each in tokenized if (text := as_embedded(each, data.tokenizer))]


def _repeated(caption: str, references: Sequence[str]) -> float:
    """The share of its words that only say something again, which would draw a mean of words towards the image."""
    if not repeats_in(sentences := sentences_in(caption)):
        return 0.0
    words = min(sum(len(each.words) for each in sentences), _MOST_WORDS_IN_A_SHARE)
    return repeats_in(sentences, [*map(sentences_in, references)]) / words


class _Unpaired:
    """One image's unpaired samples, from their cosines with its references: [references, layers, samples]."""

    def __init__(self, truth_to_bank: Vectors, is_unpaired: NDArray[np.bool_], settings: RankingSettings) -> None:
        self._truth_to_bank, self._settings = truth_to_bank, settings
        # Weights, since in a list of the nearest, rounding could exchange two and move the reward.
        nearness = truth_to_bank.mean(0, dtype=np.float64) / _NEARNESS
        weights = is_unpaired * (np.exp(nearness) if settings.unpaired == "nearest" else np.ones_like(nearness))
        self._is_unpaired, self._weights = is_unpaired, weights / weights.sum(-1, keepdims=True)

    def loss(self, paired: Vectors, caption_to_bank: Vectors) -> float:
        """From the caption's cosines with the references [references, layers], and with the samples."""
        shortfall = np.float32(self._settings.margin) - paired[:, :, None]
        terms = [np.maximum(shortfall + cosines, 0) for cosines in (self._truth_to_bank, caption_to_bank)]
        if self._settings.unpaired == "hardest":
            return float(np.mean(sum(each.max(-1, where=self._is_unpaired, initial=0) for each in terms)))
        return float(np.vdot((terms[0] + terms[1]).mean(0), self._weights)) / len(self._weights)
