"""A table of texts in chunks, with the queries that a fit needs. No result depends on the chunk sizes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa

from holo.table.formats import drop_missing_cells, get_sample_indices
from holo.table.partitions import InMemoryPartitions, Partitions, SumTuple, map_in_order
from holo.table.source_table import SourceTable, to_version_1_table
from holo.table.table import Table
from holo.table.vocabulary import map_columns


@dataclass(frozen=True)
class TextChunk:
    """Consecutive rows of a table, from the row `first_row`."""

    first_row: int
    table: Table
    context: Table = field(default_factory=lambda: Table((), ()))  # columns derived from `table`
    _encoded_columns: dict[str, pa.DictionaryArray] = field(default_factory=dict)

    def encode_columns(self, names: Sequence[str]) -> list[pa.DictionaryArray]:
        """Return columns of `context` or `table`, with their distinct values in order of first occurrence."""

        def encode_column(name: str) -> pa.DictionaryArray:
            table = self.context if name in self.context.column_names else self.table
            return table.get_column(name).dictionary_encode()

        if new_names := [name for name in names if name not in self._encoded_columns]:
            self._encoded_columns.update(
                zip(new_names, map_columns(encode_column, new_names, len(self.table)), strict=True)
            )
        return [self._encoded_columns[name] for name in names]

    def with_context(self, context: Table) -> "TextChunk":
        """Return a copy with `context`, whose columns hide any key or ignored column of the same name."""
        cached = {
            name: cells for name, cells in self._encoded_columns.items() if name not in context.column_names
        }
        return TextChunk(self.first_row, self.table, context, cached)

    def select_local_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the indices in this chunk of those of the ascending table `rows` that it has."""
        return select_index_range(rows, self.first_row, len(self.table))


def build_text_chunks(tables: Iterable[Table]) -> Iterator[TextChunk]:
    """Number the rows of the consecutive `tables`."""
    first_row = 0
    for table in tables:
        yield TextChunk(first_row, table)
        first_row += len(table)


@dataclass(frozen=True)
class RowCounts:
    """Rows of texts with their counts. A sum may repeat rows until `merge_duplicates` is called."""

    table: Table
    counts: np.ndarray  # [rows]
    chunk_rows: np.ndarray  # [rows]: the `first_row` of the first chunk that has the row
    distinct_count: int  # a lower bound of the number of distinct rows

    @classmethod
    def from_rows(cls, table: Table, first_row: int, is_distinct: bool = False) -> "RowCounts":
        counts, chunk_rows = np.ones(len(table), np.int64), np.full(len(table), first_row)
        return cls(table, counts, chunk_rows, len(table) * is_distinct).merge_duplicates()

    def __add__(self, other: Self) -> "RowCounts":
        total = RowCounts(
            _concatenate_tables([self.table, other.table]),
            np.concatenate([self.counts, other.counts]),
            np.concatenate([self.chunk_rows, other.chunk_rows]),
            max(self.distinct_count, other.distinct_count),
        )
        # Merging only when the size has doubled keeps the total cost linear.
        return total.merge_duplicates() if len(total.table) > 2 * total.distinct_count else total

    def merge_duplicates(self) -> "RowCounts":
        """Return the distinct rows, in order of their first occurrence in the table."""
        if self.distinct_count == len(self.table):
            return self
        order, row_ids = np.argsort(self.chunk_rows, kind="stable"), np.zeros(len(self.table), np.int64)
        for column in self.table.columns:
            value_ids = column.dictionary_encode().indices.to_numpy()[order]
            row_ids = pd.factorize(row_ids * len(order) + value_ids)[0]
        first_indices = order[np.diff(np.maximum.accumulate(row_ids), prepend=-1) > 0]
        return RowCounts(
            take_table_rows(self.table, first_indices),
            np.bincount(row_ids, self.counts[order]).astype(np.int64),
            self.chunk_rows[first_indices],
            len(first_indices),
        )


class ChunkedTable:
    """A table whose `chunks` are in memory, in files or on Spark. Each query is a pass over all chunks.

    Only a table without rows has a chunk without rows.
    """

    def __init__(self, chunks: Partitions[TextChunk], column_names: Sequence[str]) -> None:
        self.chunks, self.column_names = chunks, tuple(column_names)
        self._format_samples: dict[str, pa.Array] = {}

    @classmethod
    def from_table(cls, table: "Table | ChunkedTable") -> "ChunkedTable":
        """Return a table in memory as one chunk."""
        if isinstance(table, ChunkedTable):
            return table
        return cls(InMemoryPartitions([TextChunk(0, table)]), table.column_names)

    def __len__(self) -> int:
        return self._row_count

    def select_columns(self, names: Sequence[str]) -> "ChunkedTable":
        """Return a view whose `column_names` are `names`. Its chunks still have all columns."""
        view = ChunkedTable(self.chunks, names)
        view._format_samples = self._format_samples
        return view

    def collect_rows(
        self, select_rows: Callable[[TextChunk], np.ndarray], names: Sequence[str] | None = None
    ) -> tuple[np.ndarray, Table]:
        """Return the ascending table rows that `select_rows` gives for each chunk, and their columns `names`.

        `select_rows` returns ascending indices in the chunk. Without `names`, the result has all columns.
        """

        def take_selected_rows(chunk: TextChunk) -> tuple[np.ndarray, Table]:
            rows, table = select_rows(chunk), chunk.table.select_columns(names) if names else chunk.table
            return rows + chunk.first_row, take_table_rows(table, rows)

        row_parts, tables = zip(*map_in_order(self.chunks, take_selected_rows), strict=True)
        return np.concatenate(row_parts), _concatenate_tables(tables)

    def take_rows(self, rows: np.ndarray, names: Sequence[str] | None = None) -> Table:
        """Return the columns `names` of `rows`, in that order. A row that is out of range is blank."""
        distinct_rows = np.unique(rows)
        found_rows, table = self.collect_rows(
            lambda chunk: chunk.select_local_rows(distinct_rows), names or self.column_names
        )
        indices = pd.Index(found_rows).get_indexer(rows)
        nullable_indices = pa.array(indices, mask=indices < 0)
        return Table(
            table.column_names, tuple(column.take(nullable_indices).fill_null("") for column in table.columns)
        )

    def count_rows(self, derive_rows: Callable[[Table], Table]) -> tuple[Table, np.ndarray]:
        """Return the distinct rows of `derive_rows(chunk)`, by first occurrence, and their counts."""
        row_counts = self.chunks.map_sum(
            lambda chunk: RowCounts.from_rows(derive_rows(chunk.table), chunk.first_row)
        ).merge_duplicates()
        return row_counts.table, row_counts.counts

    def count_combinations(self, names: Sequence[str]) -> tuple[Table, np.ndarray]:
        """Return the result of `count_rows` for the columns `names`."""
        distinct_names = list(dict.fromkeys(names))
        return self.count_rows(lambda table: table.select_columns(distinct_names))

    def collect_distinct_values(self, names: Sequence[str]) -> list[pa.Array]:
        """Return the distinct values of each column, in order of first occurrence."""

        def list_values(chunk: TextChunk) -> SumTuple:
            tables = (Table(("value",), (cells.dictionary,)) for cells in chunk.encode_columns(names))
            return SumTuple(RowCounts.from_rows(table, chunk.first_row, is_distinct=True) for table in tables)

        totals = self.chunks.map_sum(list_values)
        return [total.merge_duplicates().table.columns[0] for total in totals]

    def sample_format_cells(self, names: Sequence[str]) -> list[pa.Array]:
        """Return cells of each column from which `infer_value_format` infers the whole column's format."""
        if new_names := [name for name in names if name not in self._format_samples]:
            self._format_samples |= zip(new_names, _sample_present_cells(self.chunks, new_names), strict=True)
        return [self._format_samples[name] for name in names]

    def add_context_columns(self, derive_columns: Callable[[TextChunk], Table]) -> tuple[str, ...]:
        """Store `derive_columns(chunk)` as the context of each chunk, and return the names of its columns."""
        self.chunks = self.chunks.map_parts(lambda chunk: chunk.with_context(derive_columns(chunk)))
        names = self.chunks.map_sum(lambda chunk: [chunk.context.column_names])[0]
        for name in names:
            self._format_samples.pop(name, None)
        return names

    @cached_property
    def _row_count(self) -> int:
        return self.chunks.map_sum(lambda chunk: len(chunk.table))


def select_index_range(indices: np.ndarray, start: int, length: int) -> np.ndarray:
    """Return those of the ascending `indices` that are in the given range, relative to its start."""
    return indices[slice(*indices.searchsorted([start, start + length]))] - start


def take_table_rows(table: Table, rows: np.ndarray) -> Table:
    """Return `rows` of `table`, with the texts that earlier fingerprints hashed if it has any."""
    columns = tuple(column.take(rows) for column in table.columns)
    if not isinstance(table, SourceTable):
        return Table(table.column_names, columns)
    version_1_texts = {name: texts.take(rows) for name, texts in table.version_1_texts.items()}
    return SourceTable(table.column_names, columns, version_1_texts=version_1_texts)


def _concatenate_tables(tables: Sequence[Table]) -> Table:
    def concatenate_columns(tables: Iterable[Table]) -> tuple[pa.Array, ...]:
        return tuple(map(pa.concat_arrays, zip(*(table.columns for table in tables), strict=True)))

    names, earlier_tables = tables[0].column_names, list(map(to_version_1_table, tables))
    if not any(earlier_tables):
        return Table(names, concatenate_columns(tables))
    earlier_columns = concatenate_columns(
        earlier or table for earlier, table in zip(earlier_tables, tables, strict=True)
    )
    return SourceTable(
        names, concatenate_columns(tables), version_1_texts=dict(zip(names, earlier_columns, strict=True))
    )


def _sample_present_cells(chunks: Partitions[TextChunk], names: Sequence[str]) -> list[pa.Array]:
    """Return, for each column, the non-missing cells that `infer_value_format` samples from all rows."""
    first_rows, present_counts = zip(
        *map_in_order(
            chunks,
            lambda chunk: (
                chunk.first_row,
                [len(drop_missing_cells(cells)) for cells in chunk.encode_columns(names)],
            ),
        ),
        strict=True,
    )
    *starts, totals = np.cumsum([[0] * len(names), *present_counts], 0)
    starts_by_chunk = dict(zip(first_rows, starts, strict=True))
    sample_indices = [get_sample_indices(int(total)) for total in totals]
    sorted_indices = list(map(np.sort, sample_indices))

    def take_sample(chunk: TextChunk) -> list[pa.Array]:
        samples = []
        for column, indices, start in zip(
            chunk.encode_columns(names), sorted_indices, starts_by_chunk[chunk.first_row], strict=True
        ):
            cells = drop_missing_cells(column)
            samples.append(cells.take(select_index_range(indices, start, len(cells))).dictionary_decode())
        return samples

    parts = map_in_order(chunks, take_sample)
    return [
        pa.concat_arrays(samples).take(indices.argsort().argsort())
        for samples, indices in zip(zip(*parts, strict=True), sample_indices, strict=True)
    ]
