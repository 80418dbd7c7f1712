"""From pairs of predictions and references to scores, with all that a reader of those scores should know."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar
from unicodedata import is_normalized

import numpy as np

from capcritic.common.dataset import MIN_SCORED_IMAGES
from capcritic.common.errors import DataError, listed
from capcritic.common.readers.rows import SPLIT_NAMES, ImageId
from capcritic.common.tokenizer import tokenizer_named, unsplit_warning
from capcritic.reward_server.evaluation.corpus import Corpus, numbered_set
from capcritic.reward_server.evaluation.metrics import Measured, chosen_keys, metrics_for
from capcritic.reward_server.evaluation.pairing import Pair, Source, pair_up
from capcritic.reward_server.evaluation.sources import Captions, load
from capcritic.reward_server.reference_set import ReferenceSet

# Raised whenever the same files and settings would get other scores.
METRICS_VERSION = 1
FEW_IMAGES = 100

Value = TypeVar("Value")


@dataclass(frozen=True, repr=False)
class Evaluation:
    """What `capcritic.evaluate` returns."""

    scores: dict[str, float]
    """For the corpus, with pycocoevalcap's keys and scale."""
    per_image: dict[ImageId, dict[str, float]]
    """By the predictions' ids."""
    signature: str
    """One line of the settings and references that the scores depend on."""
    warnings: list[str]

    def __repr__(self) -> str:
        return f"Evaluation(scores={self.scores}, signature={self.signature!r}, warnings={self.warnings})"


class Evaluator:
    """Settings are checked when it is made, before any file is read. What a user should know gathers in `notes`."""

    def __init__(
        self,
        metrics: str | Iterable[str] | None,
        tokenizer: str,
        split: str | None,
        idf: Captions | None,
        skip_unknown: bool,
    ) -> None:
        self.keys = chosen_keys(metrics)
        self.metrics = metrics_for(self.keys)
        self._tokenizer, self._split, self._skip_unknown = tokenizer_named(tokenizer), split, skip_unknown
        self._idf_source = idf
        self.notes: list[str] = []
        for metric in self.metrics:
            metric.require()

    def pair(self, predictions: Source, references: Source) -> list[Pair]:
        return pair_up(predictions, references, self._split, self._skip_unknown, self.notes)

    def evaluate(self, pairs: Sequence[Pair]) -> Evaluation:
        measured = self.measure(pairs)
        columns = self.by_key([each.image_scores() for each in measured])
        rows = zip(pairs, zip(*columns.values(), strict=True), strict=True)
        per_image = {pair.image_id: dict(zip(columns, row, strict=True)) for pair, row in rows}
        scores = self.by_key([each.corpus_scores() for each in measured])
        return Evaluation(scores, per_image, self.signature(pairs), self.notes)

    def measure(self, pairs: Sequence[Pair]) -> list[Measured]:
        """One for each of `metrics`."""
        if unreferenced := [pair.references for pair in pairs if not pair.references.captions]:
            raise _no_usable_reference([row.label for row in unreferenced], unreferenced[0].place)
        references = [pair.references.captions for pair in pairs]
        corpus = Corpus.build([pair.candidate for pair in pairs], references, self._tokenizer, self._idf)
        self._look_over(corpus, pairs)
        return [metric.measure(corpus) for metric in self.metrics]

    def by_key(self, by_metric: Sequence[Sequence[Value]]) -> dict[str, Value]:
        """Name the values that each metric gave, and keep those that were asked for."""
        pairs = zip(self.metrics, by_metric, strict=True)
        named = {key: value for metric, values in pairs for key, value in zip(metric.keys, values, strict=True)}
        return {key: named[key] for key in self.keys}

    def signature(self, pairs: Sequence[Pair]) -> str:
        fields: dict[str, object] = {"capcritic": METRICS_VERSION, "tok": self._tokenizer}
        if "CIDEr" in self.keys:
            fields["idf"] = _digest(self._idf_captions) if self._idf else "refs"
        if self._split:
            fields["split"] = SPLIT_NAMES[self._split.strip().lower()]
        fields |= {"images": len(pairs), "refs": _digest(pair.references.captions for pair in pairs)}
        return "|".join(f"{name}:{value}" for name, value in fields.items())

    @cached_property
    def _idf_captions(self) -> list[list[str]]:
        assert self._idf_source is not None
        source = load(self._idf_source, "idf", "references")
        captions = [row.captions for row in source.rows if any(row.captions)]
        if len(captions) < MIN_SCORED_IMAGES:
            raise DataError(f"{source.name} has {len(captions)} captioned image(s), too few for document frequencies.")
        return captions

    @cached_property
    def _idf(self) -> ReferenceSet | None:
        wanted = self._idf_source is not None and "CIDEr" in self.keys
        return numbered_set(self._idf_captions, self._tokenizer) if wanted else None

    def _look_over(self, corpus: Corpus, pairs: Sequence[Pair]) -> None:
        notes = []
        index = corpus.references.cider
        with_words = np.add.reduceat(index.references.lengths > 1, index.image_starts[:-1], dtype=np.int64)
        captions = [*corpus.candidates.captions, *(text for texts in corpus.raw_references for text in texts)]
        unsplit = unsplit_warning(captions, self._tokenizer, '--tokenizer unicode, or tokenizer="unicode"')
        if unusable := [pairs[at].references for at in np.flatnonzero(with_words == 0).tolist()]:
            raise _no_usable_reference([row.label for row in unusable], unusable[0].place, unsplit)
        if unsplit and self.keys != ["chrF"]:
            notes.append(unsplit)
        normalizes = self._tokenizer in ("unicode", "simple") and "chrF" not in self.keys
        if not normalizes and (decomposed := [text for text in captions if not is_normalized("NFC", text)]):
            notes.append(
                f"{len(decomposed):,} caption(s) store an accent apart from its letter (they are not in Unicode's NFC "
                f"form), such as {decomposed[0][:40]!r}. As in pycocoevalcap and sacrebleu, such a word does not match "
                "its usual spelling. Save the text as NFC."
            )
        incomplete = np.flatnonzero(with_words < np.diff(index.image_starts)).tolist()
        if partly := [pairs[at].references.label for at in incomplete]:
            notes.append(
                f"{len(partly):,} image(s) have a reference with no word in it, which counts as it does in "
                f"pycocoevalcap: {listed(partly)}."
            )
        if empty := [pair.image_id for pair, text in zip(pairs, corpus.candidates.tokenized, strict=True) if not text]:
            notes.append(f"{len(empty):,} prediction(s) have no word, and score 0: {listed(empty)}.")
        documents = len(self._idf.image_ids) if self._idf else len(pairs)
        if "CIDEr" in self.keys and documents < FEW_IMAGES:
            notes.append(few_images_warning(documents))
        self.notes += [note for note in notes if note not in self.notes]


def few_images_warning(images: int) -> str:
    return (
        f"CIDEr is {'always 0 for one image' if images == 1 else f'unreliable on {images} images'}: it weighs each "
        "n-gram by how few images have it, and that takes a corpus to tell. Give the references of a larger one, such "
        "as the training set, as --idf FILE, or as idf= to capcritic.evaluate."
    )


def _no_usable_reference(ids: list[ImageId], place: str, advice: str | None = None) -> DataError:
    message = f"{len(ids):,} image(s) have no reference with a word in it: {listed(ids)}. See {place}."
    return DataError(f"{message} {advice or ''}".strip())


def _digest(references: Iterable[Sequence[str]]) -> str:
    """The same for the same captions, whatever the file's format, ids and order."""
    images = sorted("\0".join(sorted(texts)) for texts in references)
    return hashlib.sha256("\0\0".join(images).encode(errors="surrogatepass")).hexdigest()[:12]
