"""Reads training data: captions with their photos and splits."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from capcritic.common.console import excerpt, say, say_with_warnings
from capcritic.common.dataset import Example, Split
from capcritic.common.errors import DataError, format_name_list
from capcritic.common.readers import read_parts, require_named_columns
from capcritic.common.readers.kept_columns import attach_kept_columns
from capcritic.common.readers.keys import KeyKind
from capcritic.common.readers.locating import locate_photos, unpack_photos
from capcritic.common.readers.merging import MergedImages, assign_image_ids, merge_records
from capcritic.common.readers.mixed_rows import require_no_mixed_rows
from capcritic.common.readers.options import DEFAULT_READ_OPTIONS, ReadOptions, format_option
from capcritic.common.readers.roles import format_column_examples, may_have_captions
from capcritic.common.readers.rows import SPLIT_NAMES, Row, standard_split
from capcritic.common.readers.source import CaptionSource, summarize_reference_counts
from capcritic.common.readers.table import Table


def read_examples(
    path: Path,
    images: Path | None = None,
    reading: ReadOptions = DEFAULT_READ_OPTIONS,
    cache: Path | None = None,
    in_place_of_captions: Sequence[str] = (),
) -> list[Example]:
    """Returns an example for each image of a caption file or folder, and prints what was read.

    `images` is the folder of the photos, if the captions do not say. Embedded photos are unpacked into `cache`.
    `in_place_of_captions` names columns that a reward reads. Data that has no other text is read as photos alone.
    """
    root = path if path.is_dir() else path.parent
    parts = read_parts(path, "training", reading)
    require_named_columns([part.table for part in parts], reading)
    is_photos_alone = bool(in_place_of_captions) and not reading.reference_columns
    if is_photos_alone:
        is_photos_alone = not any(may_have_captions(part.table, in_place_of_captions) for part in parts)

    rows: list[Row] = []
    photo_paths: list[Path] = []
    merged_parts: list[tuple[CaptionSource, MergedImages]] = []
    for table, file in parts:
        if len(parts) > 1 and table.splits and not _has_standard_split(table):
            say(f"{table.source}: the split {table.splits[0]!r} is not train, val or test, and is left out.")
            continue
        source, merged = _merge_table(table, root, reading, is_photos_alone)
        _report_part(source, merged)
        rows += merged.rows
        photo_paths += _find_photo_paths(merged.rows, file, root, images, cache)
        if reading.kept_columns:
            merged_parts.append((source, merged))
    if not rows:
        raise DataError(f"{path} has no split that is named as train, val or test. Name the files to read.")

    assign_image_ids(rows, [photo_path.name for photo_path in photo_paths])
    attach_kept_columns(merged_parts, reading.kept_columns, reading.requires_kept_columns)
    split_kinds = _classify_splits(rows, path)
    examples = [
        Example(
            row.label,
            photo_path,
            tuple(row.captions),
            split_kinds[row.split],
            is_photo_only=is_photos_alone,
            columns=row.columns,
        )
        for row, photo_path in zip(rows, photo_paths, strict=True)
    ]

    two_splits_share_a_kind = len(set(split_kinds.values())) < len(split_kinds)
    return _make_ids_distinct(examples, rows) if two_splits_share_a_kind else examples


def _has_standard_split(table: Table) -> bool:
    return any(standard_split(split) for split in set(table.splits or ()) if split)


def _merge_table(
    table: Table, root: Path, reading: ReadOptions, is_photos_alone: bool
) -> tuple[CaptionSource, MergedImages]:
    source = CaptionSource.from_table(table, "training", reading, columns=[] if is_photos_alone else None)
    if source.keys.photos is None and source.keys.candidates[0].kind is KeyKind.POSITION:
        raise DataError(
            f"{table.source} does not say which photo a caption is of. It has:"
            f"{format_column_examples(table, list(table.columns))}\n"
            f"Name the column with {format_option('photo-column')}."
        )

    merged = merge_records(source, root=str(root.absolute()), keep_repeats=True)
    require_no_mixed_rows(source, merged.image_indices)
    return source, merged


def _report_part(source: CaptionSource, merged: MergedImages) -> None:
    if not source.columns:
        say(f"{source.name} has {len(merged.rows):,} photos and no captions.")
        return

    counts = summarize_reference_counts([row.captions for row in merged.rows])
    say_with_warnings(f"Read {source.describe(merged.id_key)}: {counts}.", *source.notes)

    first_captioned = next((row for row in merged.rows if row.captions), None)
    if first_captioned:
        say(f"  A reference of {first_captioned.label!r:.80}: {excerpt(first_captioned.captions[0])}")


def _find_photo_paths(rows: list[Row], file: Path, root: Path, images: Path | None, cache: Path | None) -> list[Path]:
    """Returns the path of each row's photo, which is in the cache if the photo is embedded."""
    located = iter(locate_photos([row for row in rows if not row.embedded], file, root, images))
    unpacked = iter(unpack_photos([row for row in rows if row.embedded], cache))
    return [next(unpacked) if row.embedded else next(located) for row in rows]


def _classify_splits(rows: list[Row], path: Path) -> dict[str | None, Split | None]:
    """Maps each split's name to train, val or test. Any other split maps to None, like images without a split."""
    first_rows = {row.split: row for row in reversed(rows)}
    kinds = {name: standard_split(name) if name else None for name in first_rows}
    unknown_names = [name for name, kind in kinds.items() if name and not kind]
    if not unknown_names:
        return kinds

    for name in unknown_names:
        similar_names = get_close_matches(name, SPLIT_NAMES, n=1, cutoff=0.75)
        if similar_names:
            place = first_rows[name].place
            raise DataError(f"{place}: 'split': there is no split {name!r}. Did you mean '{similar_names[0]}'?")
    if "train" not in kinds.values():
        raise DataError(
            f"{path} has the splits {format_name_list(unknown_names)}. For training, name them train, val and test."
        )
    say(f"{path}: only train, val and test are used, and not {format_name_list(unknown_names)}.")
    return kinds


def _make_ids_distinct(examples: list[Example], rows: list[Row]) -> list[Example]:
    """Puts the split's name before each id that repeats.

    For example, test_a and test_b may both number their images from 0.
    """
    id_counts = Counter((example.split, str(example.image_id)) for example in examples)
    distinct_examples = []
    for example, row in zip(examples, rows, strict=True):
        if id_counts[example.split, str(example.image_id)] > 1:
            example = replace(example, image_id=f"{row.split}/{example.image_id}")
        distinct_examples.append(example)
    return distinct_examples
