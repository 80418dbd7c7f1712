"""Runs an evaluation: pairs predictions with their references, scores them, and collects warnings for the user."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Self

from capcritic.common.compiler import interpreting_small_calls
from capcritic.common.dataset import MIN_RELIABLE_IMAGES
from capcritic.common.errors import DataError, SettingError
from capcritic.common.explanations import Explanation
from capcritic.common.readers import CaptionData, read_table
from capcritic.common.readers.options import DEFAULT_READ_OPTIONS, ReadOptions
from capcritic.common.readers.rows import ImageId
from capcritic.common.readers.selection import tables_by_system
from capcritic.common.readers.table import Table
from capcritic.common.tokenizer import AUTO, choose_tokenizer, parse_tokenizer_name
from capcritic.embedder.serving.models import Models, ServerPlan
from capcritic.embedder.serving.server import ModelServer
from capcritic.reward_server.evaluation.metrics import (
    MetricMeasurement,
    make_metric_batch,
    measure,
    metric_key,
    rewards_needing,
)
from capcritic.reward_server.evaluation.pairing import Pair
from capcritic.reward_server.evaluation.reference_sets import (
    column_values,
    have_identical_references,
    load_idf_corpus,
    prepare_metrics,
    require_references,
    require_words_in_references,
)
from capcritic.reward_server.evaluation.score_warnings import (
    add_new_notes,
    explain_corpus_need,
    few_images_warning,
    prediction_warnings,
    tokenizer_warnings,
    wordless_reference_warnings,
)
from capcritic.reward_server.evaluation.signature import format_signature
from capcritic.reward_server.evaluation.sources import is_same_source
from capcritic.reward_server.evaluation.systems import read_and_pair_systems
from capcritic.reward_server.rewards import calls
from capcritic.reward_server.rewards.base import Batch, Reward, needed_columns, needs_references
from capcritic.reward_server.rewards.language_check import require_supported_language
from capcritic.reward_server.rewards.protocols import Explains
from capcritic.reward_server.rewards.registry import Tables, find_rewards, metric_names
from capcritic.reward_server.rewards.user_rewards import RewardSpec
from capcritic.reward_server.scoring.prepared_set import PreparedSet
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.reward_server.sets.reading import Images, find_row_photos

# These know what is in the photo, so they can tell an invention from a true detail that the references lack.
PHOTO_CHECKING_METRICS = ("fact_check", "chair")
# The tests check that the kernels of these metrics give the same scores as plain Python.
_INTERPRETABLE_METRICS = {"bleu_1", "bleu_2", "bleu_3", "bleu_4", "rouge_l", "cider", "chrf"}


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The result of `capcritic.evaluate`."""

    scores: dict[str, float]
    """The corpus score of each metric, with pycocoevalcap's keys and on its scale."""
    per_image: dict[ImageId, dict[str, float]]
    """The scores of each image, under the id that the predictions give it."""
    signature: str
    """One line that identifies the settings and references that the scores depend on."""
    warnings: list[str]
    read: str
    """One line that says what was read: the columns, the number of images and the references per image."""
    example: str = ""
    """One prediction and one of its references, as they were scored."""

    def __repr__(self) -> str:
        return f"Evaluation(scores={self.scores}, signature={self.signature!r}, warnings={self.warnings})"


@dataclass
class Evaluator:
    """Scores predictions with a fixed choice of metrics and options.

    Call `pair` first, and then `evaluate` or `measure` on each system's pairs. The options are checked when the
    evaluator is made, before any file is read. Warnings for the user collect in `notes`.
    """

    rewards: dict[str, Reward]
    """The metrics, by name."""
    models: Models
    fingerprints: Mapping[str, str]
    """The fingerprint of each metric, by its name."""
    metrics_were_named: bool
    """Whether the user chose the metrics. If so, one that cannot be computed is an error, and is never left out."""
    tokenizer: str = AUTO
    split: str | None = None
    idf: CaptionData | CaptionSet | None = None
    """A corpus to take document frequencies from, instead of the references that are scored against."""
    skip_unknown: bool = False
    """Whether to leave out predictions for images that have no references, instead of raising an error."""
    reading: ReadOptions = DEFAULT_READ_OPTIONS
    images: Images | None = None
    """Where to find the photos, for metrics that look at them."""
    stored_columns: CaptionSet | None = None
    """A set to look up the columns that the metrics ask for in, instead of reading them with the references."""

    def __post_init__(self) -> None:
        self.tokenizer = parse_tokenizer_name(self.tokenizer)
        self.read = ""
        self.example = ""
        self.notes: list[str] = []
        self._prepared_sets: dict[tuple[int, ...], PreparedSet] = {}
        self._has_references = True
        self._file_naming_photos: object = None

    @classmethod
    def from_metrics(
        cls, metrics: RewardSpec | Iterable[RewardSpec] | None, tables: Tables, device: str = "cpu", **options: Any
    ) -> Self:
        """Returns an evaluator whose metrics run their models in this process. `tables` has the metrics' settings."""
        rewards = find_rewards(metric_names(metrics), tables, "metric")
        for reward in rewards.values():
            calls.require_installed(reward)
        server = ModelServer(ServerPlan(list(rewards.values()), device))
        fingerprints = {name: calls.fingerprint(reward, server.plan.fingerprints) for name, reward in rewards.items()}
        return cls(rewards, server, fingerprints, metrics_were_named=metrics is not None, **options)

    def pair(
        self, systems: Sequence[CaptionData], references: CaptionData | None, columns: Sequence[str] = ()
    ) -> list[list[Pair]]:
        """Reads each system's predictions, and returns them paired with their references.

        `columns` names each system's column of predictions, if the systems use different columns. `references`
        may be None if no metric needs any.
        """
        self._has_references = references is not None
        if references is None:
            self._require_no_references_needed()
        self._file_naming_photos = systems[0] if references is None else references
        # The cache is keyed by the identity of reference rows, and the rows are about to be read again.
        self._prepared_sets = {}

        paired = read_and_pair_systems(
            systems,
            references,
            reading=self.reading,
            prediction_columns=columns,
            kept_columns=[] if self.stored_columns else needed_columns(self.rewards.values()),
            split=self.split,
            skip_unknown=self.skip_unknown,
            notes=self.notes,
        )
        self.read = paired.summary
        self.example = paired.example
        return paired.pairs_by_system

    def split_by_system(self, predictions: Sequence[CaptionData], column: str) -> dict[str, Table]:
        """Splits one table of several systems' predictions into a table for each system, by the names in `column`."""
        first, *others = predictions
        if any(not is_same_source(first, other) for other in others):
            raise SettingError("--system-column takes the predictions of all systems from one file. Give only that.")
        table = read_table(first, "predictions", "predictions", self.reading)
        return tables_by_system(table, column, self.reading)

    def evaluate(self, pairs: Sequence[Pair], measured: Mapping[str, MetricMeasurement] | None = None) -> Evaluation:
        """Scores one system. Pass the result of `measure` as `measured`, if there is one, to avoid measuring twice."""
        measured = measured or self.measure(pairs)

        with self._without_needless_compiling():
            scores_by_metric = [measurement.image_scores() for measurement in measured.values()]
            corpus_scores = {key: measurement.corpus_score() for key, measurement in measured.items()}
        scores_by_image = zip(*scores_by_metric, strict=True)
        per_image = {}
        for pair, image_scores in zip(pairs, scores_by_image, strict=True):
            per_image[pair.image_id] = dict(zip(measured, image_scores, strict=True))

        return Evaluation(
            scores=corpus_scores,
            per_image=per_image,
            signature=self.signature(pairs),
            warnings=self.notes,
            read=self.read,
            example=self.example,
        )

    def measure(self, pairs: Sequence[Pair], system: str = "") -> dict[str, MetricMeasurement]:
        """Returns each metric's measurement of one system, by the metric's key.

        `system` is the name that warnings about these predictions start with, when several systems are compared.
        """
        prepared = self.prepared_references(pairs)
        batch = make_metric_batch([pair.candidate for pair in pairs], prepared.data, self.models)
        with self._without_needless_compiling():
            self._add_score_warnings(batch, prepared, pairs, system)
            measured = measure(batch, prepared.rewards)
        return {metric_key(name, self.rewards): measurement for name, measurement in measured.items()}

    def prepared_references(self, pairs: Sequence[Pair]) -> PreparedSet:
        """Returns the references of these pairs, prepared for the metrics.

        Systems that cover the same images share the same row objects, so their set is prepared only once.
        """
        cache_key = tuple(id(pair.references) for pair in pairs)
        if cache_key not in self._prepared_sets:
            with self._without_needless_compiling():
                self._prepared_sets[cache_key] = self._prepare_references(pairs)
        return self._prepared_sets[cache_key]

    @property
    def explaining_metric(self) -> str | None:
        """The name of the metric whose explanations a page shows, or None if no metric explains its scores."""
        names = [name for name, reward in self.rewards.items() if isinstance(reward, Explains)]
        for name in PHOTO_CHECKING_METRICS:
            if name in names:
                return name
        return next((name for name in reversed(names) if "references" in self.rewards[name].needs), None)

    def explain(self, pairs: Sequence[Pair], indices: Sequence[int]) -> list[Explanation] | None:
        """Returns `explaining_metric`'s explanation of the prediction at each of `indices`, or None without one."""
        prepared = self.prepared_references(pairs)
        if self.explaining_metric is None:
            return None
        batch = make_metric_batch([pairs[index].candidate for index in indices], prepared.data, self.models, indices)
        reward, state = prepared.rewards[self.explaining_metric]
        return calls.explain(reward, batch, state)

    def signature(self, pairs: Sequence[Pair]) -> str:
        """Returns the line that identifies the settings and references that these pairs' scores depend on."""
        # This comes first, because preparing the set settles the tokenizer and may leave metrics out.
        prepared = self.prepared_references(pairs)
        return format_signature(
            prepared,
            fingerprints=self.fingerprints,
            tokenizer=self.tokenizer,
            idf_corpus=self._idf_corpus,
            split=self.split,
            extract=self.reading.extract,
        )

    @cached_property
    def _idf_corpus(self) -> CaptionSet | None:
        """The corpus that `idf` names, or None if there is none or no metric needs one."""
        if self.idf is None or not rewards_needing("corpus", self.rewards):
            return None
        return load_idf_corpus(self.idf, self.reading, self.tokenizer)

    def _without_needless_compiling(self) -> AbstractContextManager[None]:
        """Returns a context in which a few captions are scored at once after an install, and not after compiling."""
        if self.rewards.keys() <= _INTERPRETABLE_METRICS:
            return interpreting_small_calls()
        return nullcontext()

    def _require_no_references_needed(self) -> None:
        names = [metric_key(name, self.rewards) for name, reward in self.rewards.items() if needs_references(reward)]
        if names:
            raise SettingError(
                f"No references are given, and these metrics need them: {', '.join(names)}. Give the references after "
                "the predictions, or name only metrics that need none, as in --metrics fact_check --images DIR."
            )

    def _prepare_references(self, pairs: Sequence[Pair]) -> PreparedSet:
        rows = [pair.references for pair in pairs]
        references = []
        if self._has_references:
            require_references(rows)
            references = [row.captions for row in rows]
            if self.idf is None and have_identical_references(references):
                cause = "one image" if len(rows) == 1 else "images that all have the same references"
                self._drop_metrics_needing_corpus(cause)
            require_supported_language(self.rewards.values(), references)

        texts = chain.from_iterable(references) if references else (pair.candidate for pair in pairs)
        self.tokenizer = choose_tokenizer(texts, self.tokenizer)

        needs_photos = self.images or rewards_needing("photo", self.rewards)
        photos = find_row_photos(rows, self._file_naming_photos, self.images) if needs_photos else ()
        image_ids = [str(row.label) for row in rows]
        columns = column_values(rows, needed_columns(self.rewards.values()), self.stored_columns)
        data = CaptionSet(image_ids, references, photos, self.tokenizer, columns=columns)

        if references:
            require_words_in_references(data, rows)
            add_new_notes(self.notes, wordless_reference_warnings(data, rows))
        return prepare_metrics(self.rewards, data, self._idf_corpus, self.models)

    def _drop_metrics_needing_corpus(self, cause: str) -> None:
        """Leaves out the default metrics that need a corpus. Raises `DataError` if the user named such a metric."""
        for name, reward in rewards_needing("corpus", self.rewards).items():
            key = metric_key(name, self.rewards)
            reason = f"{cause}: {explain_corpus_need(reward)}"
            if self.metrics_were_named:
                raise DataError(f"{key} cannot be computed for {reason}")
            add_new_notes(self.notes, [f"{key} is left out for {reason}"])
            del self.rewards[name]

    def _add_score_warnings(self, batch: Batch, prepared: PreparedSet, pairs: Sequence[Pair], system: str) -> None:
        warnings = tokenizer_warnings(batch, self.rewards.values(), self.tokenizer)

        for warning in prediction_warnings(batch, prepared, pairs):
            warnings.append(f"{system}: {warning}" if system else warning)

        corpus = self._idf_corpus or batch.data
        image_count = len(corpus.ids)
        if image_count < MIN_RELIABLE_IMAGES:
            for name, reward in rewards_needing("corpus", self.rewards).items():
                warnings.append(few_images_warning(metric_key(name, self.rewards), reward, image_count))
        add_new_notes(self.notes, warnings)
