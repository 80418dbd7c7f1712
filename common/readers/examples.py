"""Captions with their photos and splits, for training."""

from collections import Counter
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from capcritic.common.console import excerpt, say, tell
from capcritic.common.dataset import Example, Split
from capcritic.common.errors import DataError, listed
from capcritic.common.readers import read_parts, require_named_keys
from capcritic.common.readers.kept_columns import attach_kept_columns
from capcritic.common.readers.keys import Kind
from capcritic.common.readers.locating import locate_photos, unpack_photos
from capcritic.common.readers.merging import Images, merge_records, name_images
from capcritic.common.readers.mixed_rows import require_one_kind_of_row
from capcritic.common.readers.options import GUESSED, Reading, option
from capcritic.common.readers.roles import shown
from capcritic.common.readers.rows import SPLIT_NAMES, Row, kind_of_split
from capcritic.common.readers.source import Source, summary_of


def read_examples(
    path: Path, images: Path | None = None, reading: Reading = GUESSED, cache: Path | None = None
) -> list[Example]:
    """`images` is the folder of the photos, if the captions do not say. Embedded photos are unpacked into `cache`."""
    root = path if path.is_dir() else path.parent
    rows: list[Row] = []
    paths: list[Path] = []
    merged_parts: list[tuple[Source, Images]] = []
    parts = read_parts(path, "training", reading)
    require_named_keys([part.table for part in parts], reading)
    for table, file in parts:
        if table.splits and not any(map(kind_of_split, filter(None, {*table.splits}))) and len(parts) > 1:
            say(f"{table.source}: the split {table.splits[0]!r} is not train, val or test, and is left out.")
            continue
        source = Source.of(table, "training", reading)
        if source.keys.photos is None and source.keys.all[0].kind is Kind.POSITION:
            raise DataError(
                f"{table.source} does not say which photo a caption is of. It has:{shown(table, list(table.columns))}\n"
                f"Name the column with {option('photo-column')}."
            )
        merged = merge_records(source, root=str(root.absolute()), keep_repeats=True)
        require_one_kind_of_row(source, merged.owners)
        counts = summary_of([row.captions for row in merged.rows])
        tell(f"Read {source.described(merged.named_by)}: {counts}.", *source.notes)
        captioned = next((row for row in merged.rows if row.captions), None)
        if captioned:
            say(f"  A reference of {captioned.label!r:.80}: {excerpt(captioned.captions[0])}")
        located = iter(locate_photos([row for row in merged.rows if not row.embedded], file, root, images))
        unpacked = iter(unpack_photos([row for row in merged.rows if row.embedded], cache))
        rows += merged.rows
        if reading.kept_columns:
            merged_parts.append((source, merged))
        paths += [next(unpacked if row.embedded else located) for row in merged.rows]
    if not rows:
        raise DataError(f"{path} has no split that is named as train, val or test. Name the files to read.")
    name_images(rows, [photo.name for photo in paths])
    attach_kept_columns(merged_parts, reading.kept_columns)
    kinds = _kinds_of_splits(rows, path)
    examples = [
        Example(row.label, photo, tuple(row.captions), kinds[row.split], columns=row.columns)
        for row, photo in zip(rows, paths, strict=True)
    ]
    return _with_distinct_ids(examples, rows) if len(kinds) > len({*kinds.values()}) else examples


def _kinds_of_splits(rows: list[Row], path: Path) -> dict[str | None, Split | None]:
    """An image of a split that is none of the three is left out, as one without a split is."""
    firsts = {row.split: row for row in reversed(rows)}
    kinds = {name: kind_of_split(name) if name else None for name in firsts}
    others = [name for name, kind in kinds.items() if name and not kind]
    for name in others:
        if meant := get_close_matches(name, SPLIT_NAMES, 1, cutoff=0.75):
            raise DataError(f"{firsts[name].place}: 'split': there is no split {name!r}. Did you mean '{meant[0]}'?")
    if others and "train" not in kinds.values():
        raise DataError(f"{path} has the splits {listed(others)}. For training, name them train, val and test.")
    if others:
        say(f"{path}: only train, val and test are used, and not {listed(others)}.")
    return kinds


def _with_distinct_ids(examples: list[Example], rows: list[Row]) -> list[Example]:
    """Two splits of one kind, such as test_a and test_b, may each number their images from 0."""
    counts = Counter((example.split, str(example.image_id)) for example in examples)
    return [
        replace(example, image_id=f"{row.split}/{example.image_id}")
        if counts[example.split, str(example.image_id)] > 1
        else example
        for example, row in zip(examples, rows, strict=True)
    ]
