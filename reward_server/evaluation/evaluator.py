"""From pairs of predictions and references to scores, with all that a reader of those scores should know."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import TypeVar

import numpy as np

from capcritic.common.dataset import MIN_SCORED_IMAGES
from capcritic.common.errors import DataError, listed
from capcritic.common.readers import Captions, as_far_as_it_applies, read_table
from capcritic.common.readers.merging import merge_records
from capcritic.common.readers.options import GUESSED, Reading
from capcritic.common.readers.rows import ImageId, split_named
from capcritic.common.readers.source import Source, summary_of
from capcritic.common.tokenizer import AUTO, tokenizer_for, tokenizer_named, unsplit_warning
from capcritic.reward_server.evaluation.corpus import Corpus
from capcritic.reward_server.evaluation.frequencies import Frequencies, digest_of
from capcritic.reward_server.evaluation.linking import References
from capcritic.reward_server.evaluation.metrics import Measured, chosen_keys, metrics_for
from capcritic.reward_server.evaluation.pairing import Pair, pair_up
from capcritic.reward_server.evaluation.sources import read_sides
from capcritic.reward_server.evaluation.suspicions import about_accents, about_length, about_predictions

# Raised whenever the same files and settings would get other scores.
METRICS_VERSION = 2
FEW_IMAGES = 100
_WHY_A_CORPUS = (
    "it weighs each n-gram by how few images have it, and that takes a corpus to tell. Give the references of a larger "
    "one, such as the training set, as --idf FILE, or as idf= to capcritic.evaluate."
)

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
    read: str
    """One line on what was read: the columns, the images and the references for each."""

    def __repr__(self) -> str:
        return f"Evaluation(scores={self.scores}, signature={self.signature!r}, warnings={self.warnings})"


class Evaluator:
    """Settings are checked when it is made, before any file is read. What a user should know gathers in `notes`."""

    def __init__(
        self,
        metrics: str | Iterable[str] | None = None,
        tokenizer: str = AUTO,
        split: str | None = None,
        idf: Captions | Callable[[str], Frequencies] | None = None,
        skip_unknown: bool = False,
        reading: Reading = GUESSED,
    ) -> None:
        """`idf` may be a function that has the frequencies ready, given the tokenizer."""
        self.keys = chosen_keys(metrics)
        self.metrics = metrics_for(self.keys)
        self._were_named = metrics is not None
        self._tokenizer, self._split, self._skip_unknown = tokenizer_named(tokenizer), split, skip_unknown
        self._idf_source, self._reading = idf, reading
        self.notes: list[str] = []
        self.read = ""
        for metric in self.metrics:
            metric.require()

    def pair(self, systems: Sequence[Captions], references: Captions, columns: Sequence[str] = ()) -> list[list[Pair]]:
        """For each system. `columns` name a column of predictions for each, where they differ."""
        readings = [replace(self._reading, prediction_column=name) for name in columns]
        readings = readings or [self._reading for _ in systems]
        sources, truth = read_sides([*zip(systems, readings, strict=True)], references, self._reading)
        known = References(truth)
        self._note([*(note for source in sources for note in source.notes), *truth.notes])
        paired = [pair_up(source, known, self._split, self._skip_unknown, self.notes) for source in sources]
        for source, reading, (pairs, _) in zip(sources, readings, paired, strict=True):
            self._note(about_predictions(pairs, source, truth, bool(reading.prediction_column)))
        ours = " and ".join(source.described(link.ours) for source, (_, link) in zip(sources, paired, strict=True))
        counts = summary_of([pair.references.captions for pair in paired[0].pairs])
        self.read = f"Read {ours} against {truth.described(paired[0].link.theirs)}: {counts}."
        return [pairs for pairs, _ in paired]

    def evaluate(self, pairs: Sequence[Pair]) -> Evaluation:
        measured = self.measure(pairs)
        columns = self.by_key([each.image_scores() for each in measured])
        rows = zip(pairs, zip(*columns.values(), strict=True), strict=True)
        per_image = {pair.image_id: dict(zip(columns, row, strict=True)) for pair, row in rows}
        scores = self.by_key([each.corpus_scores() for each in measured])
        return Evaluation(scores, per_image, self.signature(pairs), self.notes, self.read)

    def measure(self, pairs: Sequence[Pair]) -> list[Measured]:
        """One for each of `metrics`."""
        if unreferenced := [pair.references for pair in pairs if not pair.references.captions]:
            raise _no_usable_reference([row.label for row in unreferenced], unreferenced[0].place)
        references = [pair.references.captions for pair in pairs]
        self._tokenizer = tokenizer_for(chain.from_iterable(references), self._tokenizer)
        are_all_alike = all(sorted(texts) == sorted(references[0]) for texts in references)
        if are_all_alike and "CIDEr" in self.keys and self._idf_source is None:
            self._leave_out_cider(len(pairs))
        captions = [pair.candidate for pair in pairs]
        idf = self._idf.references if self._idf else None
        corpus = Corpus.build(captions, references, self._tokenizer, idf, for_chrf="chrF" in self.keys)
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
            fields["idf"] = self._idf.digest if self._idf else "refs"
        if self._split:
            fields["split"] = split_named(self._split)
        if (extract := self._reading.extract) is not True:
            fields["extract"] = digest_of([[extract]]) if extract else "none"
        fields |= {"images": len(pairs), "refs": digest_of(pair.references.captions for pair in pairs)}
        return "|".join(f"{name}:{value}" for name, value in fields.items())

    def _note(self, notes: Iterable[str]) -> None:
        self.notes += [note for note in dict.fromkeys(notes) if note not in self.notes]

    def _leave_out_cider(self, images: int) -> None:
        cause = "one image" if images == 1 else "images that all have the same references"
        reason = f"{cause}, where it would be 0 for any caption: {_WHY_A_CORPUS}"
        if self._were_named:
            raise DataError(f"CIDEr cannot be computed for {reason}")
        self.keys.remove("CIDEr")
        self.metrics = metrics_for(self.keys)
        self._note([f"CIDEr is left out for {reason}"])

    @cached_property
    def _idf(self) -> Frequencies | None:
        if self._idf_source is None or "CIDEr" not in self.keys:
            return None
        if callable(self._idf_source):
            return self._idf_source(self._tokenizer)
        table = read_table(self._idf_source, "idf", "references", self._reading)
        source = Source.of(table, "references", as_far_as_it_applies(self._reading, table))
        captions = [row.captions for row in merge_records(source).rows if row.captions]
        if len(captions) < MIN_SCORED_IMAGES:
            raise DataError(f"{source.name} has {len(captions)} captioned image(s), too few for document frequencies.")
        return Frequencies.of(captions, self._tokenizer)

    def _look_over(self, corpus: Corpus, pairs: Sequence[Pair]) -> None:
        notes = []
        index = corpus.references.cider
        with_words = np.add.reduceat(index.references.lengths > 1, index.image_starts[:-1], dtype=np.int64)
        captions = [*corpus.candidates.captions, *chain.from_iterable(corpus.raw_references)]
        unsplit = unsplit_warning(captions, self._tokenizer, '--tokenizer unicode, or tokenizer="unicode"')
        if unusable := [pairs[at].references for at in np.flatnonzero(with_words == 0).tolist()]:
            raise _no_usable_reference([row.label for row in unusable], unusable[0].place, unsplit)
        if unsplit and self.keys != ["chrF"]:
            notes.append(unsplit)
        if self._tokenizer not in ("unicode", "simple") or "chrF" in self.keys:
            notes += about_accents(captions)
        incomplete = np.flatnonzero(with_words < np.diff(index.image_starts)).tolist()
        if partly := [pairs[at].references.label for at in incomplete]:
            notes.append(
                f"{len(partly):,} image(s) have a reference with no word in it, which counts as it does in "
                f"pycocoevalcap: {listed(partly)}."
            )
        if empty := [pair.image_id for pair, text in zip(pairs, corpus.candidates.tokenized, strict=True) if not text]:
            notes.append(f"{len(empty):,} prediction(s) have no word, and score 0: {listed(empty)}.")
        documents = len(self._idf.references.image_ids) if self._idf else len(pairs)
        if "CIDEr" in self.keys:
            notes += about_length(corpus) + ([few_images_warning(documents)] if documents < FEW_IMAGES else [])
        self._note(notes)


def few_images_warning(images: int) -> str:
    return f"CIDEr is {'always 0 for one image' if images == 1 else f'unreliable on {images} images'}: {_WHY_A_CORPUS}"


def _no_usable_reference(ids: list[ImageId], place: str, advice: str | None = None) -> DataError:
    message = f"{len(ids):,} image(s) have no reference with a word in it: {listed(ids)}. See {place}."
    return DataError(f"{message} {advice or ''}".strip())
