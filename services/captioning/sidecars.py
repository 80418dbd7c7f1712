"""Writes each caption to a file beside its photo, as trainers of image generators expect."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from capcritic.common.errors import DataError, SettingError
from capcritic.common.files import write_atomically
from capcritic.embedder.images.files import check_image
from capcritic.services.captioning.results import PhotoCaption

SUFFIXES = (".txt", ".caption", ".json")
CUT_OFF_MARK = "\u2026"
"""An ellipsis, which ends a caption that was cut off in a file of plain text."""


class Sidecars:
    """A photo that has a sidecar file counts as done, whoever wrote that file."""

    def __init__(self, suffix: str) -> None:
        self._suffix = "." + suffix.lower().removeprefix(".")
        if self._suffix not in SUFFIXES:
            raise SettingError(f"--sidecar is one of {', '.join(SUFFIXES)}, and not {suffix!r}.")

    def remaining(self, paths: list[str]) -> list[str]:
        remaining = [path for path in paths if not os.path.lexists(self._sidecar_of(path))]
        photo_by_sidecar: dict[str, str] = {}
        for path in remaining:
            sidecar = str(self._sidecar_of(path))
            other = photo_by_sidecar.setdefault(sidecar, path)
            # A camera's raw file beside its JPEG cannot be read, so it will never get the sidecar.
            if other == path or not _is_readable(path):
                continue
            if _is_readable(other):
                raise DataError(f"{other} and {path} would both get {sidecar}. Rename one, or use --out.")
            photo_by_sidecar[sidecar] = path
        return remaining

    def write(self, captions: Sequence[PhotoCaption]) -> None:
        for caption in captions:
            sidecar = self._sidecar_of(caption.path)
            # Somebody may have written one while the job ran.
            if not os.path.lexists(sidecar):
                write_atomically(sidecar, f"{self._content(caption)}\n".encode(errors="replace"))

    def _sidecar_of(self, path: str) -> Path:
        return Path(path).with_suffix(self._suffix)

    def _content(self, caption: PhotoCaption) -> str:
        if self._suffix == ".json":
            return json.dumps(caption.as_columns(), ensure_ascii=False)
        return caption.text + CUT_OFF_MARK if caption.cut_off else caption.text


def _is_readable(path: str) -> bool:
    try:
        check_image(Path(path))
    except DataError:
        return False
    return True
