"""Runs the critic's models on a batch of captions, and sums what they find into amounts that `formula.py` weighs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from capcritic.common.deadline import check_deadline
from capcritic.common.errors import RequestError
from capcritic.common.sentences import Sentence, sentences_to_judge, split_sentences
from capcritic.embedder.judges import InferenceModel, WordModel
from capcritic.embedder.serving.models import Models
from capcritic.reward_server.rewards.base import Batch
from capcritic.reward_server.rewards.critic.matching import (
    Embeddings,
    Floats,
    Match,
    Passage,
    References,
    match_caption,
)
from capcritic.reward_server.rewards.critic.premises import PremiseSelector

NLI_LABELS = 3
# The classifier is overconfident, and probabilities of 0 or 1 would leave no way to rank two wrong captions.
_NLI_TEMPERATURE = 2
# A similarity of this much counts as full support. Even the same word is seldom more similar to itself in another
# sentence, and penalizing that would reward saying little.
_FULL_SUPPORT_SIMILARITY = 0.8

_SplitText = Sequence[Sentence]
"""A caption or a reference, split into sentences."""


@dataclass(frozen=True)
class Evidence:
    """Everything that the models find about one caption."""

    caption: Passage
    references: References
    match: Match
    nli_probabilities: Floats | None
    """The probabilities of entailment, neutral and contradiction for each sentence, or None without a classifier."""
    is_cut_off: bool


class Amounts(NamedTuple):
    """The quantities from which a score is computed. A field is one caption's number, or an array for many captions.

    Covered amounts are fractions of the references. Amounts of the caption's own text are relative to the size of an
    average reference.
    """

    words_covered: Floats
    phrases_covered: Floats
    """The covered fraction of the references' bigrams."""
    meaning_covered: Floats
    """The covered fraction of the references' sentences."""
    words_unsupported: Floats
    phrases_unsupported: Floats
    sentences_unsupported: Floats
    repeated: Floats
    """The amount of text that only repeats what the caption has already said."""
    order: Floats
    """How well the caption's word order agrees with the references' word order. It is copied from `Match.order`."""
    direction: Floats
    """How much better the caption's bigrams match forwards than backwards. It is copied from `Match.direction`."""
    entailed: Floats
    """The amount of text that the references entail."""
    left_open: Floats
    """The amount of text that the references neither entail nor contradict."""
    contradicted: Floats
    """The amount of text that the references contradict."""


def gather_evidence(
    batch: Batch, rows: range, encoder: WordModel, classifier: InferenceModel | None
) -> list[Evidence | None]:
    """Returns the evidence for the captions in `rows` of the batch. A caption that has no words gets None."""
    images = batch.numbers[rows].tolist()
    split_caption = cache(sentences_to_judge)  # An image's sampled captions are often identical.
    captions = [split_caption(batch.captions[row]) for row in rows]
    split_reference = cache(split_sentences)  # Images can share references.
    references = {image: _split_references(batch, image, split_reference) for image in dict.fromkeys(images)}

    embeddings = _embed_sentences(captions, chain.from_iterable(references.values()), encoder, batch.models)
    nli_probabilities: Sequence[Floats | None] = [None] * len(rows)
    if classifier is not None:
        nli_probabilities = _classify_sentences(captions, images, references, classifier, batch.models)

    embedded_references = {}
    for image, split_texts in references.items():
        embedded_references[image] = References([Passage.build(sentences, embeddings) for sentences in split_texts])

    evidence: list[Evidence | None] = []
    for row, image, sentences, probabilities in zip(rows, images, captions, nli_probabilities, strict=True):
        check_deadline()
        if not sentences:
            evidence.append(None)
            continue

        caption = Passage.build(sentences, embeddings)
        is_cut_off = batch.end_token and not batch.ended[row]
        match = match_caption(caption, embedded_references[image], is_cut_off)
        evidence.append(Evidence(caption, embedded_references[image], match, probabilities, is_cut_off))
    return evidence


def _split_references(batch: Batch, image: int, split: Callable[[str], _SplitText]) -> list[_SplitText]:
    """Splits an image's references into sentences, leaving out any that has no words."""
    # This reads `references` and not `as_written`, because a service has only `references`, and must give the same
    # numbers.
    split_texts = [split(text) for text in batch.data.references[image]]
    non_empty = [sentences for sentences in split_texts if sentences]
    if not non_empty:
        raise RequestError(f"No reference of the image {batch.data.ids[image]!r:.80} has a word in it.")
    return non_empty


def _embed_sentences(
    captions: Iterable[_SplitText], references: Iterable[_SplitText], encoder: WordModel, models: Models
) -> Embeddings:
    """Runs the word model on every distinct sentence. The references' sentences are cached as recurring inputs."""
    caption_inputs = _distinct_pieces(captions)
    reference_inputs = _distinct_pieces(references)
    outputs = models.encode(encoder, caption_inputs, reference_inputs)
    return dict(zip(caption_inputs + reference_inputs, outputs, strict=True))


def _distinct_pieces(split_texts: Iterable[_SplitText]) -> list[tuple[str, ...]]:
    return list(dict.fromkeys(sentence.pieces for sentence in chain.from_iterable(split_texts)))


def _classify_sentences(
    captions: Sequence[_SplitText],
    images: Sequence[int],
    references: Mapping[int, Sequence[_SplitText]],
    classifier: InferenceModel,
    models: Models,
) -> list[Floats]:
    """Returns [sentences, 3] for each caption: the NLI probabilities of its sentences, given its image's references."""
    selectors = {image: PremiseSelector(chain.from_iterable(split_texts)) for image, split_texts in references.items()}
    pairs = []
    for image, sentences in zip(images, captions, strict=True):
        pairs += [selectors[image].build_pair(sentence) for sentence in sentences]

    logits = models.encode(classifier, pairs).reshape(-1, NLI_LABELS).astype(np.float64)
    exponentials = np.exp((logits - logits.max(axis=1, keepdims=True)) / _NLI_TEMPERATURE)
    probabilities = exponentials / exponentials.sum(axis=1, keepdims=True)

    caption_ends = np.cumsum([len(sentences) for sentences in captions])
    return np.split(probabilities, caption_ends[:-1])


def compute_amounts(evidence: Evidence | None) -> list[float]:
    """Returns one caption's amounts, in the order of the fields of `Amounts`. All are 0 for a caption without words."""
    if evidence is None:
        return [0.0] * len(Amounts._fields)
    caption = evidence.caption
    references = evidence.references
    match = evidence.match

    nli_amounts = np.zeros(NLI_LABELS)
    if evidence.nli_probabilities is not None:
        nli_amounts = caption.sentence_weights @ evidence.nli_probabilities / references.mean_weight

    words_covered = float(match.word_coverage @ references.word_shares)
    phrases_covered = float(match.bigram_coverage @ references.bigram_shares)
    meaning_covered = float(match.sentence_coverage @ references.sentence_shares)
    words_unsupported = float(shortfall(match.word_support) @ caption.word_weights / references.mean_weight)
    phrases_unsupported = shortfall(match.bigram_support).sum() / references.mean_bigrams
    sentences_unsupported = shortfall(match.sentence_support).sum() / references.mean_sentences
    repeated = match.repeats / references.mean_bigrams
    return [
        words_covered,
        phrases_covered,
        meaning_covered,
        words_unsupported,
        phrases_unsupported,
        sentences_unsupported,
        repeated,
        match.order,
        match.direction,
        *nli_amounts,
    ]


def shortfall(support: Floats) -> Floats:
    """Returns how far each similarity falls short of full support, from 0 to 1."""
    return np.maximum(1 - support / _FULL_SUPPORT_SIMILARITY, 0)
