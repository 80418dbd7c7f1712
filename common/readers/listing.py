"""Looking into folders without regard to letter case, in which copies of a data set differ."""

import os
from collections import deque
from pathlib import Path

from capcritic.common.errors import DataError


def entries_of(folder: Path) -> dict[str, Path]:
    """A folder's entries by lower-cased name."""
    try:
        return {entry.name.lower(): entry for entry in sorted(folder.iterdir(), key=str)}
    except OSError as error:
        raise DataError(f"Cannot read {folder}: {error.strerror}.") from error


def visible_files(folder: Path) -> list[Path]:
    """In the folder and those below it, linked ones too, in order, less what is hidden. Broken links are among them."""

    def refuse(error: OSError) -> None:
        raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from error

    files: list[Path] = []
    roots, seen = deque([folder]), set[Path]()
    while roots:  # Links come last, so that a folder which is reached twice keeps its own name.
        for place, folders, names in os.walk(roots.popleft(), onerror=refuse):
            if (real := Path(place).resolve()) in seen:
                folders.clear()
                continue
            seen.add(real)
            folders[:] = sorted(name for name in folders if name[0] != ".")
            roots += filter(Path.is_symlink, (Path(place, name) for name in folders))
            files += (Path(place, name) for name in names if name[0] != ".")
    return sorted(files, key=str)
