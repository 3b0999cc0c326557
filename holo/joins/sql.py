"""Joins of tables in one database. Only candidate pairs are fetched, and they are verified in batches.

One read-only query on q-grams generates the candidates (Gravano et al., VLDB 2001): an edit destroys at most
q of a text's q-grams and shifts the others by at most one position. It needs no database extension.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from functools import cache
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import sqlalchemy as sa

from holo.io.database import READ_ONLY_STATEMENTS, Database, inspect_table, split_qualified_name
from holo.io.postgres import has_inexact_values
from holo.io.writers import ColumnBatch, create_writer
from holo.joins.conditions import Clause, JoinCondition, JoinPredicate, Operand
from holo.joins.executor import check_pair_count
from holo.joins.results import JoinJob, JoinSchema, write_join_result
from holo.joins.scores import JoinTables
from holo.joins.settings import JoinSettings
from holo.table.dtypes import ARROW_TYPES, TEXT_TYPE, serialize_value, values_to_texts
from holo.table.table import Table, check_column_count

_QGRAM_SIZE = 3
_MIN_SHARED_QGRAMS = 4  # a left text probes with enough of its rarest q-grams for this many to survive
MAX_SQL_EDIT_DISTANCE = 8  # beyond it, few texts are long enough for the count filter
_FETCH_BATCH_SIZE = 20_000
# PostgreSQL has no statistics on the q-gram CTEs, and underestimates their size.
_POSTGRES_PLANNER_STATEMENTS = (
    "SET LOCAL enable_nestloop = off",
    "SET LOCAL enable_mergejoin = off",
    "SET LOCAL jit = off",
)
_SQLITE_TYPES = {
    "integer": pa.int64(),
    "real": pa.float64(),
    "integer real": pa.float64(),
    "blob": pa.binary(),
}


@dataclass(frozen=True)
class NumberedTable:
    """A CTE of a table, with a `number` column that equals holo's row index."""

    cte: sa.CTE
    column_aliases: Mapping[str, Any]  # column name -> name in the CTE
    text_columns: Sequence[str]  # the columns whose text in the database is the text that holo reads

    @classmethod
    def from_table(
        cls, table: sa.TableClause, key_columns: Sequence[str], text_columns: Sequence[str], side: str
    ) -> "NumberedTable":
        number = sa.func.row_number().over(order_by=[table.c[name] for name in key_columns] or None) - 1
        cells = [column.label(f"cell_{index}") for index, column in enumerate(table.c)]
        rows = _materialize_cte(sa.select(number.label("number"), *cells), f"holo_{side}")
        return cls(rows, {column.name: f"cell_{index}" for index, column in enumerate(table.c)}, text_columns)

    def supports_operand(self, operand: Operand) -> bool:
        return len(operand.columns) == 1 and not operand.is_folded and operand.columns[0] in self.text_columns

    def build_text_expression(self, rows: sa.FromClause, operand: Operand) -> sa.ColumnElement[str]:
        return sa.func.coalesce(rows.c[self.column_aliases[operand.columns[0]]], "", type_=sa.Text)


class QGramQueryBuilder:
    """Builds the candidate query. For a self-join, `left` and `right` are the same object."""

    def __init__(
        self, left: NumberedTable, right: NumberedTable, upper_triangle_only: bool, blanks_match: bool
    ) -> None:
        self.left, self.right = left, right
        self.upper_triangle_only, self.blanks_match = upper_triangle_only, blanks_match
        self._cte_names = (f"holo_{number}" for number in count())
        self._get_qgrams = cache(self._build_qgrams)

    def get_pushdown_predicates(self, clause: Clause) -> list[JoinPredicate]:
        """Return the predicates of `clause` that the database can evaluate."""
        return [
            predicate
            for predicate in clause
            if predicate.measure.is_distance
            and predicate.bound is not None
            and predicate.bound <= MAX_SQL_EDIT_DISTANCE
            and self.left.supports_operand(predicate.measure.left)
            and self.right.supports_operand(predicate.measure.right)
        ]

    def build_candidate_query(self, condition: JoinCondition) -> sa.Select[Any]:
        """Select both row indices, the left row's cells and the right row's cells, sorted by pair."""
        pairs = sa.union(*map(self._build_clause_query, condition.clauses)).cte(next(self._cte_names))
        left_rows, right_rows = self.left.cte.alias(), self.right.cte.alias()
        return (
            sa.select(pairs, *list(left_rows.c)[1:], *list(right_rows.c)[1:])
            .join_from(pairs, left_rows, left_rows.c.number == pairs.c.left_row)
            .join(right_rows, right_rows.c.number == pairs.c.right_row)
            .order_by(pairs.c.left_row, pairs.c.right_row)
        )

    def _build_clause_query(self, clause: Clause) -> sa.Select[Any]:
        left_rows, right_rows = self.left.cte.alias(), self.right.cte.alias()
        query = sa.select(left_rows.c.number.label("left_row"), right_rows.c.number.label("right_row"))
        query = query.where(self._build_pair_filter(left_rows.c.number, right_rows.c.number))
        predicates = self.get_pushdown_predicates(clause)
        for measure in (predicate.measure for predicate in predicates if not predicate.bound):
            text = self.left.build_text_expression(left_rows, measure.left)
            query = query.where(
                text == self.right.build_text_expression(right_rows, measure.right),
                self._build_blank_filter(text),
            )
        if edit_predicates := [predicate for predicate in predicates if predicate.bound]:
            candidates = self._build_edit_candidates(
                min(edit_predicates, key=lambda predicate: predicate.bound or 0)
            )
            query = query.where(
                left_rows.c.number == candidates.c.left_row, right_rows.c.number == candidates.c.right_row
            )
        return query

    def _build_edit_candidates(self, predicate: JoinPredicate) -> sa.CTE:
        """Select the pairs that pass the count, position and length filters of `predicate`."""
        max_edits, measure = int(predicate.bound or 0), predicate.measure
        left_grams = self._get_qgrams(False, measure.left)
        right_grams = self._get_qgrams(self.left is not self.right, measure.right)
        survivor_offset = (
            _QGRAM_SIZE - 1 - max_edits * _QGRAM_SIZE
        )  # at least length + survivor_offset q-grams survive
        probe_grams = self._select_rarest_qgrams(
            left_grams, right_grams, max_edits * _QGRAM_SIZE + _MIN_SHARED_QGRAMS
        )
        shared_count = sa.func.count()
        long_pairs = (
            self._join_qgrams(probe_grams, right_grams.alias(), max_edits, by_gram=True)
            .where(probe_grams.c.size + survivor_offset > 0)
            .having(
                sa.or_(
                    shared_count >= _MIN_SHARED_QGRAMS,
                    shared_count >= sa.func.min(probe_grams.c.size) + survivor_offset,
                )
            )
        )
        # A text this short may share no gram with its match, so only the length filter is left.
        short_texts = [
            _materialize_cte(
                sa.select(grams).where(grams.c.gram_position == 1, grams.c.size + survivor_offset <= slack),
                next(self._cte_names),
            )
            for grams, slack in ((left_grams, 0), (right_grams, max_edits))
        ]
        short_pairs = self._join_qgrams(short_texts[0], short_texts[1], max_edits, by_gram=False)
        return _materialize_cte(sa.union_all(long_pairs, short_pairs), next(self._cte_names))

    def _join_qgrams(
        self, left_grams: sa.FromClause, right_grams: sa.FromClause, max_edits: int, by_gram: bool
    ) -> sa.Select[Any]:
        """Apply the length filter. With `by_gram`, also join on aligned q-grams and group by pair."""
        numbers = left_grams.c.number, right_grams.c.number
        query = sa.select(numbers[0].label("left_row"), numbers[1].label("right_row")).where(
            self._build_pair_filter(*numbers)
        )
        query = query.join_from(
            left_grams, right_grams, sa.func.abs(left_grams.c.size - right_grams.c.size) <= max_edits
        )
        if not by_gram:
            return query
        is_aligned = sa.func.abs(left_grams.c.gram_position - right_grams.c.gram_position) <= max_edits
        return query.where(left_grams.c.gram == right_grams.c.gram, is_aligned).group_by(*numbers)

    def _select_rarest_qgrams(self, left_grams: sa.CTE, right_grams: sa.CTE, gram_count: int) -> sa.CTE:
        counts = (
            sa.select(right_grams.c.gram, sa.func.count().label("frequency"))
            .group_by(right_grams.c.gram)
            .subquery()
        )
        order = sa.func.coalesce(counts.c.frequency, 0), left_grams.c.gram_position
        rank = sa.func.row_number().over(partition_by=left_grams.c.number, order_by=order).label("rarity")
        ranked = sa.select(left_grams, rank).outerjoin(counts, counts.c.gram == left_grams.c.gram).subquery()
        return _materialize_cte(sa.select(ranked).where(ranked.c.rarity <= gram_count), next(self._cte_names))

    def _build_qgrams(self, is_right: bool, operand: Operand) -> sa.CTE:
        """Select the row number, text length, position and value of each q-gram of the padded `operand`."""
        side = self.right if is_right else self.left
        text, padding = side.build_text_expression(side.cte, operand), "#" * (_QGRAM_SIZE - 1)
        size, padded = sa.func.length(text).label("size"), (padding + text + padding).label("suffix")
        base_case: Any = sa.select(
            side.cte.c.number, size, sa.literal_column("1").label("gram_position"), padded
        )
        suffixes = base_case.where(self._build_blank_filter(text)).cte(next(self._cte_names), recursive=True)
        recursive_step = sa.select(
            suffixes.c.number,
            suffixes.c.size,
            suffixes.c.gram_position + 1,
            sa.func.substr(suffixes.c.suffix, 2),
        )
        suffixes = suffixes.union_all(
            recursive_step.where(suffixes.c.gram_position < suffixes.c.size + _QGRAM_SIZE - 1)
        )
        gram = sa.func.substr(suffixes.c.suffix, 1, _QGRAM_SIZE).label("gram")
        return _materialize_cte(
            sa.select(suffixes.c.number, suffixes.c.size, suffixes.c.gram_position, gram),
            next(self._cte_names),
        )

    def _build_blank_filter(self, text: sa.ColumnElement[str]) -> sa.ColumnElement[bool]:
        return sa.true() if self.blanks_match else text != ""

    def _build_pair_filter(
        self, left_row: sa.ColumnElement[int], right_row: sa.ColumnElement[int]
    ) -> sa.ColumnElement[bool]:
        if self.left is not self.right:
            return sa.true()
        return left_row < right_row if self.upper_triangle_only else left_row != right_row


def _materialize_cte(query: sa.Select[Any] | sa.CompoundSelect[Any], name: str) -> sa.CTE:
    """Evaluate `query` once, because rows without a key could be numbered differently a second time."""
    return query.cte(name).prefix_with("MATERIALIZED")


@dataclass(frozen=True)
class FetchedRows:
    """One side of a batch of candidate pairs."""

    rows: np.ndarray
    cells: dict[str, np.ndarray]

    def to_table(self, names: Sequence[str]) -> Table:
        return Table(tuple(names), tuple(values_to_texts(self.cells[name]) for name in names))


class DatabaseJoinTable:
    """The name, row count and column types of one side of a database join."""

    def __init__(
        self, connection: sa.Connection, database_name: str, table_name: str | None, side: str
    ) -> None:
        self.name, declared_types, key_columns = inspect_table(connection, database_name, table_name)
        check_column_count(len(declared_types))
        self.column_names, (schema, name) = tuple(declared_types), split_qualified_name(connection, self.name)
        table = sa.table(name, *map(sa.column, declared_types), schema=schema)
        self.row_count: int = connection.execute(sa.select(sa.func.count()).select_from(table)).scalar_one()
        is_postgres = connection.dialect.name == "postgresql"
        self.has_inexact_values = is_postgres and has_inexact_values(connection, table, declared_types)
        if connection.dialect.name == "sqlite":
            self.arrow_types = _infer_sqlite_types(connection, table)
            text_columns = [
                name for name, column_type in declared_types.items() if isinstance(column_type, sa.String)
            ]
        else:
            self.arrow_types = {
                name: _to_arrow_type(column_type) for name, column_type in declared_types.items()
            }
            # CHAR pads what it returns but not what it compares.
            text_columns = [
                name
                for name, column_type in declared_types.items()
                if type(column_type) in (sa.TEXT, sa.VARCHAR)
            ]
        self.numbered_table = NumberedTable.from_table(table, key_columns, text_columns, side)

    def to_arrow_array(self, name: str, values: np.ndarray) -> pa.Array:
        column_type = self.arrow_types[name]
        cells = list(map(serialize_value, values) if column_type == TEXT_TYPE else values)
        return pa.array(
            cells, column_type, from_pandas=pa.types.is_decimal(column_type)
        )  # a decimal has no NaN


class DatabaseJoin:
    """A join in a read-only transaction. A single entry in `table_names` means a self-join."""

    def __init__(
        self,
        connection: sa.Connection,
        database_name: str,
        table_names: Sequence[str | None],
        condition: JoinCondition,
        settings: JoinSettings,
    ) -> None:
        self.connection, self.condition = connection, condition
        connection.exec_driver_sql(READ_ONLY_STATEMENTS[connection.dialect.name])
        tables = [
            DatabaseJoinTable(connection, database_name, *name_and_side)
            for name_and_side in zip(table_names, ("left", "right"), strict=False)
        ]
        self.left, self.right = tables[0], tables[-1]
        upper_triangle_only = len(tables) == 1 and condition.is_symmetric
        self.query_builder = QGramQueryBuilder(
            self.left.numbered_table, self.right.numbered_table, upper_triangle_only, settings.blanks_match
        )

    def is_supported(self) -> bool:
        """Return whether every clause has a pushdown predicate and the database counts characters."""
        is_postgres = self.connection.dialect.name == "postgresql"
        counts_bytes = is_postgres and self.connection.scalar(sa.text("SHOW server_encoding")) == "SQL_ASCII"
        has_inexact_side = self.left.has_inexact_values or self.right.has_inexact_values
        return not (counts_bytes or has_inexact_side) and all(
            map(self.query_builder.get_pushdown_predicates, self.condition.clauses)
        )

    def fetch_candidates(self) -> Iterator[tuple[FetchedRows, FetchedRows]]:
        """Yield batches of candidate pairs, and a final empty one, so that there is at least one."""
        for statement in _POSTGRES_PLANNER_STATEMENTS if self.connection.dialect.name == "postgresql" else ():
            self.connection.exec_driver_sql(statement)
        query = self.query_builder.build_candidate_query(self.condition).execution_options(
            yield_per=_FETCH_BATCH_SIZE
        )
        left_width = len(self.left.column_names)
        batches = self.connection.execute(query).partitions()
        empty_batch = [()] * (2 + left_width + len(self.right.column_names))
        for columns in chain((zip(*batch, strict=True) for batch in batches), [empty_batch]):
            left_rows, right_rows, *cells = (np.fromiter(column, object) for column in columns)
            yield (
                FetchedRows(
                    left_rows.astype(int), dict(zip(self.left.column_names, cells[:left_width], strict=True))
                ),
                FetchedRows(
                    right_rows.astype(int),
                    dict(zip(self.right.column_names, cells[left_width:], strict=True)),
                ),
            )


def _to_arrow_type(sql_type: Any) -> pa.DataType:
    """Map a SQL type to Arrow, or to text if none fits. Parquet needs the schema before any value."""
    try:
        python_type = sql_type.python_type
    except NotImplementedError:
        return TEXT_TYPE
    if python_type is datetime:
        return pa.timestamp("us", "UTC" if sql_type.timezone else None)
    if (
        python_type is Decimal
        and sql_type.precision
        and 0 <= (sql_type.scale or 0) <= sql_type.precision <= 38
    ):
        return pa.decimal128(sql_type.precision, sql_type.scale or 0)
    if getattr(sql_type, "timezone", False):
        return TEXT_TYPE
    return pa.binary() if python_type is bytes else ARROW_TYPES.get(python_type, TEXT_TYPE)


def _infer_sqlite_types(connection: sa.Connection, table: sa.TableClause) -> dict[str, pa.DataType]:
    """Infer Arrow types from the stored values, because SQLite does not enforce declared types."""
    query = sa.select(*(sa.func.group_concat(sa.func.typeof(column).distinct()) for column in table.c))
    storage_classes = (
        " ".join(sorted(set((type_list or "").split(",")) - {"null"}))
        for type_list in connection.execute(query).one()
    )
    return {
        column.name: _SQLITE_TYPES.get(storage_class, TEXT_TYPE)
        for column, storage_class in zip(table.c, storage_classes, strict=True)
    }


def join_in_database(job: JoinJob, url: str, directory: Path) -> dict[str, Any] | None:
    """Write the result to `directory` and return its summary entries, or None if the join is unsupported."""
    database, writer = Database(url), create_writer(None, job.format)

    def write_result(connection: sa.Connection) -> dict[str, Any] | None:
        names = [location.table for location in job.locations]
        join = DatabaseJoin(connection, database.display_name, names, job.condition, job.settings)
        if not join.is_supported():
            return None
        tables = [join.left, join.right][: len(names)]
        schema = JoinSchema.from_condition(job.condition, [table.column_names for table in tables], job.keep)
        batches = (
            list(map(writer.encode_column, batch)) for batch in _iterate_verified_batches(job, join, schema)
        )
        # The tables are never read whole, so there is nothing to hash.
        inputs = [{"path": database.display_name, "sha256": "", "table": table.name} for table in tables]
        summary = write_join_result(
            writer, directory, schema, batches, inputs, [table.row_count for table in tables]
        )
        return summary | {"plan": [{"by": "database"}], "recall": None, "notes": []}

    return (
        database.run_transaction(write_result, "Check the URL and the tables.")
        if database.backend in READ_ONLY_STATEMENTS
        else None
    )


def _iterate_verified_batches(job: JoinJob, join: DatabaseJoin, schema: JoinSchema) -> Iterator[ColumnBatch]:
    measures, pair_count = job.condition.measures, 0
    left_names = list({name for measure in measures for name in measure.left.columns})
    right_names = list({name for measure in measures for name in measure.right.columns})
    for left, right in join.fetch_candidates():
        tables = JoinTables(left.to_table(left_names), right.to_table(right_names), job.settings.blanks_match)
        pair_indices = np.arange(len(left.rows))
        match_indices, _ = tables.filter_by_condition(job.condition, pair_indices, pair_indices)
        check_pair_count(pair_count := pair_count + len(match_indices), job.settings)
        yield [
            pa.array(left.rows[match_indices]),
            pa.array(right.rows[match_indices]),
            *schema.compute_score_columns(tables, match_indices, match_indices),
            *(
                join.left.to_arrow_array(name, left.cells[name][match_indices])
                for name in schema.left_columns
            ),
            *(
                join.right.to_arrow_array(name, right.cells[name][match_indices])
                for name in schema.right_columns
            ),
        ]
