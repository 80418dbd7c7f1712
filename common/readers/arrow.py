"""Reads Parquet and Arrow, as `datasets` and the Hub store them. Embedded photos are never all in memory at once."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from capcritic.common.errors import DataError, needs_extra
from capcritic.common.readers.lines import MAX_FILE_BYTES, MAX_RECORDS
from capcritic.common.readers.names import normalize_column_name
from capcritic.common.readers.options import ReadOptions
from capcritic.common.readers.rows import EmbeddedPhoto
from capcritic.common.readers.table import Columns, Table

if TYPE_CHECKING:
    import pyarrow

_PARQUET_SIGNATURE = b"PAR1"
_ARROW_FILE_SIGNATURE = b"ARROW1"
_ARROW_STREAM_SIGNATURE = b"\xff\xff\xff\xff"
ARROW_SIGNATURES = (_PARQUET_SIGNATURE, _ARROW_FILE_SIGNATURE, _ARROW_STREAM_SIGNATURE)
_ROWS_PER_BATCH = 128


def read_arrow(path: Path, reading: ReadOptions) -> Table:
    """Reads a Parquet file, an Arrow file or an Arrow stream."""
    return table_from_batches(_read_batches(path), str(path), reading, file=path)


def table_from_batches(
    batches: Iterable["pyarrow.RecordBatch"], source: str, reading: ReadOptions, file: Path | None = None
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
                cells = [replace_photo_bytes(cell, file, field.name) for cell in cells]
            cells_by_position.setdefault(position, []).extend(cells)

    columns = []
    numeric_lists: Columns = {}
    for position, field in enumerate(fields):
        if not _is_numeric_list(field.type):
            columns.append((field.name, cells_by_position[position]))
        elif reading.kept_columns:
            # A column that nobody asks for stays unread. It is here so that an error can list its name.
            numeric_lists[field.name] = cells_by_position.get(position) or [None] * row_count
    table = Table.from_columns(columns, source, lambda row: f"{source}, row {row}")
    return replace(table, hidden_columns=table.hidden_columns | numeric_lists)


def replace_photo_bytes(cell: Any, file: Path | None, column: str) -> Any:
    """Returns the cell with an `EmbeddedPhoto` in place of each photo's bytes."""
    if isinstance(cell, list):
        return [replace_photo_bytes(item, file, column) for item in cell]
    if isinstance(cell, bytes):
        return EmbeddedPhoto(hashlib.sha256(cell).hexdigest(), name=None, file=file, column=column)
    if not isinstance(cell, Mapping):
        return cell
    if "bytes" not in cell:
        return {key: replace_photo_bytes(item, file, column) for key, item in cell.items()}

    # `datasets` stores an image as {"bytes": ..., "path": ...}, either of which may be None.
    if not isinstance(cell["bytes"], bytes):
        return cell.get("path")
    digest = hashlib.sha256(cell["bytes"]).hexdigest()
    return EmbeddedPhoto(digest, name=cell.get("path") or None, file=file, column=column)


def iter_column_photos(file: Path, column: str) -> Iterator[bytes]:
    """Yields the bytes of each photo in one column of a file."""
    for batch in _read_batches(file, [column]):
        yield from _iter_bytes(batch.column(column).to_pylist())


def _iter_bytes(value: object) -> Iterator[bytes]:
    if isinstance(value, bytes):
        yield value
    elif isinstance(value, dict):
        yield from _iter_bytes(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _iter_bytes(item)


def _read_batches(path: Path, columns: Sequence[str] | None = None) -> Iterator["pyarrow.RecordBatch"]:
    """Yields a file's record batches. Only Parquet can skip the columns that are not in `columns`."""
    with needs_extra("tables"):
        import pyarrow
        from pyarrow import parquet

    try:
        # pyarrow gets an open file, because it would take a name such as s3://x for a place to connect to.
        with path.open("rb") as file:
            signature = file.read(8)
            file.seek(0)
            if signature.startswith(_PARQUET_SIGNATURE):
                parquet_file = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                if parquet_file.metadata.num_rows > MAX_RECORDS:
                    raise DataError(f"{path} has more than the limit of {MAX_RECORDS:,} rows.")
                yield from parquet_file.iter_batches(_ROWS_PER_BATCH, columns=columns, use_threads=False)
            elif signature.startswith(_ARROW_FILE_SIGNATURE):
                arrow_file = pyarrow.ipc.open_file(file)
                for number in range(arrow_file.num_record_batches):
                    yield _validate(arrow_file.get_batch(number))
            else:
                for batch in pyarrow.ipc.open_stream(file):
                    yield _validate(batch)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise DataError(f"{path} is a damaged or unfinished Parquet or Arrow file ({error}).") from error


def _validate(batch: "pyarrow.RecordBatch") -> "pyarrow.RecordBatch":
    batch.validate(full=True)  # Arrow trusts the offsets in a file, and bad offsets would crash the process.
    return batch


def _leaf_type_names(data_type: "pyarrow.DataType") -> list[str]:
    """Returns the names of the primitive types inside a type, which may be nested or an extension type."""
    data_type = getattr(data_type, "storage_type", data_type)
    names: list[str] = []
    for position in range(data_type.num_fields):
        names += _leaf_type_names(data_type.field(position).type)
    return names or [str(data_type)]


def _holds_bytes(data_type: "pyarrow.DataType") -> bool:
    return any("binary" in name for name in _leaf_type_names(data_type))


def _is_numeric_list(data_type: "pyarrow.DataType") -> bool:
    """Returns whether a column holds lists without any text, such as embeddings or token ids.

    Such columns are skipped unless a reward asks for them, because as Python numbers they take far more memory than all
    the captions.
    """
    if "list" not in str(getattr(data_type, "storage_type", data_type)):
        return False
    return not any("string" in name or "binary" in name or name == "null" for name in _leaf_type_names(data_type))


def _may_be_kept(column: str, reading: ReadOptions) -> bool:
    """Returns whether a reward may have asked for this column, by its name or by a path into it."""
    return any(normalize_column_name(column) in normalize_column_name(name) for name in reading.kept_columns)
