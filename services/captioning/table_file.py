"""Appends captions to a JSONL or CSV file, in such a way that the job can be killed at any time and resumed."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel

from capcritic.common.errors import SettingError, StorageError, format_indented_list
from capcritic.common.files import read_record, reporting_write_errors, write_json
from capcritic.services.captioning.results import PhotoCaption
from capcritic.services.captioning.table_formats import FORMAT_BY_SUFFIX
from capcritic.services.report.spreadsheet import photo_cell


class PendingWrite(BaseModel):
    """Rows that are being appended. If a crash cuts them short, the next start writes the rest."""

    offset: int
    content_in_hex: str


class JobRecord(BaseModel):
    """The content of a hidden file beside the output. It shows that capcritic wrote the output, and how."""

    format_version: int = 1
    settings: dict[str, Any]
    pending: PendingWrite | None = None


class TableFile:
    """A table with a row for each photo. Bytes are only ever added to it."""

    def __init__(self, path: Path, settings: dict[str, Any], is_scored: bool) -> None:
        self._path = path
        self._format = FORMAT_BY_SUFFIX[path.suffix.lower()]
        self._columns = ["image", "caption", "score", "cut_off"] if is_scored else ["image", "caption", "cut_off"]
        self._settings = settings
        self._record_path = path.with_name(f".{path.name}.job.json")
        if self._size():
            record = self._read_record_of_same_job()
            if record.pending:
                self._finish_write(record.pending)

    def remaining(self, paths: list[str]) -> list[str]:
        if not self._size():
            return paths
        try:
            with self._path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
                done = set(self._format.read_images(file, self._columns))
        except (OSError, ValueError) as error:
            raise StorageError(f"Cannot go on with {self._path}: {error}. Mend it, and try again.") from error
        return [path for path in paths if photo_cell(path, self._path.parent) not in done]

    def write(self, captions: Sequence[PhotoCaption]) -> None:
        rows = [{"image": photo_cell(caption.path, self._path.parent), **caption.as_columns()} for caption in captions]
        if not rows:
            return
        offset = self._size()
        content = self._format.format_rows(rows)
        if offset == 0:
            content = self._format.header(self._columns) + content
        elif self._read_from(offset - 1) not in (b"\n", b"\r"):  # An editor may have dropped the last line break.
            content = b"\n" + content

        self._write_record(PendingWrite(offset=offset, content_in_hex=content.hex()))
        self._append(content)
        self._write_record(pending=None)

    def _finish_write(self, pending: PendingWrite) -> None:
        """Writes what a crash left unwritten, unless somebody has changed the end of the file since."""
        content = bytes.fromhex(pending.content_in_hex)
        written = self._read_from(pending.offset)
        if written and content.startswith(written):
            self._append(content[len(written) :])
        self._write_record(pending=None)

    def _size(self) -> int:
        return self._path.stat().st_size if self._path.exists() else 0

    def _read_from(self, offset: int) -> bytes:
        with reporting_write_errors(self._path), self._path.open("rb") as file:
            file.seek(offset)
            return file.read()

    def _append(self, content: bytes) -> None:
        with reporting_write_errors(self._path), self._path.open("ab") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())

    def _write_record(self, pending: PendingWrite | None) -> None:
        write_json(self._record_path, JobRecord(settings=self._settings, pending=pending).model_dump())

    def _read_record_of_same_job(self) -> JobRecord:
        """Raises an error unless capcritic wrote the table, and with these settings."""
        if not self._record_path.exists():
            raise StorageError(f"{self._path} exists, and capcritic did not write it. Move it, or give another name.")
        record = read_record(JobRecord, self._record_path)
        changes = [
            f"{name}: was {record.settings.get(name)!r}, and is now {value!r}"
            for name, value in self._settings.items()
            if record.settings.get(name) != value
        ]
        if changes:
            raise SettingError(
                f"{self._path} has captions from another command:{format_indented_list(changes)}\n"
                "Repeat that command to resume it, or give another --out."
            )
        return record


@contextmanager
def table_file(path: Path, settings: dict[str, Any], is_scored: bool) -> Iterator[TableFile]:
    """Yields the table, and locks it. `settings` are all that shapes a caption, which a resumed job must repeat."""
    if path.suffix.lower() not in FORMAT_BY_SUFFIX or path.is_dir():
        raise SettingError(f"--out is a .jsonl or .csv file, and not {path}. For a JSON list, use --json.")

    lock = FileLock(path.with_name(f".{path.name}.lock"))
    with reporting_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout as error:
            raise StorageError(f"Another process is writing {path}.") from error
    try:
        yield TableFile(path, settings, is_scored)
    finally:
        lock.release()
