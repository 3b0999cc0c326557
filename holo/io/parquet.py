"""Read a Parquet file, or a directory of them, in chunks, and write an edited copy as one file."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from hashlib import sha256
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pandas.core.arrays.arrow import extension_types  # noqa: F401 (registers Period and Interval)

from holo.errors import InputError
from holo.io.arrow import ArrowFrame
from holo.io.base import BYTES_PER_CELL, ChunkedSource, ChunkWriter, compute_file_sha256
from holo.io.input_file import InputFile
from holo.io.parquet_directory import list_parquet_files, parse_partition_values
from holo.io.parquet_footer import restore_logical_types
from holo.table.dtypes import has_dictionary_overflow
from holo.table.table import CellEdits, check_column_count


class ParquetSource(ChunkedSource[ArrowFrame]):
    def __init__(self, file: InputFile) -> None:
        is_directory = file.path.is_dir()
        paths = list_parquet_files(file.path) if is_directory else [file.path]
        self.parts = [
            _ParquetPart(path, str(path), parse_partition_values(file.path, path))
            if is_directory
            else _ParquetPart(path, file.display_name, {})
            for path in paths
        ]
        super().__init__(file, _hash_directory(file.path, paths) if is_directory else None)
        # Spark's timestamps reach the year 9999, which would overflow as nanoseconds.
        self._int96_unit = "ns" if all(part.can_use_nanoseconds() for part in self.parts) else "us"
        schemas = [part.read_schema(self._int96_unit) for part in self.parts]
        try:
            self.schema = (
                pa.unify_schemas(schemas, promote_options="permissive") if is_directory else schemas[0]
            )
        except pa.ArrowException as error:
            raise InputError(
                f"The files in {self.display_name} are not one table ({error}). Give the path of one file."
            ) from None
        check_column_count(len(self.schema))

    def iterate_chunks(self, chunk_cells: int) -> Iterator[ArrowFrame]:
        row_count = sum(part.metadata.num_rows for part in self.parts)
        cell_count = max(
            row_count * len(self.schema), sum(part.byte_count for part in self.parts) // BYTES_PER_CELL
        )
        is_one_chunk = cell_count <= chunk_cells or not row_count
        chunk_rows = None if is_one_chunk else max(1, row_count * chunk_cells // cell_count)
        pending: list[pa.Table] = []
        first_row = pending_rows = 0
        for part in self.parts:
            for table in part.iterate_tables(self.schema, self._int96_unit, chunk_rows):
                if chunk_rows and pending_rows + len(table) > chunk_rows:
                    yield ArrowFrame(pa.concat_tables(pending), first_row)
                    pending, first_row, pending_rows = [], first_row + pending_rows, 0
                pending.append(table)
                pending_rows += len(table)
        yield ArrowFrame(pa.concat_tables(pending), first_row)

    @contextmanager
    def open_copy(self, path: Path) -> Iterator[ChunkWriter]:
        metadata = self.parts[0].metadata
        with pq.ParquetWriter(
            path,
            self.schema,
            compression=_get_compression(metadata),
            use_deprecated_int96_timestamps=any(part.int96_columns for part in self.parts),
            store_decimal_as_integer=any(
                column.logical_type.type == "DECIMAL" and column.physical_type.startswith("INT")
                for column in metadata.schema
            ),
        ) as file:
            yield partial(_append_chunk, file)
        if all(part.metadata.schema.equals(metadata.schema) for part in self.parts):
            restore_logical_types(self.parts[0].path, path)

    def get_typed_column(self, column: int) -> pa.ChunkedArray:
        return self.single_chunk.arrow_table.column(column)


class _ParquetPart:
    """One file of a table, with the constant columns that its directory names define."""

    def __init__(self, path: Path, display_name: str, partition_values: dict[str, str | None]) -> None:
        self.path, self.display_name, self.partition_values = path, display_name, partition_values
        with self._open_file("us") as file:
            self.metadata = file.metadata
            self.int96_columns = [column.path for column in file.schema if column.physical_type == "INT96"]
        row_groups = map(self.metadata.row_group, range(self.metadata.num_row_groups))
        self.byte_count = sum(group.total_byte_size for group in row_groups)

    def can_use_nanoseconds(self) -> bool:
        with self._open_file("us") as file:
            names = [path for path in self.int96_columns if path in file.schema_arrow.names]
            try:
                for batch in file.iter_batches(columns=names) if names else ():
                    batch.cast(pa.schema(dict.fromkeys(batch.schema.names, pa.timestamp("ns"))))
            except pa.ArrowInvalid:
                return False
        return True

    def read_schema(self, int96_unit: str) -> pa.Schema:
        with self._open_file(int96_unit) as file:
            schema = file.schema_arrow
        partition_fields = [
            pa.field(name, pa.string()) for name in self.partition_values if name not in schema.names
        ]
        return pa.schema([*schema, *partition_fields], schema.metadata)

    def iterate_tables(self, schema: pa.Schema, int96_unit: str, max_rows: int | None) -> Iterator[pa.Table]:
        """Yield the rows with the `schema` of the whole table. None for `max_rows` yields one table."""
        with self._open_file(int96_unit) as file:
            for table in map(pa.table, file.iter_batches(max_rows)) if max_rows else [file.read()]:
                columns = table.columns
                if table.column_names != schema.names:
                    columns = [
                        table[name]
                        if name in table.column_names
                        else pa.repeat(self.partition_values.get(name), len(table))
                        for name in schema.names
                    ]
                yield pa.Table.from_arrays(columns, schema=schema)

    @contextmanager
    def _open_file(self, int96_unit: str) -> Iterator[pq.ParquetFile]:
        try:
            # pre_buffer would retain every row group that has been read.
            options = {"buffer_size": 1 << 16, "pre_buffer": False, "coerce_int96_timestamp_unit": int96_unit}
            with pq.ParquetFile(self.path, **options) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(
                f"{self.display_name} is damaged or not Parquet ({cause}). Export it again."
            ) from None


def _append_chunk(file: pq.ParquetWriter, chunk: ArrowFrame, edits: CellEdits) -> None:
    """Write the edited chunk. A row group whose dictionary overflows its index type would be unreadable."""
    table = chunk.apply_edits(edits)
    has_overflow = any(map(has_dictionary_overflow, table.columns))
    for row_group in table.to_batches() if has_overflow else [table]:
        file.write(row_group)


def _hash_directory(directory: Path, paths: list[Path]) -> str:
    lines = (f"{compute_file_sha256(path)} {path.relative_to(directory).as_posix()}\n" for path in paths)
    return sha256("".join(lines).encode(errors="surrogateescape")).hexdigest()


def _get_compression(metadata: pq.FileMetaData) -> str:
    name = metadata.num_row_groups and metadata.num_columns and metadata.row_group(0).column(0).compression
    return name if name in ("GZIP", "BROTLI", "ZSTD", "LZ4") else "SNAPPY"
