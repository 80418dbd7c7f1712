"""The `hinge` reward of SC-RANK, which is minus a margin ranking loss on sentence embeddings."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capcritic.common.errors import DataError, RequestError
from capcritic.common.sentences import count_repetitions, split_sentences
from capcritic.common.tokenizer import spaced_tokens
from capcritic.embedder.serving.models import Model, Models, Vectors
from capcritic.embedder.text.sentences import SentenceModel, SentenceSettings
from capcritic.reward_server.rewards.base import FloatArray, Reward
from capcritic.reward_server.rewards.batch import Batch
from capcritic.reward_server.rewards.hinge.bank import Bank, CorpusDraw, RankingSettings, encoder_input_text
from capcritic.reward_server.rewards.traits import Traits
from capcritic.reward_server.sets.caption_set import CaptionSet

# The limits on `hinge.bank` and `hinge.sample` for a set that a client uploads.
_MAX_UPLOADED_BANK = 4096
_MAX_UPLOADED_SAMPLE = 50_000
# The temperature of the softmax that weights the unpaired samples by their mean cosine with an image's references.
_NEAREST_TEMPERATURE = 0.05
# A higher cost leads a captioner to short captions.
_REPEAT_COST = 1
# A longer caption counts as this long, or one repeat in it would cost next to nothing.
_MAX_WORDS_FOR_REPEAT_FRACTION = 60


class Hinge(Reward):
    """`hinge` measures whether a caption is closer to its references than other images' captions are.

    Those other captions are the "unpaired samples". The best value is 0, for a caption that outranks them all by the
    margin, and the value is more negative the further it falls short. docs/sc-rank.md gives the formula.
    """

    class Settings(RankingSettings, SentenceSettings):
        """The settings of the ranking, and of the sentence encoder."""

    SetSettings = RankingSettings
    traits = Traits(
        corpus_reason="it ranks a caption against other images' captions",
        shares_state=True,
        # This reward hardly sees word order, so without a KL penalty it teaches a captioner to loop.
        needs_kl_penalty=True,
    )

    @property
    def needs(self) -> Collection[str]:
        if self.settings.variant == "similarity":
            return ["references", "corpus", "image_vectors"]
        return ["references", "corpus"]

    @property
    def models(self) -> list[SentenceModel]:
        encoder_settings = self.settings.model_dump(include=set(SentenceSettings.model_fields))
        return [SentenceModel(table="hinge", **encoder_settings)]

    def fingerprint(self, of_models: Sequence[str]) -> str:
        """Returns the encoder's fingerprint alone, since a reference set's name already covers the other settings."""
        return of_models[0]

    def settings_for_upload(self, requested: Mapping[str, Any], has_image_vectors: bool) -> Mapping[str, Any]:
        if requested.get("bank", 0) > _MAX_UPLOADED_BANK or requested.get("sample", 0) > _MAX_UPLOADED_SAMPLE:
            raise DataError(f"hinge.bank is at most {_MAX_UPLOADED_BANK:,}, and hinge.sample {_MAX_UPLOADED_SAMPLE:,}.")

        variant = "similarity" if has_image_vectors else "text"
        if requested.get("variant", variant) != variant:
            raise DataError("image_vectors go with hinge.variant 'similarity'. Give both or neither.")
        return {**requested, "variant": variant}

    def check(self, data: CaptionSet, corpus: CaptionSet) -> None:
        CorpusDraw.from_corpus(corpus, self.settings).require_unpaired(data, corpus)

    def prepare(self, data: CaptionSet, models: Models) -> Bank:
        return Bank.fit(data, self.settings, self.models[0], models)

    def recurring(self, data: CaptionSet) -> list[tuple[Model, Iterator[str]]]:
        references_by_image = (_reference_inputs(data, image) for image in range(len(data.ids)))
        return [(self.models[0], chain.from_iterable(references_by_image))]

    def score(self, batch: Batch, state: Bank) -> FloatArray:
        bank = state
        data = batch.data
        if bank.space.projection and data.image_vectors is None:
            raise RequestError("The similarity variant scores only images whose vectors are in its set.")

        # A group is the captions of one image. Caption `row` is in group `groups[row]`, whose image is in `images`.
        images, first_rows, groups = np.unique(batch.numbers, return_index=True, return_inverse=True)
        captions = [encoder_input_text(tokenized, data.tokenizer) for tokenized in batch.tokenized]
        references_by_group = [_reference_inputs(data, image) for image in images.tolist()]
        image_vectors = None if data.image_vectors is None else data.image_vectors[images]
        vectors = self._embed(batch.models, bank, captions, groups, references_by_group, image_vectors)

        unpaired_masks = []
        for first_row, references in zip(first_rows, references_by_group, strict=True):
            # The ids of a request's own references are only labels, and say nothing about the bank's images.
            image_id = None if data.is_from_a_request else batch.image_ids[first_row]
            unpaired_masks.append(bank.unpaired_mask(image_id, set(references)))
        if not all(mask.any() for mask in unpaired_masks):
            raise RequestError("The hinge reward's bank holds only an image's own captions. Raise hinge.bank.")

        reference_counts = [len(references) for references in references_by_group]
        losses = self._ranking_losses(bank, vectors, groups, reference_counts, unpaired_masks)
        rewards = 0.0 - losses  # Negating would give -0.0 for a loss of 0.

        if self.settings.unpaired == "nearest":
            repeated_fractions = [
                _repeated_fraction(caption, references_by_group[group])
                for caption, group in zip(captions, groups, strict=True)
            ]
            rewards -= _REPEAT_COST * np.array(repeated_fractions)
        return rewards

    def _embed(
        self,
        models: Models,
        bank: Bank,
        captions: list[str],
        groups: NDArray[np.int64],
        references_by_group: list[list[str]],
        image_vectors: Vectors | None,
    ) -> Vectors:
        """Returns the captions and then all the references in the bank's space, as [texts, layers, size]."""
        references = list(chain.from_iterable(references_by_group))
        reference_counts = [len(group_references) for group_references in references_by_group]
        reference_groups = np.arange(len(references_by_group)).repeat(reference_counts)

        sentence_vectors = models.encode(self.models[0], captions, references)
        vectors = bank.space.embed_pairs(sentence_vectors, image_vectors, np.append(groups, reference_groups))

        # An empty caption gets the zero vector, so that its cosine with anything is 0.
        empty_rows = [row for row, caption in enumerate(captions) if not caption]
        vectors[empty_rows] = 0
        return vectors

    def _ranking_losses(
        self,
        bank: Bank,
        vectors: Vectors,
        groups: NDArray[np.int64],
        reference_counts: list[int],
        unpaired_masks: list[NDArray[np.bool_]],
    ) -> FloatArray:
        """Returns each caption's loss, from the `vectors` that `_embed` returns. The lists have an entry per group."""
        # One matrix product for each layer gives every text's cosines with the bank, as [texts, layers, samples].
        bank_cosines = (vectors.swapaxes(0, 1) @ bank.vectors.transpose(1, 2, 0)).swapaxes(0, 1)

        caption_count = len(groups)
        reference_starts = np.cumsum([caption_count, *reference_counts])
        rows_by_group = np.split(groups.argsort(), np.bincount(groups).cumsum())

        losses = np.empty(caption_count)
        for group, is_unpaired in enumerate(unpaired_masks):
            reference_rows = slice(reference_starts[group], reference_starts[group + 1])
            ranking_loss = _RankingLoss(bank_cosines[reference_rows], is_unpaired, self.settings)
            for row in rows_by_group[group]:
                paired_cosines = np.einsum("rld,ld->rl", vectors[reference_rows], vectors[row])
                losses[row] = ranking_loss(paired_cosines, bank_cosines[row])
        return losses


class _RankingLoss:
    """The margin ranking loss for the captions of one image."""

    def __init__(self, reference_to_bank: Vectors, is_unpaired: NDArray[np.bool_], settings: RankingSettings) -> None:
        """Prepares the loss for one image.

        It takes the cosines of the image's references with the bank, as [references, layers, samples].
        """
        self._reference_to_bank = reference_to_bank
        self._is_unpaired = is_unpaired
        self._settings = settings

        # The nearest samples get soft weights. In a top-k list, rounding could swap two samples and move the reward.
        logits = reference_to_bank.mean(0, dtype=np.float64) / _NEAREST_TEMPERATURE
        weights = np.exp(logits) if settings.unpaired == "nearest" else np.ones_like(logits)
        weights = is_unpaired * weights
        self._weights = weights / weights.sum(-1, keepdims=True)

    def __call__(self, paired_cosines: Vectors, caption_to_bank: Vectors) -> float:
        """Returns a caption's loss.

        It takes the caption's cosines with the references, as [references, layers], and with the bank, as
        [layers, samples].
        """
        shortfall = np.float32(self._settings.margin) - paired_cosines[:, :, None]
        reference_hinges = np.maximum(shortfall + self._reference_to_bank, 0)
        caption_hinges = np.maximum(shortfall + caption_to_bank, 0)

        if self._settings.unpaired == "hardest":
            hardest_for_reference = reference_hinges.max(-1, where=self._is_unpaired, initial=0)
            hardest_for_caption = caption_hinges.max(-1, where=self._is_unpaired, initial=0)
            return float(np.mean(hardest_for_reference + hardest_for_caption))

        mean_hinges = (reference_hinges + caption_hinges).mean(0)
        layer_count = len(self._weights)
        return float(np.vdot(mean_hinges, self._weights)) / layer_count


def _reference_inputs(data: CaptionSet, image: int) -> list[str]:
    """Returns one image's references as the encoder reads them, leaving out empty ones."""
    texts = []
    for reference in data.references[image]:
        text = encoder_input_text(spaced_tokens(reference, data.tokenizer), data.tokenizer)
        if text:
            texts.append(text)
    return texts


def _repeated_fraction(caption: str, references: Sequence[str]) -> float:
    """Returns the fraction of a caption's words that only say something again.

    Such words are penalised because repeating a word would pull a mean-pooled embedding towards the image.
    """
    sentences = split_sentences(caption)
    if not count_repetitions(sentences):
        return 0.0

    word_count = sum(len(sentence.words) for sentence in sentences)
    reference_sentences = [split_sentences(reference) for reference in references]
    return count_repetitions(sentences, reference_sentences) / min(word_count, _MAX_WORDS_FOR_REPEAT_FRACTION)
