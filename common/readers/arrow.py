"""Parquet and Arrow, as `datasets` and the Hub store them. Photos within them are streamed, and never all in memory."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from capcritic.common.errors import DataError, needs_extra
from capcritic.common.readers.lines import MAX_FILE_BYTES, MAX_RECORDS
from capcritic.common.readers.rows import Embedded
from capcritic.common.readers.table import Table

if TYPE_CHECKING:
    import pyarrow

_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
ARROW_SIGNATURES = (_PARQUET, _ARROW_FILE, _ARROW_STREAM)
_ROWS_AT_ONCE = 128


def read_arrow(path: Path) -> Table:
    return table_of_batches(_batches(path), str(path), path)


def table_of_batches(batches: Iterable["pyarrow.RecordBatch"], source: str, file: Path | None = None) -> Table:
    names: list[str] = []
    columns: list[list[Any]] = []
    rows = text_bytes = 0
    for batch in batches:
        wanted = [at for at, field in enumerate(batch.schema) if _may_matter(field.type)]
        names, columns = [batch.schema.names[at] for at in wanted], columns or [[] for _ in wanted]
        rows += batch.num_rows
        for name, cells, array in zip(names, columns, map(batch.column, wanted), strict=True):
            has_bytes = _holds_bytes(array.type)
            text_bytes += 0 if has_bytes else array.nbytes
            if rows > MAX_RECORDS or text_bytes > MAX_FILE_BYTES:
                raise DataError(
                    f"{source} is past the limit of {MAX_RECORDS:,} rows or {MAX_FILE_BYTES >> 30} GiB of text."
                )
            try:
                values = array.to_pylist()
            except (ValueError, OverflowError) as error:
                raise DataError(f"{source}: the column {name!r} is damaged ({error}).") from error
            cells += [without_bytes(cell, file, name) for cell in values] if has_bytes else values
    return Table.of_columns(zip(names, columns, strict=True), source, lambda row: f"{source}, row {row}")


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


def _may_matter(kind: "pyarrow.DataType") -> bool:
    """Embeddings and token ids would take far more memory as Python's numbers than all the captions do."""
    return "list" not in str(getattr(kind, "storage_type", kind)) or any(
        "string" in leaf or "binary" in leaf or leaf == "null" for leaf in _leaves(kind)
    )
