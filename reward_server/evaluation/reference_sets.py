"""Checks the references of the images that are scored, loads the `--idf` corpus, and prepares the metrics on them."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from capcritic.common.dataset import MIN_SCORED_IMAGES
from capcritic.common.errors import DataError, format_name_list
from capcritic.common.readers import CaptionData, drop_absent_reference_columns, read_table
from capcritic.common.readers.merging import merge_records
from capcritic.common.readers.mixed_rows import require_no_mixed_rows
from capcritic.common.readers.options import ReadOptions
from capcritic.common.readers.rows import Row
from capcritic.common.readers.source import CaptionSource
from capcritic.embedder.serving.models import Models
from capcritic.reward_server.evaluation.metrics import rewards_needing
from capcritic.reward_server.evaluation.score_warnings import count_references_with_words, wrong_tokenizer_warning
from capcritic.reward_server.rewards.base import Reward
from capcritic.reward_server.scoring.prepared_set import PreparedReward, PreparedSet, prepare_set
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.reward_server.sets.reading import collect_columns


def require_references(rows: Sequence[Row]) -> None:
    """Raises `DataError` if an image has no reference."""
    rows_without_references = [row for row in rows if not row.captions]
    if rows_without_references:
        raise _no_usable_reference_error(rows_without_references)


def require_words_in_references(data: CaptionSet, rows: Sequence[Row]) -> None:
    """Raises `DataError` if the tokenizer finds no word in any of an image's references. `data` is made of `rows`."""
    unusable_images = np.flatnonzero(count_references_with_words(data) == 0).tolist()
    if unusable_images:
        all_references = list(chain.from_iterable(data.references))
        advice = wrong_tokenizer_warning(all_references, data.tokenizer)
        raise _no_usable_reference_error([rows[image] for image in unusable_images], advice)


def _no_usable_reference_error(rows: Sequence[Row], advice: str | None = None) -> DataError:
    labels = format_name_list([row.label for row in rows])
    message = f"{len(rows):,} image(s) have no reference with a word in it: {labels}. See {rows[0].place}."
    if advice:
        message += f" {advice}"
    return DataError(message)


def have_identical_references(references: Sequence[Sequence[str]]) -> bool:
    """Returns whether all images have the same references. Document frequencies mean nothing in such a corpus."""
    return all(sorted(image_references) == sorted(references[0]) for image_references in references)


def column_values(rows: Sequence[Row], names: Sequence[str], stored_set: CaptionSet | None) -> dict[str, list[Any]]:
    """Returns each image's value in the named columns, from `stored_set` if there is one, or else from the rows."""
    if stored_set is None or not names:
        return collect_columns(rows)

    # If a column is missing, the images are not looked up, so that the error that `column` raises comes first.
    image_numbers = []
    if all(name in stored_set.columns for name in names):
        image_numbers = stored_set.image_numbers([str(row.label) for row in rows]).tolist()
    return {name: stored_set.column(name, image_numbers) for name in names}


def load_idf_corpus(idf: CaptionData | CaptionSet, reading: ReadOptions, tokenizer: str) -> CaptionSet:
    """Returns the corpus to take document frequencies from, tokenized with `tokenizer`."""
    if isinstance(idf, CaptionSet):
        if idf.tokenizer == tokenizer:
            return idf
        return idf.derived(_retokenize, tokenizer)

    table = read_table(idf, "idf", "references", reading.for_secondary_file())
    source = CaptionSource.from_table(table, "references", drop_absent_reference_columns(reading, table))
    images = merge_records(source)
    require_no_mixed_rows(source, images.image_indices)

    rows = [row for row in images.rows if row.captions]
    if len(rows) < MIN_SCORED_IMAGES:
        raise DataError(f"{source.name} has {len(rows)} captioned image(s), too few for document frequencies.")
    return CaptionSet([str(row.label) for row in rows], [row.captions for row in rows], tokenizer=tokenizer)


def _retokenize(data: CaptionSet, tokenizer: str) -> CaptionSet:
    return CaptionSet(data.ids, data.references, tokenizer=tokenizer, settings=data.settings)


def prepare_metrics(
    rewards: Mapping[str, Reward], data: CaptionSet, idf_corpus: CaptionSet | None, models: Models
) -> PreparedSet:
    """Prepares each metric on `data`. A metric that needs a corpus is prepared on `idf_corpus`, if there is one."""
    prepared: dict[str, PreparedReward] = {}
    if idf_corpus:
        prepared.update(prepare_set(idf_corpus, rewards_needing("corpus", rewards), models).rewards)

    remaining = {name: reward for name, reward in rewards.items() if name not in prepared}
    prepared.update(prepare_set(data, remaining, models).rewards)

    in_original_order = {name: prepared[name] for name in rewards}
    return PreparedSet(in_original_order, data)
