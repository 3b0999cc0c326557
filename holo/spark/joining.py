"""Similarity joins of Spark DataFrames. Each task runs an in-memory join on the rows routed to it."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from os import PathLike
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as sql
from pyspark.sql.pandas.types import from_arrow_schema

from holo.errors import InputError
from holo.io.columns import ColumnNames, ColumnOptions
from holo.joins.conditions import JoinCondition, Operand
from holo.joins.executor import SimilarityJoin, check_pair_count
from holo.joins.parser import load_condition
from holo.joins.results import SELECTION_QUERY_TABLE, JoinSchema, create_join, iterate_result_batches
from holo.joins.settings import JoinSettings
from holo.progress import StageTracker
from holo.spark.frames import (
    GROUP_COLUMN,
    ROW_COLUMN,
    Chunk,
    IndexedFrame,
    cache_frame,
    cast_to_schema,
    check_limits,
    make_positional_names,
    materialize_frame,
    read_header,
    spark_job_scope,
    to_spark_schema,
    to_text_frame,
)
from holo.spark.routing import route_rows


def join(
    left: DataFrame,
    right: DataFrame | None = None,
    *,
    on: str | PathLike[str],
    top: int | None = None,
    keep: ColumnNames = (),
    settings: Mapping[str, Any] | None = None,
    task_rows: int = 200_000,
) -> DataFrame:
    """Like `holo.join`, but always exact. A task gets about `task_rows` rows of both tables together."""
    check_limits(task_rows=task_rows)
    join_settings = JoinSettings().with_overrides({"threads": 1, **(settings or {})})
    if join_settings.approximate.enabled:
        raise InputError("A join on Spark is always exact. Omit approximate.enabled.")
    condition = load_condition(on)
    frames = [frame for frame in (left, right) if frame is not None]
    headers = [read_header(frame).table for frame in frames]
    schema = JoinSchema.from_condition(
        condition, [table.column_names for table in headers], ColumnOptions.from_arguments(keep).key_columns
    )
    empty_join = create_join(headers, condition, top, join_settings, StageTracker())
    task = _JoinTask(
        empty_join.condition,
        top,
        join_settings,
        empty_join.tables.is_self_join,
        empty_join.upper_triangle_only,
    )
    is_selection = empty_join.tables.left is SELECTION_QUERY_TABLE  # the sides are swapped
    with spark_job_scope() as cache_scope:
        tables = [IndexedFrame.from_frame(frame, cache_scope) for frame in frames]
        pairs = _find_pairs(
            [_create_query_frame(left) if is_selection else tables[0], tables[-1]],
            task,
            task_rows,
            cache_scope,
        )
        probe_column, match_column, *score_columns = pairs.columns[: -len(condition.measures)]
        order = [sql.col(match_column)]
        if top is not None:
            order[:0] = _build_rank_order(pairs, condition)
            rank = sql.row_number().over(Window.partitionBy(probe_column).orderBy(*order))
            pairs = pairs.withColumn("rank", rank).where(sql.col("rank") <= top)
        check_pair_count(cache_frame(pairs, cache_scope).count(), join_settings)
        row_columns = (match_column, probe_column) if is_selection else (probe_column, match_column)
        copied_tables = (
            tables[0].select_columns(schema.left_columns),
            tables[-1].select_columns(schema.right_columns),
        )
        pairs, copied_columns = _attach_columns(pairs, row_columns, copied_tables)
        return materialize_frame(
            pairs.orderBy(probe_column, *order)
            .select(*row_columns, *score_columns, *copied_columns)
            .toDF(*schema.column_names)
        )


@dataclass(frozen=True)
class _JoinTask:
    """The work of one task. It is pickled, so it must hold no DataFrame."""

    condition: JoinCondition
    top: int | None
    settings: JoinSettings
    is_self_join: bool
    upper_triangle_only: bool

    def join_chunks(self, left: Chunk, right: Chunk) -> pa.Table:
        """Return both row indices, the score columns, and each measure unrounded for ranking."""
        top = self.top and self.top + self.is_self_join  # in a self-join, one match may be the row itself
        local_join, parts = SimilarityJoin(left.table, right.table, self.condition, top, self.settings), []
        for left_rows, right_rows, score_columns in iterate_result_batches(
            local_join, JoinSchema(self.condition, [], [])
        ):
            scores = (
                local_join.tables.get_scorer(measure).score_pairs(left_rows, right_rows)
                for measure in self.condition.measures
            )
            rank_columns = [pa.array(values, pa.float64(), from_pandas=True) for values in scores]
            left_rows, right_rows = left.row_indices[left_rows], right.row_indices[right_rows]
            columns = [left_rows, right_rows, *score_columns, *rank_columns]
            is_allowed = (
                left_rows < right_rows
                if self.upper_triangle_only
                else (left_rows != right_rows) | (not self.is_self_join)
            )
            parts.append(pa.table(columns, make_positional_names(len(columns))).filter(is_allowed))
        return pa.concat_tables(parts)


def _create_query_frame(frame: DataFrame) -> IndexedFrame:
    """Return the one-row table of a selection, in the session of `frame`."""
    return IndexedFrame(
        frame.sparkSession.range(1).select("id", sql.lit("")).toDF(ROW_COLUMN, "c0"),
        SELECTION_QUERY_TABLE.column_names,
    )


def _build_rank_order(pairs: DataFrame, condition: JoinCondition) -> list[Column]:
    measure_columns = zip(condition.measures, pairs.columns[-len(condition.measures) :], strict=True)
    return [
        (sql.asc_nulls_last if measure.is_distance else sql.desc_nulls_last)(name)
        for measure, name in measure_columns
    ]


def _find_pairs(
    sides: list[IndexedFrame], task: _JoinTask, task_rows: int, cache_scope: ExitStack
) -> DataFrame:
    """Route the rows to tasks, and return the distinct pairs with the columns of `join_chunks`."""
    measures = task.condition.measures
    left = _cache_operand_columns(sides[0], [measure.left for measure in measures], cache_scope)
    right = _cache_operand_columns(sides[1], [measure.right for measure in measures], cache_scope)
    schema, names = (
        to_spark_schema(task.join_chunks(left.empty_chunk, right.empty_chunk).schema),
        (left.column_names, right.column_names),
    )

    def join_groups(left_group: pa.Table, right_group: pa.Table) -> pa.Table:
        return cast_to_schema(
            task.join_chunks(
                Chunk.from_shuffled(left_group, names[0]), Chunk.from_shuffled(right_group, names[1])
            ),
            schema,
        )

    routed = route_rows([left, right], task.condition, task.settings.blanks_match, task_rows, cache_scope)
    left_groups, right_groups = (rows.groupBy(GROUP_COLUMN) for rows in routed.frames)
    pairs = left_groups.cogroup(right_groups).applyInArrow(join_groups, from_arrow_schema(schema))
    # A pair meets once on a single grid, but once per shared signature otherwise.
    return pairs if routed.heavy_signature_count is None else pairs.dropDuplicates(schema.names[:2])


def _cache_operand_columns(
    table: IndexedFrame, operands: Sequence[Operand], cache_scope: ExitStack
) -> IndexedFrame:
    names = list(dict.fromkeys(name for operand in operands for name in operand.columns))
    texts = to_text_frame(table, names or table.column_names[:1])
    cache_frame(texts.frame, cache_scope)
    return texts


def _attach_columns(
    pairs: DataFrame, row_columns: Sequence[str], tables: Sequence[IndexedFrame]
) -> tuple[DataFrame, list[str]]:
    """Join the cells of `tables` to `pairs` on `row_columns`. Also return the names of the added columns."""
    copied_columns = []
    for row_column, table in zip(row_columns, tables, strict=True):
        if names := [f"{row_column}_{index}" for index in range(len(table.column_names))]:
            pairs = pairs.join(table.frame.toDF(row_column, *names), row_column)
            copied_columns += names
    return pairs, copied_columns
