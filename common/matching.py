"""Telling which images of two lists are the same, when one has ids and the other file names, say."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

IMAGE_SUFFIX = r"\.(?i:jpe?g|jfif|png|webp|avif|hei[cf]|bmp|gif|tiff?|ppm)"
# Captions of sounds and videos are scored in the same way.
MEDIA_SUFFIX = rf"(?:{IMAGE_SUFFIX}|\.(?i:dcm|wav|flac|mp[34]|m4a|ogg|avi|mkv|mov|webm))"
_SUFFIX = re.compile(rf"(?:{MEDIA_SUFFIX}|\.np[yz])$")
_PADDING = re.compile(r"^(?:coco_(?:(?:train|val|test)\d{4}_)?)?0*(?=\d+$)")

# Label Studio puts eight random digits before the name of an uploaded file, and serves a local one by a query.
_LABEL_STUDIOS_PREFIX = re.compile(r"data/(?:upload/\d+/[0-9a-f]{8}-|local-files/\?d=)")


class Names(NamedTuple):
    image_id: str
    file: str
    """The id again, if there is no file."""


class Matches(NamedTuple):
    found: list[int | None]
    """For each wanted image, its position among the known ones."""
    by_id: bool


def bare_name(name: str) -> str:
    """Without folders, suffix, letter case or a number's padding: COCO_val2014_000000000042.jpg gives 42."""
    path = _path(name)
    if "data/" in path:
        path = _LABEL_STUDIOS_PREFIX.sub("", path)
    return _PADDING.sub("", _SUFFIX.sub("", _SUFFIX.sub("", path.rpartition("/")[2])))


def _path(name: str) -> str:
    return name.strip().replace("\\", "/").removeprefix("./").lower()


_Key = Callable[[Names], str]
_WAYS: list[tuple[_Key, _Key]] = [
    (lambda wanted: wanted.image_id, lambda known: known.image_id),
    (lambda wanted: _path(wanted.file), lambda known: _path(known.file)),
    (lambda wanted: bare_name(wanted.file), lambda known: bare_name(known.file)),
    (lambda wanted: bare_name(wanted.image_id), lambda known: bare_name(known.image_id)),
    (lambda wanted: bare_name(wanted.file), lambda known: bare_name(known.image_id)),
    (lambda wanted: bare_name(wanted.image_id), lambda known: bare_name(known.file)),
]


def match_images(wanted: Sequence[Names], known: Sequence[Names]) -> Matches:
    """All in one way, the first that matches most, so that an unknown id is not taken for some other file's name."""
    best: Matches | None = None
    for way, (wanted_key, known_key) in enumerate(_WAYS):
        positions: dict[str, int | None] = {}
        for position, key in enumerate(map(known_key, known)):
            positions[key] = None if key in positions else position  # A name that two images share matches neither.
        found = [positions.get(wanted_key(names)) for names in wanted]
        if best is None or found.count(None) < best.found.count(None):
            best = Matches(found, by_id=way == 0)
        if None not in best.found:
            break
    assert best is not None
    return best


class IdsByFile:
    """Finds an image's id from its photo's path, as `match_images` would, for one path at a time."""

    def __init__(self, known: Sequence[Names]) -> None:
        self._by_path = {_path(names.file): names.image_id for names in known}
        self._by_bare_name: dict[str, str | None] = {}
        for names in known:
            name = bare_name(names.file)
            self._by_bare_name[name] = None if name in self._by_bare_name else names.image_id

    def get(self, path: str) -> str | None:
        return self._by_path.get(_path(path)) or self._by_bare_name.get(bare_name(path))


def match_names(wanted: Sequence[str | None], known: Mapping[str, int | None]) -> Matches:
    """As `match_images`, for images with one name each. `known` gives the number to answer with."""
    best = Matches([None if name is None else known.get(name) for name in wanted], by_id=True)
    for spell in (_path, bare_name):
        if None not in best.found:
            break
        numbers: dict[str, int | None] = {}
        for name, number in zip(map(spell, known), known.values(), strict=True):
            numbers[name] = number if numbers.get(name, number) == number else None
        found = [None if name is None else numbers.get(spell(name)) for name in wanted]
        if found.count(None) < best.found.count(None):
            best = Matches(found, by_id=False)
    return best
