"""From pairs of predictions and references to scores, with all that a reader of those scores should know."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, Self

import numpy as np

from capcritic.common.completions.setting import is_pattern
from capcritic.common.dataset import FEW_IMAGES, MIN_SCORED_IMAGES
from capcritic.common.errors import DataError, SettingError, listed
from capcritic.common.explanations import Explanation
from capcritic.common.readers import Captions, as_far_as_it_applies, read_table
from capcritic.common.readers.merging import merge_records
from capcritic.common.readers.mixed_rows import require_one_kind_of_row
from capcritic.common.readers.options import GUESSED, Reading
from capcritic.common.readers.rows import ImageId, Row, split_named
from capcritic.common.readers.selection import tables_by_system
from capcritic.common.readers.source import Source, summary_of
from capcritic.common.readers.table import Table
from capcritic.common.sentences import MOST_SENTENCES, has_too_many_sentences
from capcritic.common.tokenizer import AUTO, tokenizer_for, tokenizer_named, unsplit_warning
from capcritic.embedder.serving.models import Models, ServerPlan
from capcritic.embedder.serving.server import ModelServer
from capcritic.reward_server.evaluation.leftovers import require_no_leftovers
from capcritic.reward_server.evaluation.linking import References
from capcritic.reward_server.evaluation.metrics import Measured, batch_of, measure
from capcritic.reward_server.evaluation.pairing import Pair, example_of, pair_up
from capcritic.reward_server.evaluation.sources import is_same_source, read_sides
from capcritic.reward_server.evaluation.suspicions import about_predictions
from capcritic.reward_server.rewards import calls
from capcritic.reward_server.rewards.base import Batch, Reward, needed_columns
from capcritic.reward_server.rewards.language_check import require_readable
from capcritic.reward_server.rewards.own import Given
from capcritic.reward_server.rewards.registry import Tables, find_rewards, metric_names
from capcritic.reward_server.rewards.settings import set_setting_names
from capcritic.reward_server.rewards.traits import title_of, traits_of
from capcritic.reward_server.scoring.prepared_set import PreparedSet, prepare_set
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.reward_server.sets.reading import Images, columns_of, keeping_columns, photos_of

# Raised whenever the same files and settings would get other scores.
METRICS_VERSION = 3
_GIVE_A_CORPUS = "Give a larger corpus, such as the training set, as --idf FILE, or as idf= to capcritic.evaluate."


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
    example: str = ""
    """One prediction and one of its references, as they were read and cut."""

    def __repr__(self) -> str:
        return f"Evaluation(scores={self.scores}, signature={self.signature!r}, warnings={self.warnings})"


@dataclass
class Evaluator:
    """Settings are checked when it is made, before any file is read. What a user should know gathers in `notes`."""

    rewards: dict[str, Reward]
    models: Models
    fingerprints: Mapping[str, str]
    """By reward."""
    were_named: bool
    tokenizer: str = AUTO
    split: str | None = None
    idf: Captions | CaptionSet | None = None
    skip_unknown: bool = False
    reading: Reading = GUESSED
    images: Images | None = None
    stored_columns: CaptionSet | None = None
    """A set to look up the columns that the metrics ask for in, instead of reading them with the references."""

    def __post_init__(self) -> None:
        self.tokenizer = tokenizer_named(self.tokenizer)
        self.read = ""
        self.example = ""
        self.notes: list[str] = []
        self._sets: dict[tuple[int, ...], PreparedSet] = {}
        self._source: object = None
        for reward in self.rewards.values():
            calls.require_installed(reward)

    @classmethod
    def of(cls, metrics: Given | Iterable[Given] | None, tables: Tables, device: str = "cpu", **options: Any) -> Self:
        """With the metrics' models in this process."""
        rewards = find_rewards(metric_names(metrics), tables, "metric")
        server = ModelServer(ServerPlan([*rewards.values()], device))
        fingerprints = {name: calls.fingerprint(each, server.plan.fingerprints) for name, each in rewards.items()}
        return cls(rewards, server, fingerprints, metrics is not None, **options)

    def pair(self, systems: Sequence[Captions], references: Captions, columns: Sequence[str] = ()) -> list[list[Pair]]:
        """For each system. `columns` name a column of predictions for each, where they differ."""
        if len(columns) > len(systems):
            raise SettingError("Give --prediction-column once for all systems, or once for each.")
        self._source, self._sets = references, {}  # They are kept by the identity of rows that are now replaced.
        readings = [replace(self.reading, prediction_column=name) for name in columns if len(columns) > 1]
        readings = readings or [self.reading for _ in systems]
        columns_to_keep = [] if self.stored_columns else needed_columns(self.rewards.values())
        readings = [keeping_columns(reading, columns_to_keep, are_required=True) for reading in readings]
        references_reading = keeping_columns(self.reading, columns_to_keep, are_required=True)
        sources, truth = read_sides([*zip(systems, readings, strict=True)], references, references_reading)
        known = References(truth, columns_to_keep)
        self._note([*(note for source in sources for note in source.notes), *truth.notes])
        paired = [pair_up(source, known, self.split, self.skip_unknown, self.notes) for source in sources]
        for source, reading, (pairs, _) in zip(sources, readings, paired, strict=True):
            require_no_leftovers(pairs, source)
            self._note(about_predictions(pairs, source, truth, bool(reading.prediction_column)))
        ours = " and ".join(source.described(link.ours) for source, (_, link) in zip(sources, paired, strict=True))
        counts = summary_of([pair.references.captions for pair in paired[0].pairs])
        self.read = f"Read {ours} against {truth.described(paired[0].link.theirs)}: {counts}."
        self.example = example_of([pairs for pairs, _ in paired])
        return [pairs for pairs, _ in paired]

    def systems_in(self, predictions: Sequence[Captions], column: str) -> dict[str, Table]:
        """The systems of a table that has a row for each system and image, by their names in that column."""
        first, *others = predictions
        if any(not is_same_source(first, other) for other in others):
            raise SettingError("--system-column takes the predictions of all systems from one file. Give only that.")
        return tables_by_system(read_table(first, "predictions", "predictions", self.reading), column, self.reading)

    def evaluate(self, pairs: Sequence[Pair], measured: Mapping[str, Measured] | None = None) -> Evaluation:
        measured = measured or self.measure(pairs)
        rows = zip(pairs, zip(*(each.image_scores() for each in measured.values()), strict=True), strict=True)
        per_image = {pair.image_id: dict(zip(measured, row, strict=True)) for pair, row in rows}
        scores = {key: each.corpus_score() for key, each in measured.items()}
        return Evaluation(scores, per_image, self.signature(pairs), self.notes, self.read, self.example)

    def measure(self, pairs: Sequence[Pair], system: str = "") -> dict[str, Measured]:
        """By each metric's key. `system` names these predictions in a note, where there are others."""
        prepared = self.set_of(pairs)
        batch = batch_of([pair.candidate for pair in pairs], prepared.data, self.models)
        self._look_over(batch, prepared, pairs, system)
        return {self._key_of(name): each for name, each in measure(batch, prepared.rewards).items()}

    def set_of(self, pairs: Sequence[Pair]) -> PreparedSet:
        if (rows := tuple(id(pair.references) for pair in pairs)) not in self._sets:  # Systems share their rows.
            self._sets[rows] = self._prepared_set([pair.references for pair in pairs])
        return self._sets[rows]

    def explain(self, pairs: Sequence[Pair], rows: Sequence[int]) -> list[Explanation] | None:
        """These rows' captions, by the last of the metrics that can tell which words the references do not support."""
        prepared = self.set_of(pairs)
        batch = batch_of([pairs[row].candidate for row in rows], prepared.data, self.models, rows)
        for reward, state in reversed(list(prepared.rewards.values())):
            explanations = calls.explain(reward, batch, state) if "references" in reward.needs else None
            if explanations:
                return explanations
        return None

    def signature(self, pairs: Sequence[Pair]) -> str:
        prepared = self.set_of(pairs)
        data = prepared.data
        fields: dict[str, object] = {"capcritic": METRICS_VERSION, "tok": self.tokenizer}
        if self._needing("corpus"):
            fields["idf"] = self._corpus.derived(_digest_of_set) if self._corpus else "refs"
        if self.split:
            fields["split"] = split_named(self.split)
        if (extract := self.reading.extract) is not True:
            fields["extract"] = digest_of([[extract]]) if is_pattern(extract) else extract or "none"
        for name, (reward, _) in prepared.rewards.items():
            if fingerprint := self.fingerprints[name]:
                own = {key: value for key, value in reward.settings if key in set_setting_names(reward)}
                fields[name] = "@".join(
                    filter(None, (traits_of(reward).cited_model, digest_of([[fingerprint, repr(own)]])))
                )
        fields |= {"images": len(pairs), "refs": _digest_of_set(data)}
        if data.photos:
            fields["photos"] = digest_of([photo.digest] for photo in data.photos)
        return "|".join(f"{name}:{value}" for name, value in fields.items())

    def _note(self, notes: Iterable[str]) -> None:
        self.notes += [note for note in dict.fromkeys(notes) if note not in self.notes]

    def _key_of(self, name: str) -> str:
        whole, dot, part = (name, "", "") if name in self.rewards else name.rpartition(".")
        title = title_of(self.rewards[whole], whole) if whole in self.rewards else whole
        return f"{title}{dot}{part}"

    def _needing(self, need: str) -> dict[str, Reward]:
        return {name: reward for name, reward in self.rewards.items() if need in reward.needs}

    def _prepared_set(self, rows: Sequence[Row]) -> PreparedSet:
        if unreferenced := [row for row in rows if not row.captions]:
            raise _no_usable_reference(unreferenced)
        references = [row.captions for row in rows]
        self.tokenizer = tokenizer_for(chain.from_iterable(references), self.tokenizer)
        if self.idf is None and all(sorted(texts) == sorted(references[0]) for texts in references):
            self._leave_out("one image" if len(rows) == 1 else "images that all have the same references")
        require_readable(self.rewards.values(), references)
        photos = photos_of(rows, self._source, self.images) if self.images or self._needing("photo") else ()
        data = CaptionSet(
            [str(row.label) for row in rows], references, photos, self.tokenizer, columns=self._columns_of(rows)
        )
        with_words = np.add.reduceat(data.ngrams.lengths > 1, data.image_starts[:-1], dtype=np.int64)
        if unusable := [rows[at] for at in np.flatnonzero(with_words == 0).tolist()]:
            raise _no_usable_reference(unusable, self._unsplit([*chain.from_iterable(references)]))
        if partly := [rows[at].label for at in np.flatnonzero(with_words < np.diff(data.image_starts)).tolist()]:
            counted = "have a reference with no word in it, which counts as it does in pycocoevalcap"
            self._note([f"{len(partly):,} image(s) {counted}: {listed(partly)}."])
        fitted = prepare_set(self._corpus, self._needing("corpus"), self.models).rewards if self._corpus else {}
        others = {name: each for name, each in self.rewards.items() if not (fitted and "corpus" in each.needs)}
        held = {**fitted, **prepare_set(data, others, self.models).rewards}
        return PreparedSet({name: held[name] for name in self.rewards}, data)

    def _columns_of(self, rows: Sequence[Row]) -> dict[str, list[Any]]:
        stored = self.stored_columns
        names = needed_columns(self.rewards.values())
        if stored is None or not names:
            return columns_of(rows)
        has_columns = stored.columns.keys() >= set(names)
        numbers = stored.numbers_of([str(row.label) for row in rows]).tolist() if has_columns else []
        return {name: stored.column(name, numbers) for name in names}

    def _leave_out(self, cause: str) -> None:
        """The metrics that need a corpus."""
        for name, reward in self._needing("corpus").items():
            reason = f"{cause}: {traits_of(reward).corpus_reason}. {_GIVE_A_CORPUS}"
            if self.were_named:
                raise DataError(f"{self._key_of(name)} cannot be computed for {reason}")
            self._note([f"{self._key_of(name)} is left out for {reason}"])
            del self.rewards[name]

    @cached_property
    def _corpus(self) -> CaptionSet | None:
        if self.idf is None or not self._needing("corpus"):
            return None
        if isinstance(self.idf, CaptionSet):
            return self.idf if self.idf.tokenizer == self.tokenizer else self.idf.derived(_retokenized, self.tokenizer)
        table = read_table(self.idf, "idf", "references", self.reading.for_another_file())
        source = Source.of(table, "references", as_far_as_it_applies(self.reading, table))
        images = merge_records(source)
        require_one_kind_of_row(source, images.owners)
        rows = [row for row in images.rows if row.captions]
        if len(rows) < MIN_SCORED_IMAGES:
            raise DataError(f"{source.name} has {len(rows)} captioned image(s), too few for document frequencies.")
        return CaptionSet([str(row.label) for row in rows], [row.captions for row in rows], tokenizer=self.tokenizer)

    def _unsplit(self, captions: Sequence[str]) -> str | None:
        return unsplit_warning(captions, self.tokenizer, '--tokenizer unicode, or tokenizer="unicode"')

    def _look_over(self, batch: Batch, prepared: PreparedSet, pairs: Sequence[Pair], system: str) -> None:
        captions = [*batch.captions, *chain.from_iterable(batch.data.references)]
        reads_tokens = any(traits_of(reward).reads_tokens for reward in self.rewards.values())
        unsplit = self._unsplit(captions) if reads_tokens else None
        notes = [unsplit] if unsplit else []
        own = [note for reward, state in prepared.rewards.values() for note in calls.warnings(reward, batch, state)]
        if empty := [pair.image_id for pair, text in zip(pairs, batch.tokenized, strict=True) if not text]:
            own.insert(0, f"{len(empty):,} prediction(s) have no word, and score as saying nothing: {listed(empty)}.")
        by_sentence = [self._key_of(name) for name, reward in self.rewards.items() if traits_of(reward).reads_sentences]
        too_long = [pair.image_id for pair in pairs if has_too_many_sentences(pair.candidate)] if by_sentence else []
        if too_long:
            limit = f"have over {MOST_SENTENCES} sentences, and are empty for {', '.join(by_sentence)}"
            own.append(f"{len(too_long):,} prediction(s) {limit}: {listed(too_long)}.")
        notes += [f"{system}: {note}" if system else note for note in own]
        if (images := len((self._corpus or batch.data).ids)) < FEW_IMAGES:
            needing = self._needing("corpus").items()
            notes += [few_images_warning(self._key_of(name), reward, images) for name, reward in needing]
        self._note(notes)


def few_images_warning(key: str, reward: Reward, images: int) -> str:
    counted = "1 image" if images == 1 else f"{images} images"
    return f"{key} is unreliable on {counted}: {traits_of(reward).corpus_reason}. {_GIVE_A_CORPUS}"


def digest_of(references: Iterable[Sequence[str]]) -> str:
    """The same for the same captions, whatever the file's format, ids and order."""
    images = sorted("\0".join(sorted(texts)) for texts in references)
    return hashlib.sha256("\0\0".join(images).encode(errors="surrogatepass")).hexdigest()[:12]


def _digest_of_set(data: CaptionSet) -> str:
    return digest_of(data.references)


def _retokenized(data: CaptionSet, tokenizer: str) -> CaptionSet:
    return CaptionSet(data.ids, data.references, tokenizer=tokenizer, settings=data.settings)


def _no_usable_reference(rows: Sequence[Row], advice: str | None = None) -> DataError:
    found = f"{len(rows):,} image(s) have no reference with a word in it: {listed([row.label for row in rows])}."
    return DataError(f"{found} See {rows[0].place}. {advice or ''}".strip())
