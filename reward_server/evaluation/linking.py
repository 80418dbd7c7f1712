"""Which column of the predictions, and which of the references, name the same images."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from capcritic.common.errors import DataError, bulleted
from capcritic.common.matching import match_names
from capcritic.common.readers.kept_columns import attach_kept_columns
from capcritic.common.readers.keys import Key, Kind, positions
from capcritic.common.readers.merging import Images, is_grouped, merge_records
from capcritic.common.readers.names import names_a_counter, plain
from capcritic.common.readers.options import option
from capcritic.common.readers.rows import split_named
from capcritic.common.readers.source import Source
from capcritic.common.readers.table import KEY

_OF_IMAGES = (Kind.FILE, Kind.IMAGE_ID)


class References:
    """Its records are merged once for each way that they may be, so that all systems get the very same rows."""

    def __init__(self, source: Source, kept_columns: Sequence[str] = ()) -> None:
        self.source = source
        self._kept_columns = kept_columns
        self._merged: dict[Key | None, Images] = {}

    def images(self, key: Key) -> Images:
        by = None if is_grouped(self.source) else key
        if by not in self._merged:
            self._merged[by] = merge_records(self.source, by)
            attach_kept_columns([(self.source, self._merged[by])], self._kept_columns)
        return self._merged[by]


@dataclass(frozen=True)
class Link:
    predictions: Source
    ours: Key
    theirs: Key
    images: Images
    found: Sequence[int | None]
    """For each record of the predictions, its place in `images.rows`."""
    exact: bool = True
    """The names were equal as they are written."""

    @cached_property
    def count(self) -> int:
        return len(self.found) - self.found.count(None)

    @cached_property
    def is_one_to_one(self) -> bool:
        """No image gets two different predictions."""
        firsts: dict[int, list[str]] = {}
        pairs = zip(self.found, self.predictions.captions, strict=True)
        return all(firsts.setdefault(at, texts) == texts for at, texts in pairs if at is not None)

    @property
    def is_by_row_number(self) -> bool:
        keys = (self.ours, self.theirs)
        return (
            any(map(_numbers_rows, keys))
            or all(key.counts_rows for key in keys)
            or any(key.counts_rows and key.kind not in _OF_IMAGES for key in keys)
        )

    def contradicts(self, other: "Link") -> bool:
        """Whether it gives some prediction other references."""
        return any(
            first is not None
            and second is not None
            and self.images.rows[first].captions != other.images.rows[second].captions
            for first, second in zip(self.found, other.found, strict=True)
        )


def link_up(predictions: Source, references: References, split: str | None) -> Link:
    if predictions.table is references.source.table:
        return _within_one_table(predictions, references)
    links: list[Link] = []
    for ours in predictions.keys.all:
        for theirs in _in_order_for(ours, references.source):
            if link := _link(predictions, ours, references, theirs, split):
                links.append(link)
                # As in COCO's and Karpathy's files, where the other ids of the references mean something else.
                if link.exact and link.count == len(link.found) and _are_of_one_sort(ours, theirs):
                    break
    if not links:
        raise _nothing_to_pair_by(predictions, references.source)
    links = [link for link in links if not _gives_way(link, links)]
    most = max(link.count for link in links)
    links = [link for link in links if link.count >= most / 2]
    best = max(links, key=lambda link: (link.is_one_to_one, link.count))
    if rivals := [link for link in links if link is not best and link.is_one_to_one and link.contradicts(best)]:
        ways = [
            f"{link.ours} with {link.theirs}, such as {_example(link)!r:.80}: {link.count:,} match"
            for link in (best, *rivals)
        ]
        raise DataError(
            f"{predictions.name} and {references.source.name} can be paired in ways that contradict each other:"
            f"{bulleted(ways)}\nSay which column names the image with {option('id-column')}, twice if the files differ."
        )
    return best


def _within_one_table(predictions: Source, references: References) -> Link:
    """Each record brings its own references. An id says only which records are of one image."""
    keys = references.source.keys.all
    named = [key for key in keys if key.kind is not Kind.UNNAMED and not _numbers_rows(key) and None not in key.values]
    links = []
    for key in keys[:1] if is_grouped(references.source) else named or [*keys, positions(len(predictions.table))]:
        images = references.images(key)
        links.append(Link(predictions, images.named_by, images.named_by, images, images.owners))
        if links[-1].is_one_to_one:
            return links[-1]
    return links[0]


def _in_order_for(ours: Key, references: Source) -> list[Key]:
    return sorted(
        references.keys.all, key=lambda theirs: (plain(theirs.name) != plain(ours.name), theirs.kind is not ours.kind)
    )


def _are_of_one_sort(ours: Key, theirs: Key) -> bool:
    return ours.kind is theirs.kind and ours.kind in _OF_IMAGES


def _numbers_rows(key: Key) -> bool:
    return key.kind is Kind.POSITION or (key.kind is Kind.ID and names_a_counter(key.name))


def _link(predictions: Source, ours: Key, references: References, theirs: Key, split: str | None) -> Link | None:
    source = references.source
    if not is_grouped(source) and None in theirs.values:
        return None
    images = references.images(theirs)
    wanted = split and split_named(split)
    only_numbers = [_numbers_rows(key) and key.counts_rows for key in (ours, theirs)]
    if any(only_numbers):
        # Row numbers mean nothing beside real ids, which they may equal by chance.
        other = theirs if only_numbers[0] else ours
        if all(only_numbers):
            return _by_position(predictions, ours, theirs, images, wanted)
        is_an_index = other.name == KEY and Kind.POSITION not in (ours.kind, theirs.kind)
        if not (is_an_index or _numbers_rows(other) or (other.counts_rows and str(other.values[0]) == "0")):
            return None
        if Kind.POSITION in (ours.kind, theirs.kind):
            return _by_position(predictions, ours, theirs, images, wanted) if other.counts_rows else None
    known: dict[str, int | None] = {}
    for value, owner in dict.fromkeys(zip(theirs.values, images.owners, strict=True)):
        if value is not None and (not wanted or images.rows[owner].split == wanted):
            name = str(value)
            known[name] = owner if known.get(name, owner) == owner else None  # Two images' name matches neither.
    if theirs.kind not in _OF_IMAGES and len(known) > len(images.rows) and plain(theirs.name) != plain(ours.name):
        return None  # These are ids of captions.
    matches = match_names([None if value is None else str(value) for value in ours.values], known)
    return Link(predictions, ours, theirs, images, matches.found, matches.by_id)


def _by_position(predictions: Source, ours: Key, theirs: Key, images: Images, split: str | None) -> Link | None:
    owners = [owner for owner in images.owners if not split or images.rows[owner].split == split]
    # Where the references say which image each is of, their order means nothing, unless the files share a numbering.
    if images.named_by is not theirs and plain(ours.name) != plain(theirs.name):
        return None
    return Link(predictions, ours, theirs, images, owners) if len(owners) == len(ours.values) else None


def _gives_way(link: Link, links: Sequence[Link]) -> bool:
    """Row numbers match whatever the order of the images, so they count only where nothing else names those."""
    if not link.is_by_row_number:
        return False
    others = [other for other in links if not other.is_by_row_number]
    if _numbers_rows(link.ours) or _numbers_rows(link.theirs):
        return any(other.count or _are_of_one_sort(other.ours, other.theirs) for other in others)
    others = [other for other in others if other.ours is not link.ours and other.theirs is not link.theirs]
    return any(other.count >= link.count / 2 or _are_of_one_sort(other.ours, other.theirs) for other in others)


def _example(link: Link) -> object:
    return next(value for value, at in zip(link.ours.values, link.found, strict=True) if at is not None)


def _nothing_to_pair_by(predictions: Source, references: Source) -> DataError:
    sides = (predictions, references)
    are_plain = [all(_numbers_rows(key) for key in side.keys.all) for side in sides]
    if all(are_plain):
        return DataError(
            f"There are {len(predictions.table):,} predictions and {len(references.table):,} lists of references, and "
            f"no ids. Give one list of references for each prediction, or name a column with {option('id-column')}."
        )
    has = [
        f"{side.name} has {', '.join(f'{key}, such as {key.values[0]!r:.60}' for key in side.keys.all)}"
        for side in sides
    ]
    start = "A plain list of captions has no ids." if any(are_plain) else "No column of ids is in both."
    return DataError(
        f"{start} Give predictions and references both without ids, or both with:{bulleted(has)}\n"
        f"To name a column of ids, give {option('id-column')}."
    )
