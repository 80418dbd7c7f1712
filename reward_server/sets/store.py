"""Where reference sets are kept: the interface, and a folder."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from filelock import FileLock

from capcritic.common.errors import StorageError
from capcritic.common.files import write_atomically, writing
from capcritic.reward_server.sets.summary import DamagedSet, SetSummary, parse_summary

_is_a_summary = re.compile(r"[0-9a-f]{32}\.json").fullmatch


class SetStore(Protocol):
    """Several servers may share one. Any failure is a `StorageError`."""

    def put(self, summary: SetSummary, stored: bytes) -> None:
        """Once this returns, the set survives the death of any process."""

    def get(self, name: str) -> bytes | None: ...

    def names(self) -> set[str]: ...

    def summaries(self) -> list[SetSummary | DamagedSet]:
        """In the order of their names."""

    def delete(self, name: str) -> None: ...


class DiskStore:
    """`NAME.set` is the set, and `NAME.json` its summary. The summary is written last, and shows that it is there."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)

    def put(self, summary: SetSummary, stored: bytes) -> None:
        path = self._folder / summary.reference_set
        # Two writers of one set would share its draft file.
        with writing(self._folder), FileLock(self._folder / ".lock", timeout=60):
            write_atomically(path.with_suffix(".set"), stored)
            write_atomically(path.with_suffix(".json"), summary.model_dump_json().encode())

    def get(self, name: str) -> bytes | None:
        return self._read(self._folder / f"{name}.set") if name in self.names() else None

    def names(self) -> set[str]:
        try:
            return {path.stem for path in self._folder.iterdir() if _is_a_summary(path.name)}
        except FileNotFoundError:
            return set()
        except OSError as error:
            raise StorageError(f"Cannot read {self._folder}: {error.strerror}.") from error

    def summaries(self) -> list[SetSummary | DamagedSet]:
        return [*filter(None, map(self._summary, sorted(self.names())))]

    def delete(self, name: str) -> None:
        with writing(self._folder), FileLock(self._folder / ".lock", timeout=60):
            for suffix in (".json", ".set"):
                (self._folder / f"{name}{suffix}").unlink(missing_ok=True)

    def _summary(self, name: str) -> SetSummary | DamagedSet | None:
        try:
            stored = self._read(self._folder / f"{name}.json")
        except StorageError as error:
            return DamagedSet(reference_set=name, detail=str(error))
        return None if stored is None else parse_summary(name, stored)

    @staticmethod
    def _read(path: Path) -> bytes | None:
        try:
            with suppress(FileNotFoundError):  # Another server has just deleted it.
                return path.read_bytes()
        except OSError as error:
            raise StorageError(f"Cannot read {path}: {error.strerror}.") from error
        return None
