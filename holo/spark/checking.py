"""Check a Spark DataFrame against rules. Rows that could violate a rule together are shuffled to one task."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import reduce
from math import ceil
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from pyspark import TaskContext
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql
from torch import Tensor

from holo.errors import InputError
from holo.io.columns import ColumnNames, ColumnOptions, find_non_empty_rows
from holo.io.read_options import apply_encoding_argument
from holo.rules.api import RULE_SUMMARY_DTYPES, add_key_columns, list_violating_rows
from holo.rules.parser import RulesInput, load_rules
from holo.rules.rule import Rule, Tolerance
from holo.rules.violations import ViolationCounter
from holo.spark.frames import (
    GROUP_COLUMN,
    Chunk,
    IndexedFrame,
    cache_frame,
    check_limits,
    make_text_schema,
    map_groups,
    materialize_frame,
    read_header,
    spark_job_scope,
    to_spark_schema,
    to_text_frame,
    to_text_table,
)
from holo.spark.routing import hash_texts
from holo.table.dtypes import TEXT_TYPE
from holo.table.formats import ValueFormat, drop_missing_cells, get_sample_indices, infer_value_format
from holo.table.strings import is_nonblank
from holo.table.table import Table
from holo.table.vocabulary import Vocabulary


@dataclass(frozen=True)
class Check:
    """The result of `check`. Its truth value is `passed`."""

    violations: DataFrame  # as in violations.csv
    rules: pd.DataFrame  # one row per rule
    row_count: int  # excluding empty rows

    @property
    def passed(self) -> bool:
        return bool(self.rules["passed"].all())

    def __bool__(self) -> bool:
        return self.passed


@apply_encoding_argument
def check(
    frame: DataFrame,
    rules: RulesInput,
    *,
    key: ColumnNames = (),
    types: Mapping[Any, str] | None = None,
    tolerance: int | str = 0,
    task_rows: int = 1_000_000,
    max_task_rows: int = 20_000_000,
    encoding: str | None = None,
) -> Check:
    """Like `holo.check`. A task gets about `task_rows` rows, and never more than `max_task_rows`."""
    check_limits(task_rows=task_rows, max_task_rows=max_task_rows)
    header, columns = read_header(frame).table, ColumnOptions.from_arguments(key, types=types)
    default_tolerance, rule_set = Tolerance.from_text(str(tolerance)), load_rules(rules, header.column_names)
    for name in (*columns.key_columns, *columns.types):
        header.get_column_index(name)
    if rule_set.constraints:
        raise InputError(
            f"On Spark, holo checks only denial constraints, not `{rule_set.constraints[0].text}`. "
            "Remove that rule, or check it with holo.check."
        )
    if not rule_set.rules:
        raise InputError("There is no rule to check. Pass at least one, such as 'zip -> city'.")
    rule_columns = list(dict.fromkeys(name for rule in rule_set.rules for name in rule.columns))
    with spark_job_scope() as cache_scope:
        texts = to_text_frame(
            IndexedFrame.from_frame(frame, cache_scope),
            [*dict.fromkeys([*rule_columns, *columns.key_columns])],
            find_non_empty_rows,
        )
        row_count = cache_frame(texts.frame, cache_scope).count()
        if not row_count:
            raise InputError("The table has no rows, so no rule is tested. Check the step that produces it.")
        formats = infer_formats(texts.select_columns(rule_columns), columns.types)
        tasks = [RuleTask(rule, formats, columns.key_columns) for rule in rule_set.rules]
        group_count = max(ceil(row_count / task_rows), frame.sparkSession.sparkContext.defaultParallelism)
        shuffle = _RuleShuffle(group_count, max_task_rows if row_count > max_task_rows else None, cache_scope)
        parts = [
            shuffle.find_violations(texts.select_columns(task.column_names), task).withColumn(
                "rule_index", sql.lit(rule_index)
            )
            for rule_index, task in enumerate(tasks)
        ]
        violation_rows = cache_frame(reduce(DataFrame.union, parts), cache_scope)
        column_names = tasks[0].list_violations(texts.empty_chunk).column_names
        max_exceptions = {
            rule: rule_set.tolerances.get(rule, default_tolerance).get_max_exceptions(row_count)
            for rule in rule_set.rules
        }
        rule_summary = _summarize_rules(violation_rows, column_names, max_exceptions)
        violations = (
            violation_rows.orderBy("rule_index", violation_rows.columns[0])
            .drop("rule_index")
            .toDF(*column_names)
        )
        return Check(materialize_frame(violations), rule_summary, row_count)


def infer_formats(table: IndexedFrame, declared_types: Mapping[str, str]) -> dict[str, ValueFormat]:
    """Infer each column's format from exactly the cells that an in-memory check would sample."""
    column_count = len(table.column_names)

    def count_present_cells(chunks: Iterator[Chunk]) -> np.ndarray:
        counts = ([len(drop_missing_cells(cells)) for cells in chunk.table.columns] for chunk in chunks)
        return sum(map(np.array, counts), np.zeros(column_count, int))

    counts = np.array(table.collect_partitions(count_present_cells), int).reshape(-1, column_count)
    starts, sample_indices = counts.cumsum(0) - counts, list(map(get_sample_indices, counts.sum(0)))

    def sample_cells(chunks: Iterator[Chunk]) -> list[list[str]]:
        task = TaskContext.get()
        assert task
        offsets, samples = starts[task.partitionId()].copy(), [list[str]() for _ in range(column_count)]
        for chunk in chunks:
            for column, cells in enumerate(map(drop_missing_cells, chunk.table.columns)):
                indices = np.sort(sample_indices[column]) - offsets[column]
                samples[column] += cells.take(indices[(indices >= 0) & (indices < len(cells))]).to_pylist()
                offsets[column] += len(cells)
        return samples

    partition_samples, formats = table.collect_partitions(sample_cells), {}
    for column, name in enumerate(table.column_names):
        in_row_order = pa.array(
            [text for samples_by_column in partition_samples for text in samples_by_column[column]], TEXT_TYPE
        )
        in_sample_order = in_row_order.take(sample_indices[column].argsort().argsort())
        formats[name] = infer_value_format(in_sample_order, declared_types.get(name))
    return formats


@dataclass(frozen=True)
class RuleTask:
    """The functions that tasks apply to their chunks for one rule."""

    rule: Rule
    formats: dict[
        str, ValueFormat
    ]  # inferred from the whole table, so that all tasks parse a value identically
    key_columns: tuple[str, ...]

    @property
    def column_names(self) -> list[str]:
        return list(dict.fromkeys([*self.rule.columns, *self.key_columns]))

    def list_violations(self, chunk: Chunk) -> pa.Table:
        """Return the rows of violations.csv for `chunk`."""
        (counter, codes), row_indices = self._encode_table(chunk.table), pa.array(chunk.row_indices)
        violating_rows = list_violating_rows(counter, chunk.table, np.arange(len(codes)), codes)
        violations = pa.Table.from_pandas(
            add_key_columns(violating_rows, chunk.table, self.key_columns), preserve_index=False
        )
        for name in ("row", "partner_row"):
            violations = violations.set_column(
                violations.column_names.index(name), name, row_indices.take(violations[name])
            )
        return violations

    def select_violating_rows(self, chunk: Chunk) -> pa.Table:
        counter, codes = self._encode_table(chunk.table)
        return to_text_table(chunk).filter((counter.count_table_violations(codes) > 0).numpy())

    def hash_join_keys(self, chunk: Chunk) -> pa.Table:
        """Add a hash of the rule's equality columns. Drop rows with a blank in them, which equals nothing."""
        hashes, is_present = (
            np.zeros(len(chunk.row_indices), np.uint64),
            np.ones(len(chunk.row_indices), bool),
        )
        for name in self.rule.get_compared_columns("="):
            cells, value_format = chunk.table.get_column(name), self.formats[name]
            column_hashes = hash_texts(cells)
            if value_format.kind != "text":
                numbers = value_format.parse_values(cells) + 0.0  # turns -0.0 into 0.0
                column_hashes = np.where(np.isfinite(numbers), numbers.view(np.uint64), column_hashes)
            hashes, is_present = pd.util.hash_array(hashes ^ column_hashes), is_present & is_nonblank(cells)
        return (
            to_text_table(chunk)
            .append_column(GROUP_COLUMN, pa.array(hashes.view(np.int64)))
            .filter(is_present)
        )

    def _encode_table(self, table: Table) -> tuple[ViolationCounter, Tensor]:
        names, empty_arrays = self.rule.columns, (np.empty(0, dtype) for dtype in (object, np.int64, float))
        empty_vocabulary = Vocabulary(names, tuple(self.formats[name] for name in names), *empty_arrays)
        vocabulary, codes = empty_vocabulary.encode_table(table)
        return ViolationCounter(self.rule, vocabulary, "cpu"), torch.as_tensor(codes)


def _summarize_rules(
    violations: DataFrame, column_names: list[str], max_exceptions: dict[Rule, int]
) -> pd.DataFrame:
    """Aggregate `violations`, whose positional columns are `column_names`, to one row per rule."""
    counts, is_exception = (
        violations.columns[column_names.index(name)] for name in ("violations", "exception")
    )
    sums = (
        violations.groupBy("rule_index")
        .agg(sql.sum(counts), sql.count("*"), sql.count_if(is_exception))
        .collect()
    )
    sums_by_rule, records = {rule_index: values for rule_index, *values in sums}, []
    for rule_index, (rule, limit) in enumerate(max_exceptions.items()):
        count_sum, row_count, exception_count = sums_by_rule.get(rule_index, (0, 0, 0))
        violation_count = count_sum // (1 + rule.is_pairwise)  # both rows of a pair count it
        records.append(
            (rule.text, violation_count, row_count, exception_count, limit, exception_count <= limit)
        )
    return pd.DataFrame(records, columns=list(RULE_SUMMARY_DTYPES)).astype(RULE_SUMMARY_DTYPES)


@dataclass(frozen=True)
class _RuleShuffle:
    """Groups rows so that each task sees all rows that its rule compares."""

    group_count: int
    max_group_rows: int | None  # None if the whole table is within the limit
    cache_scope: ExitStack

    def find_violations(self, texts: IndexedFrame, task: RuleTask) -> DataFrame:
        rule, rows, text_schema = task.rule, texts.frame, make_text_schema(len(texts.column_names))
        # This also rejects an invalid rule before any shuffle.
        violation_schema = to_spark_schema(task.list_violations(texts.empty_chunk).schema)
        if not rule.is_pairwise:
            return texts.map_chunks(task.list_violations, violation_schema)
        if rule.get_compared_columns("="):
            rows = texts.map_chunks(
                task.hash_join_keys, text_schema.append(pa.field(GROUP_COLUMN, pa.int64()))
            )
            rows = self._check_group_sizes(
                rows.withColumn(GROUP_COLUMN, sql.pmod(GROUP_COLUMN, sql.lit(self.group_count))), rule
            )
            if rule.key_columns or rule.dependency:
                return map_groups(rows, texts.column_names, task.list_violations, violation_schema)
            # For other rules, the exceptions are chosen among all violating rows at once.
            rows = map_groups(rows, texts.column_names, task.select_violating_rows, text_schema)
        rows = self._check_group_sizes(rows.withColumn(GROUP_COLUMN, sql.lit(0)), rule)
        return map_groups(rows, texts.column_names, task.list_violations, violation_schema)

    def _check_group_sizes(self, rows: DataFrame, rule: Rule) -> DataFrame:
        if self.max_group_rows is None:
            return rows
        sizes = cache_frame(rows, self.cache_scope).groupBy(GROUP_COLUMN).count()
        if oversized := sizes.where(sql.col("count") > self.max_group_rows).first():
            raise InputError(
                f"The rule `{rule.text}` needs {oversized['count']:,} rows in one task, and max_task_rows is "
                f"{self.max_group_rows:,}. Add an equality such as t1.group = t2.group, or raise the limit."
            )
        return rows
