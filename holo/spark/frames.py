"""Spark DataFrames with row indices, and helpers that pass their rows to holo as Arrow chunks.

Inside Spark, columns have positional names, so that a user's column name is never parsed as an expression.
"""

import pickle
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pyspark.errors import PythonException
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.pandas.types import from_arrow_schema
from pyspark.sql.types import StructType

from holo.errors import InputError
from holo.io.arrow import ArrowFrame
from holo.io.base import BYTES_PER_CELL, FrameSource
from holo.io.dataframes import read_frame
from holo.table.table import Table

ROW_COLUMN = "row"
GROUP_COLUMN = "group"  # rows with the same value go to the same task
_CHUNK_CELLS = 1_500_000  # target size of a chunk
_ROW_OFFSET_BITS = 33  # low bits of `monotonically_increasing_id`; the high bits are the partition


@dataclass(frozen=True)
class Chunk:
    """The rows that a task processes at once."""

    row_indices: np.ndarray  # [rows], ascending indices in the whole table
    source: ArrowFrame

    @classmethod
    def from_arrow(cls, indexed_table: pa.Table, names: Sequence[str]) -> Self:
        """Wrap `indexed_table`, whose first columns are the row indices and then `names`."""
        cells = indexed_table.select(range(1, len(names) + 1)).rename_columns(list(names))
        return cls(indexed_table[ROW_COLUMN].to_numpy(), ArrowFrame(cells))

    @classmethod
    def from_shuffled(cls, indexed_table: pa.Table, names: Sequence[str]) -> Self:
        """Like `from_arrow`, but sort and deduplicate the rows first."""
        return cls.from_arrow(
            indexed_table.take(np.unique(indexed_table[ROW_COLUMN].to_numpy(), return_index=True)[1]), names
        )

    @property
    def table(self) -> Table:
        return self.source.table


@dataclass(frozen=True)
class IndexedFrame:
    """A DataFrame with a contiguous row index, and the user's names for its other columns."""

    frame: DataFrame  # ROW_COLUMN, then one column for each of `column_names`
    column_names: tuple[str, ...]

    @classmethod
    def from_frame(cls, frame: DataFrame, cache_scope: ExitStack) -> Self:
        """Index the rows in the order of `frame`, which stays cached until `cache_scope` closes."""
        names = read_header(frame).table.column_names
        indexed = rename_by_position(frame).select(sql.monotonically_increasing_id().alias(ROW_COLUMN), "*")
        # Recomputing a lost partition after a shuffle can reorder its rows. A checkpoint prevents that.
        checkpoint_directory = frame.sparkSession.sparkContext.getCheckpointDir()
        indexed = indexed.checkpoint() if checkpoint_directory else cache_frame(indexed, cache_scope)
        partition = sql.shiftright(ROW_COLUMN, _ROW_OFFSET_BITS)
        sizes = {partition_id: size for partition_id, size in indexed.groupBy(partition).count().collect()}  # noqa: C416
        starts = accumulate(
            (sizes.get(partition_id, 0) for partition_id in range(max(sizes, default=0))), initial=0
        )
        start = sql.get(sql.lit(list(starts)), partition.cast("int"))
        return cls(indexed.withColumn(ROW_COLUMN, start + sql.col(ROW_COLUMN) % 2**_ROW_OFFSET_BITS), names)

    @property
    def empty_chunk(self) -> Chunk:
        return Chunk.from_arrow(collect_arrow(self.frame.limit(0)), self.column_names)

    def select_columns(self, names: Sequence[str]) -> "IndexedFrame":
        columns = (self.frame.columns[self.column_names.index(name) + 1] for name in names)
        return IndexedFrame(self.frame.select(ROW_COLUMN, *columns), tuple(names))

    def map_chunks(self, function: Callable[[Chunk], pa.Table], schema: pa.Schema) -> DataFrame:
        return self.map_partitions(
            lambda chunks: (cast_to_schema(function(chunk), schema) for chunk in chunks),
            from_arrow_schema(schema),
        )

    def map_partitions(
        self, function: Callable[[Iterator[Chunk]], Iterable[pa.Table]], schema: StructType | str
    ) -> DataFrame:
        names = self.column_names

        def run_task(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for table in function(_iterate_chunks(batches, names)):
                yield from table.to_batches()

        return self.frame.mapInArrow(run_task, schema)

    def collect_partitions[Value](self, function: Callable[[Iterator[Chunk]], Value]) -> list[Value]:
        """Return the result of `function` for each partition, in order. Results must fit on the driver."""
        results = self.map_partitions(
            lambda chunks: [pa.table({"result": [pickle.dumps(function(chunks))]})], "result binary"
        )
        return [pickle.loads(row.result) for row in results.collect()]


def read_header(frame: object) -> FrameSource:
    """Validate that `frame` is a classic Spark DataFrame, and return its columns without rows."""
    if not isinstance(frame, DataFrame) or "connect" in type(frame).__module__:
        raise InputError(
            f"holo.spark takes a DataFrame of a classic Spark session, not a {type(frame).__module__}."
            f"{type(frame).__name__}. For a table in memory, call holo itself."
        )
    return read_frame(collect_arrow(frame.limit(0)))


def collect_arrow(frame: DataFrame) -> pa.Table:
    return rename_by_position(frame).toArrow().rename_columns(frame.columns)


def make_positional_names(count: int) -> list[str]:
    return [f"c{index}" for index in range(count)]


def rename_by_position(frame: DataFrame) -> DataFrame:
    return frame.toDF(*make_positional_names(len(frame.columns)))


def to_spark_schema(schema: pa.Schema) -> pa.Schema:
    """Rename the fields by position, and replace null and non-primitive types with Spark's string type."""
    types = (
        arrow_type if pa.types.is_primitive(arrow_type) and arrow_type != pa.null() else pa.string()
        for arrow_type in schema.types
    )
    return pa.schema(zip(make_positional_names(len(schema)), types, strict=True))


def cast_to_schema(table: pa.Table, schema: pa.Schema) -> pa.Table:
    return table.rename_columns(schema.names).cast(schema)


def cache_frame(frame: DataFrame, cache_scope: ExitStack) -> DataFrame:
    """Persist `frame` until `cache_scope` closes."""
    cache_scope.callback(frame.persist().unpersist)
    return frame


def materialize_frame(frame: DataFrame) -> DataFrame:
    """Compute and cache `frame`, so that errors are raised by the call and not by a later action."""
    with ExitStack() as cleanup_on_error:
        cache_frame(frame, cleanup_on_error).count()
        cleanup_on_error.pop_all()
    return frame


def check_limits(**limits: Any) -> None:
    for name, limit in limits.items():
        if not isinstance(limit, int) or limit < 2:
            raise InputError(f"{name} must be a whole number from 2, not {limit!r}.")


@contextmanager
def spark_job_scope() -> Iterator[ExitStack]:
    """Yield the scope of a job's intermediate caches, and re-raise a task's `InputError` on the driver."""
    try:
        with ExitStack() as cache_scope, warnings.catch_warnings():
            # Only Arrow data is exchanged with Spark, so the pandas version is irrelevant.
            warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
            yield cache_scope
    except PythonException as error:
        if match := re.search(r"holo\.errors\.InputError: (.*)", str(error)):
            raise InputError(match[1]) from None
        raise


def _iterate_chunks(batches: Iterable[pa.RecordBatch], names: Sequence[str]) -> Iterator[Chunk]:
    pending, cell_count = [], 0
    for batch in batches:
        pending.append(batch)
        if (
            cell_count := cell_count + max(len(batch) * len(names), batch.nbytes // BYTES_PER_CELL)
        ) >= _CHUNK_CELLS:
            yield Chunk.from_arrow(pa.Table.from_batches(pending), names)
            pending, cell_count = [], 0
    if cell_count:
        yield Chunk.from_arrow(pa.Table.from_batches(pending), names)


def make_text_schema(column_count: int) -> pa.Schema:
    return pa.schema(
        {ROW_COLUMN: pa.int64(), **dict.fromkeys(make_positional_names(column_count), pa.string())}
    )


def to_text_table(chunk: Chunk, names: Sequence[str] | None = None) -> pa.Table:
    table = chunk.table.select_columns(names or chunk.table.column_names)
    return pa.table([chunk.row_indices, *table.columns], make_text_schema(len(table.column_names)).names)


def to_text_frame(
    table: IndexedFrame, names: Sequence[str], select_rows: Callable[[Table], np.ndarray] | None = None
) -> IndexedFrame:
    """Convert the columns `names` to text, which is all that a rule or a join has to shuffle.

    `select_rows` receives a chunk with all its columns and returns the indices of the rows to keep.
    """

    def convert_chunk(chunk: Chunk) -> pa.Table:
        return (
            to_text_table(chunk, names).take(select_rows(chunk.table))
            if select_rows
            else to_text_table(chunk)
        )

    input_table = table if select_rows else table.select_columns(names)
    return IndexedFrame(input_table.map_chunks(convert_chunk, make_text_schema(len(names))), tuple(names))


def map_groups(
    rows: DataFrame, names: Sequence[str], function: Callable[[Chunk], pa.Table], schema: pa.Schema
) -> DataFrame:
    """Apply `function` to the rows of each value of `GROUP_COLUMN`."""

    def run_task(group: pa.Table) -> pa.Table:
        return cast_to_schema(function(Chunk.from_shuffled(group, names)), schema)

    return repartition_by_group(rows).groupBy(GROUP_COLUMN).applyInArrow(run_task, from_arrow_schema(schema))


def repartition_by_group(rows: DataFrame) -> DataFrame:
    """Fix the partition count. Adaptive execution would merge small but expensive groups into one task."""
    return rows.repartition(
        int(rows.sparkSession.conf.get("spark.sql.shuffle.partitions") or 1), GROUP_COLUMN
    )
