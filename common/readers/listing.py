"""Looking into folders without regard to letter case, in which copies of a data set differ."""

from pathlib import Path

from capcritic.common.errors import DataError


def entries_of(folder: Path) -> dict[str, Path]:
    """A folder's entries by lower-cased name."""
    try:
        return {entry.name.lower(): entry for entry in sorted(folder.iterdir(), key=str)}
    except OSError as error:
        raise DataError(f"Cannot read {folder}: {error.strerror}.") from error


def visible_files(folder: Path) -> list[Path]:
    """In the folder and those below it, in order, less what is hidden."""
    paths = (path for path in folder.rglob("*") if not any(part[0] == "." for part in path.relative_to(folder).parts))
    return sorted(paths, key=str)
