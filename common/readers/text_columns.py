"""Describes each column of text by its name and a sample of its cells, so that `roles` can choose among them."""

from collections.abc import Sequence
from dataclasses import dataclass

from capcritic.common.errors import DataError
from capcritic.common.readers.cells import parse_references
from capcritic.common.readers.names import NameHint, classify_name, innermost_key, is_id_name, normalize_column_name
from capcritic.common.readers.prose import (
    fraction_passing,
    has_sentence_ending,
    is_prompt,
    is_sentence,
    is_short,
    word_count,
)
from capcritic.common.readers.rows import is_file_name
from capcritic.common.readers.table import KEY_COLUMN, Table

_TEXTS_SAMPLED_PER_CELL = 3


@dataclass(frozen=True)
class TextColumn:
    """A column that may hold captions. `hint`, `exact` and `stem` describe the column's name, as in `NameInfo`."""

    name: str
    hint: NameHint
    exact: bool
    stem: str
    texts: list[str]
    """The texts in a sample of the cells."""
    holds_lists: bool
    """Whether most cells hold more than one caption."""

    @property
    def holds_captions(self) -> bool:
        """Whether the column seems to hold captions.

        A name that leaves no doubt is believed whatever the values are, since a model may write anything, or nothing.
        """
        if self.hint is NameHint.NO_CAPTION:
            return False
        if self.exact and (self.hint is NameHint.PREDICTION or self.stem in ("caption", "captions")):
            return True

        is_reference_or_output = self.exact and self.hint in (NameHint.REFERENCE, NameHint.OUTPUT)
        if is_reference_or_output or (self.stem.endswith("_caption") and self.texts):
            min_words = 1 if self.exact else 2  # `has_caption` holds "yes".
            return fraction_passing(self.texts, lambda text: is_file_name(text) or word_count(text) < min_words) <= 0.5

        if self.hint is NameHint.UNKNOWN and len(self.texts) > 2 and self.is_constant:
            return False
        return fraction_passing(self.texts, is_sentence) >= 0.5 and fraction_passing(self.texts, is_prompt) < 0.8

    @property
    def holds_labels(self) -> bool:
        """Whether the values are single words, or a few short texts that repeat."""
        if self.holds_lists or not self.texts or not all(is_short(text) for text in self.texts):
            return False
        if (
            fraction_passing(self.texts, has_sentence_ending) > 0.5
        ):  # "A photo." is a poor caption, but it is not a label.
            return False
        are_single_words = fraction_passing(self.texts, lambda text: word_count(text) <= 1) >= 0.9
        return are_single_words or 2 * len(set(self.texts)) <= len(self.texts)

    @property
    def is_constant(self) -> bool:
        """Whether the sample repeats a single text."""
        return len(self.texts) > 1 and len(set(self.texts)) == 1

    @property
    def has_exact_caption_name(self) -> bool:
        """Whether the name is a plain caption name, such as `caption` or `text`. `blip_caption` is not."""
        return self.hint is NameHint.CAPTION and self.exact

    @property
    def is_named_model(self) -> bool:
        """Whether the name ends in "model". `generation_model` may hold the model's name as well as its captions."""
        return innermost_key(self.name).rpartition("_")[2] == "model"


def find_text_columns(table: Table, taken: Sequence[str] = ()) -> list[TextColumn]:
    """Returns the table's columns of text, apart from ids and the columns in `taken`."""
    columns = []
    for name in table.columns:
        name_info = classify_name(name)
        holds_ids = name == KEY_COLUMN or (
            is_id_name(name) and not name_info.exact and bool(normalize_column_name(name))
        )
        if name in taken or holds_ids:
            continue
        texts_by_cell = _sample_texts(table, name, name_info.exact)
        if texts_by_cell is None:
            continue

        texts: list[str] = []
        for cell_texts in texts_by_cell:
            texts += cell_texts[:_TEXTS_SAMPLED_PER_CELL]
        list_count = sum(len(cell_texts) > 1 for cell_texts in texts_by_cell)
        column = TextColumn(
            name=name,
            hint=name_info.hint,
            exact=name_info.exact,
            stem=name_info.stem,
            texts=texts,
            holds_lists=list_count > len(texts_by_cell) / 2,
        )
        columns.append(column)
    return columns


def _sample_texts(table: Table, name: str, has_exact_name: bool) -> list[list[str]] | None:
    """Returns the texts in each sampled cell, or None if the column does not hold text."""
    sample = table.sample(name)
    try:
        return [_non_blank_texts(cell) for cell in sample]
    except DataError:
        if not has_exact_name or all(isinstance(cell, int | float) for cell in sample):
            return None
        # A column that is named for captions stays a candidate, so that reading it names the cell that is at fault.
        return [[str(cell)] for cell in sample]


def _non_blank_texts(cell: object) -> list[str]:
    return [text for text in parse_references(cell) if text.strip()]
