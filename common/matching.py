"""Matches the images of two lists that may name them differently, such as one by id and the other by file name."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

IMAGE_SUFFIX = r"\.(?i:jpe?g|jfif|png|webp|avif|hei[cf]|bmp|gif|tiff?|ppm)"
"""A regular expression for the file extension of an image."""

MEDIA_SUFFIX = rf"(?:{IMAGE_SUFFIX}|\.(?i:dcm|wav|flac|mp[34]|m4a|ogg|avi|mkv|mov|webm))"
"""A regular expression for the file extension of an image, a sound or a video.

Captions of sounds and videos are scored in the same way as captions of images.
"""

_MEDIA_OR_FEATURES_SUFFIX = re.compile(rf"(?:{MEDIA_SUFFIX}|\.np[yz])$")
# The leading zeros of a name that is a number, and COCO's prefix before them.
_NUMBER_PADDING = re.compile(r"^(?:coco_(?:(?:train|val|test)\d{4}_)?)?0*(?=\d+$)")
# Label Studio puts eight random hex digits before the name of an uploaded file, and names a local file in a URL query.
_LABEL_STUDIO_PREFIX = re.compile(r"data/(?:upload/\d+/[0-9a-f]{8}-|local-files/\?d=)")


class ImageNames(NamedTuple):
    """The two names by which an image can be matched."""

    image_id: str
    file: str
    """The image's path, or its id again if it has no file."""


class ImageMatches(NamedTuple):
    """The result of looking up a list of images among known images."""

    positions: list[int | None]
    """The position among the known images of each image that was looked up, or None where there is no match."""
    by_id: bool
    """Whether the names matched exactly, without any normalisation."""


def normalized_stem(name: str) -> str:
    """Reduces an image's name to its lower-case stem, without a number's padding.

    For example, `val/COCO_val2014_000000000042.jpg` gives `42`.
    """
    path = _normalize_path(name)
    if "data/" in path:
        path = _LABEL_STUDIO_PREFIX.sub("", path)
    file_name = path.rpartition("/")[2]

    # A name can have two suffixes, as `dog.jpg.npy` has.
    stem = _MEDIA_OR_FEATURES_SUFFIX.sub("", file_name)
    stem = _MEDIA_OR_FEATURES_SUFFIX.sub("", stem)
    return _NUMBER_PADDING.sub("", stem)


def _normalize_path(name: str) -> str:
    return name.strip().replace("\\", "/").removeprefix("./").lower()


def _exact_id(names: ImageNames) -> str:
    return names.image_id


def _normalized_file(names: ImageNames) -> str:
    return _normalize_path(names.file)


def _bare_file(names: ImageNames) -> str:
    return normalized_stem(names.file)


def _bare_id(names: ImageNames) -> str:
    return normalized_stem(names.image_id)


class _Strategy(NamedTuple):
    """One way to match images. Two images match if their keys are equal."""

    query_key: Callable[[ImageNames], str]
    known_key: Callable[[ImageNames], str]


_BY_EXACT_ID = _Strategy(query_key=_exact_id, known_key=_exact_id)
_LOOSER_STRATEGIES = [
    _Strategy(query_key=_normalized_file, known_key=_normalized_file),
    _Strategy(query_key=_bare_file, known_key=_bare_file),
    _Strategy(query_key=_bare_id, known_key=_bare_id),
    _Strategy(query_key=_bare_file, known_key=_bare_id),
    _Strategy(query_key=_bare_id, known_key=_bare_file),
]


def match_images(queries: Sequence[ImageNames], known: Sequence[ImageNames]) -> ImageMatches:
    """Finds each query among the known images, with the first strategy that matches the most queries.

    One strategy is used for all the queries, so that an unknown id is not mistaken for another image's file name.
    """
    best = ImageMatches(_look_up(queries, known, _BY_EXACT_ID), by_id=True)
    for strategy in _LOOSER_STRATEGIES:
        if None not in best.positions:
            break
        positions = _look_up(queries, known, strategy)
        if positions.count(None) < best.positions.count(None):
            best = ImageMatches(positions, by_id=False)
    return best


def _look_up(queries: Sequence[ImageNames], known: Sequence[ImageNames], strategy: _Strategy) -> list[int | None]:
    position_by_key: dict[str, int | None] = {}
    for position, key in enumerate(map(strategy.known_key, known)):
        # A key that two images share is ambiguous, so it matches neither.
        position_by_key[key] = None if key in position_by_key else position
    return [position_by_key.get(key) for key in map(strategy.query_key, queries)]


class ImageIdIndex:
    """An index that finds an image's id from its photo's path, for one path at a time."""

    def __init__(self, known: Sequence[ImageNames]) -> None:
        self._id_by_path = {_normalize_path(names.file): names.image_id for names in known}
        self._id_by_bare_name: dict[str, str | None] = {}
        for names in known:
            name = normalized_stem(names.file)
            is_ambiguous = name in self._id_by_bare_name
            self._id_by_bare_name[name] = None if is_ambiguous else names.image_id

    def get(self, path: str) -> str | None:
        """Returns the id of the image with this path, or else with the same bare name, or None."""
        return self._id_by_path.get(_normalize_path(path)) or self._id_by_bare_name.get(normalized_stem(path))


def match_names(queries: Sequence[str | None], known: Mapping[str, int | None]) -> ImageMatches:
    """Finds each query among the known names, for images that have only one name each.

    Exact names, normalised paths and normalised stems are tried in turn, and the form that matches the most queries is
    used for all of them. `known` maps each known name to the position to report for it. A query that is None matches
    nothing.
    """
    exact_positions = [None if name is None else known.get(name) for name in queries]
    best = ImageMatches(exact_positions, by_id=True)

    for normalize in (_normalize_path, normalized_stem):
        if None not in best.positions:
            break

        position_by_key: dict[str, int | None] = {}
        for name, position in known.items():
            key = normalize(name)
            is_ambiguous = position_by_key.get(key, position) != position
            position_by_key[key] = None if is_ambiguous else position

        positions = [None if name is None else position_by_key.get(normalize(name)) for name in queries]
        if positions.count(None) < best.positions.count(None):
            best = ImageMatches(positions, by_id=False)
    return best
