"""Scores captions by the objects that they name, as CHAIR does."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field, field_validator

from capcritic.common.errors import DataError, RequestError, SettingError
from capcritic.common.explanations import Excerpt, Explanation
from capcritic.common.settings import Settings
from capcritic.reward_server.rewards.base import FloatArray, Reward, Scores, Span, combine_fingerprints, ratio_of_counts
from capcritic.reward_server.rewards.batch import Batch
from capcritic.reward_server.rewards.chair.labels import InstanceLabels, labels_in_cell
from capcritic.reward_server.rewards.chair.objects import Mention, ObjectNames
from capcritic.reward_server.rewards.needs import COLUMN_PREFIX
from capcritic.reward_server.rewards.traits import Traits
from capcritic.reward_server.sets.caption_set import CaptionSet


@dataclass(frozen=True)
class _CheckedCaption:
    """The objects that a caption names, and those that are in its photo."""

    mentions: list[Mention]
    present: frozenset[str]

    @property
    def false_mentions(self) -> list[Mention]:
        return [mention for mention in self.mentions if mention.object_class not in self.present]

    @property
    def recalled(self) -> frozenset[str]:
        return self.present & {mention.object_class for mention in self.mentions}

    def spans(self) -> list[Span]:
        """Returns each mention's credit. A true object earns its share of the recall once. A false one always costs."""
        share = 1 / max(len(self.present), 1)
        named_before = set()
        spans = []
        for object_class, start, end in self.mentions:
            if object_class not in self.present:
                credit = -share
            elif object_class in named_before:
                credit = 0.0
            else:
                credit = share
            named_before.add(object_class)
            spans.append((start, end, credit))
        return spans


class Chair(Reward):
    """`chair` is a caption's object recall, less as much for each false mention as a true object would have earned.

    CHAIR's own rates are best for a caption that says nothing, so they are parts of the reward, and not the reward.
    """

    class Settings(Settings):
        synonyms: str | None = None
        """The file that has a line for each class of objects, with the words that name it."""
        instances: list[str] = Field(default_factory=list)
        """COCO's instance files. Without any, the objects come from the data's `column`."""
        column: str = Field(default="objects", min_length=1)
        """The column of the data that lists each photo's objects."""

        @field_validator("synonyms", mode="before")
        @classmethod
        def _accept_a_path(cls, path: Any) -> Any:
            return str(path) if isinstance(path, Path) else path

        @field_validator("instances", mode="before")
        @classmethod
        def _accept_one_file_or_paths(cls, files: Any) -> Any:
            if isinstance(files, str):  # On the command line, a list is typed as a.json,b.json or [a.json, b.json].
                files = [name.strip() for name in files.strip("[]").split(",")]
            if isinstance(files, Path):
                files = [files]
            return [str(file) for file in files] if isinstance(files, list | tuple) else files

    traits = Traits(reads_tokens=False, needs_kl_penalty=True, lower_is_better=("CHAIRs", "CHAIRi"))

    @property
    def needs(self) -> tuple[str, ...]:
        return () if self.settings.instances else (COLUMN_PREFIX + self.settings.column,)

    # The files are read once, at the start. They then travel with the reward to actors that may not have them.
    @cached_property
    def _names(self) -> ObjectNames:
        if not self.settings.synonyms:
            raise SettingError(
                "chair needs a file of synonyms, such as CHAIR's synonyms.txt. Name it as chair.synonyms. "
                "Each line is a class of objects and the other words for it, such as: dog, puppy, poodle"
            )
        return ObjectNames(Path(self.settings.synonyms))

    @cached_property
    def _instances(self) -> InstanceLabels | None:
        return InstanceLabels([Path(file) for file in self.settings.instances]) if self.settings.instances else None

    def require_installed(self) -> None:
        """Reads the files, and raises if they are missing or do not agree."""
        names = self._names
        if self._instances:
            names.classes_of_labels(set().union(*self._instances.labels_by_id.values()))

    def fingerprint(self, of_models: Sequence[str]) -> str:
        labels_by_id = self._instances.labels_by_id if self._instances else {}
        labels = sorted((image_id, sorted(labels)) for image_id, labels in labels_by_id.items())
        return combine_fingerprints([repr(sorted(self._names.class_by_phrase.items())), repr(labels)])

    def check(self, data: CaptionSet, corpus: CaptionSet) -> None:
        cells = data.columns.get(self.settings.column) or [None] * len(data.ids)
        for image_id, cell in zip(data.ids, cells, strict=True):
            self._labelled_classes(image_id, cell)

    def score(self, batch: Batch, state: None) -> Scores:
        spans = [caption.spans() for caption in batch.derived(self._check_captions)]
        parts = {part: ratio_of_counts(counts) for part, counts in self.part_ratios(batch, state).items()}
        values = [sum(credit for _, _, credit in caption_spans) for caption_spans in spans]
        return Scores(values, parts, spans)

    def part_ratios(self, batch: Batch, state: None) -> dict[str, FloatArray]:
        """Returns the counts behind CHAIRs, CHAIRi and recall, which papers pool over the whole corpus."""
        captions = batch.derived(self._check_captions)
        counts = {
            "CHAIRs": [(bool(caption.false_mentions), 1) for caption in captions],
            "CHAIRi": [(len(caption.false_mentions), len(caption.mentions)) for caption in captions],
            "recall": [(len(caption.recalled), len(caption.present)) for caption in captions],
        }
        return {part: np.array(rows, np.float64).reshape(-1, 2) for part, rows in counts.items()}

    def explain(self, batch: Batch, state: None) -> list[Explanation]:
        """Lists the objects that each caption invents, and those that it leaves out."""
        explanations = []
        for text, caption in zip(batch.captions, batch.derived(self._check_captions), strict=True):
            invented = [Excerpt.from_span(text, (start, end), 0) for _, start, end in caption.false_mentions]
            missing = sorted(caption.present - caption.recalled)
            explanations.append(Explanation(caption=text, unsupported_words=invented, missing_words=missing))
        return explanations

    def _check_captions(self, batch: Batch) -> list[_CheckedCaption]:
        try:
            present_by_row = list(self._present_classes(batch))
        except DataError as error:
            raise RequestError(str(error)) from None
        mentions_by_row = map(self._names.find_mentions, batch.captions)
        return [_CheckedCaption(*checked) for checked in zip(mentions_by_row, present_by_row, strict=True)]

    def _present_classes(self, batch: Batch) -> Iterator[frozenset[str]]:
        """Yields the classes in each caption's photo: those that people labelled, or named in a reference."""
        cells = batch.columns.get(self.settings.column) or [None] * len(batch.captions)
        named_by_image: dict[int, set[str]] = {}
        for image_id, number, cell in zip(batch.image_ids, batch.numbers.tolist(), cells, strict=True):
            if number not in named_by_image:
                references = batch.data.references[number] if batch.data.references else ()
                mentions = [mention for text in references for mention in self._names.find_mentions(text)]
                named_by_image[number] = {mention.object_class for mention in mentions}
            yield self._labelled_classes(image_id, cell) | named_by_image[number]

    def _labelled_classes(self, image_id: str, cell: Any) -> frozenset[str]:
        if self._instances:
            return self._names.classes_of_labels(self._instances.labels_of(image_id))
        try:
            return self._names.classes_of_labels(labels_in_cell(cell, self.settings.column))
        except DataError as error:
            raise DataError(f"Image {image_id!r:.80}: {error}" if image_id else str(error)) from None
