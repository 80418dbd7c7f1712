"""Finding the photos that a caption file names."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from capcritic.common.errors import DataError
from capcritic.common.matching import bare_name
from capcritic.common.readers.json_text import JSON_SUFFIXES, suffix_of
from capcritic.common.readers.listing import entries_of
from capcritic.common.readers.merging import location
from capcritic.common.readers.rows import Row, mentions_an_image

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
