"""Lists the contents of folders."""

import os
from collections import deque
from pathlib import Path

from capcritic.common.errors import DataError


def list_entries(folder: Path) -> dict[str, Path]:
    """Returns a folder's entries by their names in lower case, because copies of a data set differ in letter case."""
    try:
        return {entry.name.lower(): entry for entry in sorted(folder.iterdir(), key=str)}
    except OSError as error:
        raise DataError(f"Cannot read {folder}: {error.strerror}.") from error


def visible_files(folder: Path) -> list[Path]:
    """Returns the files in a folder and its subfolders, sorted, without hidden files and hidden folders.

    Links to folders are followed, and broken links are returned as files.
    """
    files: list[Path] = []
    visited_folders: set[Path] = set()
    # Linked folders are walked last, so that a folder which is reached twice keeps its real name.
    roots = deque([folder])
    while roots:
        for parent, folder_names, file_names in os.walk(roots.popleft(), onerror=_raise_unreadable):
            real_parent = Path(parent).resolve()
            if real_parent in visited_folders:
                folder_names.clear()
                continue
            visited_folders.add(real_parent)

            # os.walk descends only into the names that stay in this list.
            folder_names[:] = sorted(name for name in folder_names if not name.startswith("."))
            subfolders = [Path(parent, name) for name in folder_names]
            roots.extend(subfolder for subfolder in subfolders if subfolder.is_symlink())
            files.extend(Path(parent, name) for name in file_names if not name.startswith("."))
    return sorted(files, key=str)


def _raise_unreadable(error: OSError) -> None:
    raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from error
