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


class JobRecord(BaseModel):
    """The content of a hidden file beside the output. It shows that capcritic wrote the output, and how."""

    format_version: int = 1
    settings: dict[str, Any]


class TableFile:
    """A table with a row for each photo. Rows are only ever added."""

    def __init__(self, path: Path, settings: dict[str, Any], is_scored: bool) -> None:
        self._path = path
        self._format = FORMAT_BY_SUFFIX[path.suffix.lower()]
        self._columns = ["image", "caption", "score", "cut_off"] if is_scored else ["image", "caption", "cut_off"]
        self._settings = settings
        self._record_path = path.with_name(f".{path.name}.job.json")
        if not self._is_empty():
            self._require_same_job()

    def remaining(self, paths: list[str]) -> list[str]:
        if self._is_empty():
            return paths
        done = set(self._read_images_and_mend_end())
        return [path for path in paths if self._image_cell(path) not in done]

    def write(self, captions: Sequence[PhotoCaption]) -> None:
        rows = [{"image": self._image_cell(caption.path), **caption.as_columns()} for caption in captions]
        if not rows:
            return
        content = self._format.format_rows(rows)
        if self._is_empty():
            write_json(self._record_path, JobRecord(settings=self._settings).model_dump())
            content = self._format.header(self._columns) + content

        with reporting_write_errors(self._path), self._path.open("ab") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())

    def _is_empty(self) -> bool:
        return not self._path.exists() or self._path.stat().st_size == 0

    def _image_cell(self, path: str) -> str:
        return photo_cell(path, self._path.parent)

    def _require_same_job(self) -> None:
        if not self._record_path.exists():
            raise StorageError(f"{self._path} exists, and capcritic did not write it. Move it, or give another name.")
        earlier = read_record(JobRecord, self._record_path).settings
        changes = [
            f"{name}: was {earlier.get(name)!r}, and is now {value!r}"
            for name, value in self._settings.items()
            if earlier.get(name) != value
        ]
        if changes:
            raise SettingError(
                f"{self._path} has captions from another command:{format_indented_list(changes)}\n"
                "Repeat that command to resume it, or give another --out."
            )

    def _read_images_and_mend_end(self) -> Iterator[str]:
        """Yields the image of each row. A last row that a crash cut short is removed."""
        with reporting_write_errors(self._path), self._path.open("rb+") as file:
            size = self._path.stat().st_size
            offset = 0
            line_number = 1
            for record in self._format.split_records(file):
                try:
                    if record.strip():
                        yield self._format.image_of(record.decode("utf-8-sig", "surrogateescape"), self._columns)
                except ValueError as error:
                    if not self._is_unfinished(record) or offset + len(record) < size:
                        message = f"{self._path}, line {line_number:,}, is not a row of captions: {error}."
                        raise StorageError(f"{message} Mend it or remove it, and run the command again.") from error
                    file.truncate(offset)
                    return
                offset += len(record)
                line_number += record.count(b"\n")

            if not record.endswith(b"\n"):  # An editor may have saved the file without its last line break.
                file.write(b"\n")

    def _is_unfinished(self, record: bytes) -> bool:
        """Returns whether a record that cannot be read is only the start of one row."""
        return not self._format.row_end.search(record)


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
