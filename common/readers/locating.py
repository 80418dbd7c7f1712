"""Finding the photos that a caption file names, or copying those that are inside it into the cache."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from capcritic.common.console import progress
from capcritic.common.errors import DataError
from capcritic.common.files import writing
from capcritic.common.matching import bare_name
from capcritic.common.readers.arrow import photos_in
from capcritic.common.readers.json_text import JSON_SUFFIXES, suffix_of
from capcritic.common.readers.listing import entries_of
from capcritic.common.readers.merging import location
from capcritic.common.readers.rows import Row, mentions_an_image
from capcritic.common.readers.webdataset import is_a_shard, photos_in_shard

# The official Flickr8k archive has the misspelt one.
_USUAL_FOLDERS = ("images", "flicker8k_dataset", "flickr8k_dataset", "flickr30k_images", "flickr30k-images")


def locate_photos(rows: Sequence[Row], source: Path, root: Path, images: Path | None) -> list[Path]:
    """A path for each row, which need not exist. `source` is the caption file, and `root` the folder of its paths."""
    if images is not None and not images.is_dir():
        raise DataError(f"--images {images} is not a folder.")
    base = (images or root).absolute()
    written = [Path(location(row.image or str(row.image_id), "")) for row in rows]
    if images is None and suffix_of(source) in JSON_SUFFIXES and any((base / path).is_file() for path in written):
        return [base / path for path in written]

    # captions_val2017.json has its photos in val2017, which in COCO's own layout is beside the annotations folder.
    hints = re.findall(r"(?:train|val|test)[a-z0-9]*", source.stem.lower())
    beside = _subfolders([base.parent], [*hints, "images"]) if images is None and base.name == "annotations" else []
    below = _subfolders([base], [*hints, *_USUAL_FOLDERS]) + beside
    folders = [base, *below, *_subfolders(below, [*hints, *_USUAL_FOLDERS])]
    photos_in = cache(_photos_in)
    name_counts = Counter(path.name for path in written)

    def find(path: Path) -> Path:
        spellings = [path.name, path.name.lower(), *([] if mentions_an_image(path.name) else [bare_name(path.name)])]
        # Without its folders only if that cannot be another row's photo.
        for parent in (path.parent, *([Path()] if name_counts[path.name] == 1 else [])):
            for folder in folders:
                photos = photos_in(folder / parent)
                if found := next(filter(None, map(photos.get, spellings)), None):
                    return found
        return (below[0] if below and len(path.parts) == 1 else base) / path

    return [find(path) for path in written]


def _subfolders(folders: Iterable[Path], names: Sequence[str]) -> list[Path]:
    listings = [entries_of(folder) for folder in folders if folder.is_dir()]
    return [entries[name] for entries in listings for name in names if name in entries and entries[name].is_dir()]


def _photos_in(folder: Path) -> dict[str, Path]:
    """By exact name, by lower-cased name, and by the name without suffix or padding where only one photo has that."""
    photos = [path for path in sorted(folder.glob("*"), key=str) if mentions_an_image(path.name)]
    bare = [bare_name(path.name) for path in photos]
    counts = Counter(bare)
    return (
        {name: path for name, path in zip(bare, photos, strict=True) if counts[name] == 1}
        | {path.name.lower(): path for path in photos}
        | {path.name: path for path in photos}
    )


def unpack_photos(rows: Sequence[Row], cache: Path | None) -> list[Path]:
    """A path for each row. A photo's folder is named after its bytes, and the file as the user knows it."""
    paths: list[Path] = []
    wanted: dict[tuple[Path, str], dict[str, list[Path]]] = {}
    for row in rows:
        photo = row.embedded
        assert photo and photo.file and cache, "Training reads files, and has a cache."
        name = re.sub(r"[^\w.-]", "_", (photo.name or str(row.label)).rpartition("/")[2])[-60:].lstrip(".") or "photo"
        paths.append(cache.absolute() / "photos" / photo.digest[:2] / photo.digest[2:] / name)
        if not _holds(paths[-1], photo.digest):
            wanted.setdefault((photo.file, photo.column), {}).setdefault(photo.digest, []).append(paths[-1])
    with progress("Unpacking photos", sum(map(len, wanted.values()))) as advance:
        for (file, column), missing in wanted.items():
            for content in photos_in_shard(file) if is_a_shard(file) else photos_in(file, column):
                if targets := missing.pop(hashlib.sha256(content).hexdigest(), []):
                    advance(1, "")
                for path in targets:
                    _write(path, content)
            if missing:
                raise DataError(f"{file} changed while it was being read. Run the command again.")
    return paths


def _holds(path: Path, digest: str) -> bool:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest() == digest
    except OSError:
        return False


def _write(path: Path, content: bytes) -> None:
    """Not flushed to the disk, which would take most of the time: every start checks the bytes."""
    draft = path.with_name(f".{os.getpid()}.draft")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        draft.replace(path)
