"""What the models find about each caption of a batch, before any constant weighs it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from capcritic.common.deadline import check_deadline
from capcritic.common.errors import RequestError
from capcritic.common.sentences import Sentence, sentences_in, sentences_to_judge
from capcritic.embedder.judges import InferenceModel, WordModel
from capcritic.embedder.serving.models import Models
from capcritic.reward_server.rewards.base import Batch
from capcritic.reward_server.rewards.critic.matching import Match, Numbers, Passage, References, match
from capcritic.reward_server.rewards.critic.premises import Premises

# The classifier is surer than it has a right to be, and a verdict of 0 or 1 leaves no way to rank two wrong captions.
_TEMPERATURE = 2
# Even the same word is seldom nearer than this in another sentence. To charge for that would pay for saying little.
_FULL_SUPPORT = 0.8


@dataclass(frozen=True)
class Evidence:
    caption: Passage
    references: References
    match: Match
    verdicts: Numbers | None
    """For each sentence: the chances that the references entail it, leave it open, and contradict it."""


class Amounts(NamedTuple):
    """Each is one number for a caption, or an array for many. The size of an average reference is 1."""

    words_covered: Numbers
    phrases_covered: Numbers
    meaning_covered: Numbers
    words_unsupported: Numbers
    phrases_unsupported: Numbers
    sentences_unsupported: Numbers
    repeated: Numbers
    order: Numbers
    direction: Numbers
    entailed: Numbers
    left_open: Numbers
    contradicted: Numbers


def gather(batch: Batch, rows: range, encoder: WordModel, classifier: InferenceModel | None) -> list[Evidence | None]:
    """For these captions of the batch. One without a word has none."""
    split, numbers = cache(sentences_in), batch.numbers[rows].tolist()
    split_caption = cache(sentences_to_judge)  # An image's samples are often the same.
    captions = [split_caption(batch.captions[row]) for row in rows]
    # Not as they are written, where that differs: a service has only these, and must give the same numbers.
    references = {number: [*filter(split, batch.data.references[number])] for number in dict.fromkeys(numbers)}
    if wordless := [batch.data.ids[number] for number, texts in references.items() if not texts]:
        raise RequestError(f"No reference of the image {wordless[0]!r:.80} has a word in it.")
    ours, theirs = _pieces_of(captions), _pieces_of(split(text) for texts in references.values() for text in texts)
    vectors = dict(zip([*ours, *theirs], batch.models.encode(encoder, ours, theirs), strict=True))

    verdicts: Sequence[Numbers | None] = [None] * len(rows)
    if classifier:
        premises = {key: Premises(each for text in texts for each in split(text)) for key, texts in references.items()}
        pairs = [[*map(premises[number].pair_for, own)] for number, own in zip(numbers, captions, strict=True)]
        verdicts = _verdicts(pairs, classifier, batch.models)

    passages = {
        key: References([Passage.of(split(text), vectors) for text in texts]) for key, texts in references.items()
    }
    found: list[Evidence | None] = [None] * len(rows)
    for at, (row, number, sentences) in enumerate(zip(rows, numbers, captions, strict=True)):
        check_deadline()
        if sentences:
            caption, is_cut_off = Passage.of(sentences, vectors), batch.end_token and not batch.ended[row]
            found[at] = Evidence(caption, passages[number], match(caption, passages[number], is_cut_off), verdicts[at])
    return found


def _pieces_of(texts: Iterable[Sequence[Sentence]]) -> list[tuple[str, ...]]:
    return [*dict.fromkeys(sentence.pieces for sentences in texts for sentence in sentences)]


def _verdicts(pairs: list[list[tuple[str, str]]], classifier: InferenceModel, models: Models) -> list[Numbers]:
    logits = models.encode(classifier, [pair for own in pairs for pair in own]).reshape(-1, 3).astype(np.float64)
    odds = np.exp((logits - logits.max(axis=1, keepdims=True)) / _TEMPERATURE)
    return np.split(odds / odds.sum(axis=1, keepdims=True), np.cumsum([*map(len, pairs)])[:-1])


def amounts_of(evidence: Evidence | None) -> list[float]:
    """In the order of `Amounts`."""
    if evidence is None:
        return [0.0] * len(Amounts._fields)
    caption, references, found = evidence.caption, evidence.references, evidence.match
    size, pairs, sentences = references.mean_weight, references.mean_pairs, references.mean_sentences
    verdicts = np.zeros(3) if evidence.verdicts is None else caption.sentence_weights @ evidence.verdicts / size
    return [
        float(found.word_coverage @ references.word_shares),
        float(found.phrase_coverage @ references.pair_shares),
        float(found.sentence_coverage @ references.sentence_shares),
        float(_lack(found.word_support) @ caption.weights / size),
        _lack(found.phrase_support).sum() / pairs,
        _lack(found.sentence_support).sum() / sentences,
        found.repeats / pairs,
        found.order,
        found.direction,
        *verdicts,
    ]


def _lack(support: Numbers) -> Numbers:
    return np.maximum(1 - support / _FULL_SUPPORT, 0)
