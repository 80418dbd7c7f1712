"""Writes each caption to a file beside its photo, as trainers of image generators expect."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from capcritic.common.errors import DataError, SettingError
from capcritic.common.files import write_atomically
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
        photo_by_sidecar: dict[str, str] = {}
        for path in paths:
            sidecar = str(self._sidecar_of(path))
            other = photo_by_sidecar.setdefault(sidecar, path)
            if other != path:
                raise DataError(f"{other} and {path} would both get {sidecar}. Rename one, or use --out.")
        return [path for sidecar, path in photo_by_sidecar.items() if not os.path.lexists(sidecar)]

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
