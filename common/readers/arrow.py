"""Parquet and Arrow, as `datasets` and the Hub store them. Photos within them are streamed, and never all in memory."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from capcritic.common.errors import DataError, needs_extra
from capcritic.common.readers.lines import MAX_FILE_BYTES, MAX_RECORDS
from capcritic.common.readers.names import plain
from capcritic.common.readers.options import Reading
from capcritic.common.readers.rows import Embedded
from capcritic.common.readers.table import Table

if TYPE_CHECKING:
    import pyarrow

_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
ARROW_SIGNATURES = (_PARQUET, _ARROW_FILE, _ARROW_STREAM)
_ROWS_AT_ONCE = 128


def read_arrow(path: Path, reading: Reading) -> Table:
    """Reads a Parquet file, an Arrow file or an Arrow stream."""
    return table_of_batches(_batches(path), str(path), reading, path)


def table_of_batches(
    batches: Iterable["pyarrow.RecordBatch"], source: str, reading: Reading, file: Path | None = None
) -> Table:
    """Returns the batches' rows as a table. `file` is where embedded photos can be read again later."""
    fields: list[pyarrow.Field] = []
    cells_by_position: dict[int, list[Any]] = {}
    row_count = 0
    text_bytes = 0
    for batch in batches:
        fields = list(batch.schema)
        row_count += batch.num_rows
        for position, field in enumerate(fields):
            if _is_numeric_list(field.type) and not _may_be_kept(field.name, reading):
                continue
            array = batch.column(position)
            has_bytes = _holds_bytes(array.type)
            if not has_bytes:
                text_bytes += array.nbytes
            if row_count > MAX_RECORDS or text_bytes > MAX_FILE_BYTES:
                raise DataError(
                    f"{source} is past the limit of {MAX_RECORDS:,} rows or {MAX_FILE_BYTES >> 30} GiB of text."
                )

            try:
                cells = array.to_pylist()
            except (ValueError, OverflowError) as error:
                raise DataError(f"{source}: the column {field.name!r} is damaged ({error}).") from error
            if has_bytes:
                cells = [without_bytes(cell, file, field.name) for cell in cells]
            cells_by_position.setdefault(position, []).extend(cells)

    columns = []
    numeric_lists: dict[str, Sequence[Any]] = {}
    for position, field in enumerate(fields):
        if not _is_numeric_list(field.type):
            columns.append((field.name, cells_by_position[position]))
        elif reading.kept_columns:
            # A column that nobody asks for stays unread. It is here so that an error can list its name.
            numeric_lists[field.name] = cells_by_position.get(position) or [None] * row_count
    table = Table.of_columns(columns, source, lambda row: f"{source}, row {row}")
    return replace(table, hidden_columns=table.hidden_columns | numeric_lists)


def without_bytes(cell: Any, file: Path | None, column: str) -> Any:
    """The cell, with a note of where each photo is in place of the photo itself."""
    if isinstance(cell, list):
        return [without_bytes(each, file, column) for each in cell]
    if isinstance(cell, bytes):
        return Embedded(hashlib.sha256(cell).hexdigest(), None, file, column)
    if not isinstance(cell, Mapping):
        return cell
    if "bytes" not in cell:
        return {key: without_bytes(each, file, column) for key, each in cell.items()}
    if not isinstance(cell["bytes"], bytes):
        return cell.get("path")
    return Embedded(hashlib.sha256(cell["bytes"]).hexdigest(), cell.get("path") or None, file, column)


def photos_in(file: Path, column: str) -> Iterator[bytes]:
    def within(cell: object) -> Iterator[bytes]:
        if isinstance(cell, bytes):
            yield cell
        elif isinstance(cell, list | dict):
            for each in cell.values() if isinstance(cell, dict) else cell:
                yield from within(each)

    for batch in _batches(file, [column]):
        yield from within(batch.column(column).to_pylist())


def _batches(path: Path, columns: Sequence[str] | None = None) -> Iterator["pyarrow.RecordBatch"]:
    with needs_extra("tables"):
        import pyarrow
        from pyarrow import parquet

    try:
        # An open file, because pyarrow would take a name such as s3://x for a place to connect to.
        with path.open("rb") as file:
            start = file.read(8)
            file.seek(0)
            if start.startswith(_PARQUET):
                reader = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                if reader.metadata.num_rows > MAX_RECORDS:
                    raise DataError(f"{path} has more than the limit of {MAX_RECORDS:,} rows.")
                yield from reader.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False)
            elif start.startswith(_ARROW_FILE):
                opened = pyarrow.ipc.open_file(file)
                yield from map(_validated, map(opened.get_batch, range(opened.num_record_batches)))
            else:
                yield from map(_validated, pyarrow.ipc.open_stream(file))
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise DataError(f"{path} is a damaged or unfinished Parquet or Arrow file ({error}).") from error


def _validated(batch: "pyarrow.RecordBatch") -> "pyarrow.RecordBatch":
    batch.validate(full=True)  # Arrow trusts the offsets in a file, and bad ones would crash the process.
    return batch


def _leaves(kind: "pyarrow.DataType") -> list[str]:
    kind = getattr(kind, "storage_type", kind)
    return [leaf for at in range(kind.num_fields) for leaf in _leaves(kind.field(at).type)] or [str(kind)]


def _holds_bytes(kind: "pyarrow.DataType") -> bool:
    return any("binary" in leaf for leaf in _leaves(kind))


def _is_numeric_list(data_type: "pyarrow.DataType") -> bool:
    """Returns whether a column holds lists without any text, such as embeddings or token ids.

    These are skipped unless a reward asks for them: as Python numbers they take far more memory than all the captions.
    """
    if "list" not in str(getattr(data_type, "storage_type", data_type)):
        return False
    return not any("string" in leaf or "binary" in leaf or leaf == "null" for leaf in _leaves(data_type))


def _may_be_kept(column: str, reading: Reading) -> bool:
    """Returns whether a kept column is this column, or may be a path into it."""
    return any(plain(column) in plain(name) for name in reading.kept_columns)
